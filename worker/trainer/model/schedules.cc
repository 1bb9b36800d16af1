// All the arithmetic is in float, as Keras's is, so that a restart falls on the same step.
#include "worker/trainer/model/schedules.h"

#include <algorithm>
#include <cmath>
#include <numbers>
#include <string_view>
#include <utility>
#include <vector>

#include "base/status_macros.h"

namespace trainshed::trainer {
namespace {

float StepsOf(Options& options, std::string_view key) {
  const float steps = options.Float(key, 0);
  if (steps <= 0) options.RefuseOption(key);
  return steps;
}

float HalfCosine(float fraction) {
  return 0.5f * (1 + std::cos(std::numbers::pi_v<float> * fraction));
}

RateSchedule ReadPeriodicDecay(Options& options) {
  return
      [start = options.Float("initial_learning_rate", 0), steps = StepsOf(options, "decay_steps"),
       rate = options.Float("decay_rate", 0), staircase = options.Flag("staircase", false),
       exponential = options.class_name() == "ExponentialDecay"](int64_t step) {
        float periods = static_cast<float>(step) / steps;
        if (staircase) periods = std::floor(periods);
        return exponential ? start * std::pow(rate, periods) : start / (1 + rate * periods);
      };
}

RateSchedule ReadPiecewise(Options& options) {
  std::vector<double> boundaries, values;
  for (const auto& [key, numbers] : {std::pair("boundaries", &boundaries), {"values", &values}}) {
    for (const Json& item : options.Get(key).items()) {
      if (!(std::abs(item.number().value_or(NAN)) < 1e30)) options.RefuseOption(key);
      numbers->push_back(item.number().value_or(0));
    }
  }
  if (!std::ranges::is_sorted(boundaries)) options.RefuseOption("boundaries");
  if (values.size() != boundaries.size() + 1) options.RefuseOption("values");
  return [boundaries, values](int64_t step) {
    const auto next = std::ranges::lower_bound(boundaries, static_cast<double>(step));
    return static_cast<float>(values[next - boundaries.begin()]);
  };
}

RateSchedule ReadPolynomial(Options& options) {
  return [start = options.Float("initial_learning_rate", 0),
          end = options.Float("end_learning_rate", 1e-4), steps = StepsOf(options, "decay_steps"),
          power = options.Float("power", 1), cycle = options.Flag("cycle", false)](int64_t step) {
    const auto now = static_cast<float>(step);
    const float span = cycle ? steps * std::max(std::ceil(now / steps), 1.0f) : steps;
    return (start - end) * std::pow(1 - std::min(now, span) / span, power) + end;
  };
}

RateSchedule ReadCosine(Options& options) {
  const float start = options.Float("initial_learning_rate", 0);
  const float given_warmup = options.Float("warmup_steps", 0);
  return
      [start, peak = options.Float("warmup_target", start),
       warmup = options.Get("warmup_target").null() ? 0 : given_warmup,
       steps = StepsOf(options, "decay_steps"), alpha = options.Float("alpha", 0)](int64_t step) {
        const auto now = static_cast<float>(step);
        if (now < warmup) return (peak - start) * (now / warmup) + start;
        return peak * ((1 - alpha) * HalfCosine(std::min(now - warmup, steps) / steps) + alpha);
      };
}

RateSchedule ReadRestarts(Options& options) {
  return [start = options.Float("initial_learning_rate", 0),
          steps = StepsOf(options, "first_decay_steps"), growth = options.Float("t_mul", 2),
          fading = options.Float("m_mul", 1), alpha = options.Float("alpha", 0)](int64_t step) {
    float fraction = static_cast<float>(step) / steps;
    float restarts = std::floor(fraction);
    if (growth == 1) {
      fraction -= restarts;
    } else {
      restarts = std::floor(std::log(1 - fraction * (1 - growth)) / std::log(growth));
      const float length = std::pow(growth, restarts);
      fraction = (fraction - (1 - length) / (1 - growth)) / length;
    }
    return start * ((1 - alpha) * std::pow(fading, restarts) * HalfCosine(fraction) + alpha);
  };
}

constexpr std::pair<std::string_view, RateSchedule (*)(Options&)> kSchedules[] = {
    {"ExponentialDecay", ReadPeriodicDecay},
    {"InverseTimeDecay", ReadPeriodicDecay},
    {"PiecewiseConstantDecay", ReadPiecewise},
    {"PolynomialDecay", ReadPolynomial},
    {"CosineDecay", ReadCosine},
    {"CosineDecayRestarts", ReadRestarts},
};

}  // namespace

absl::StatusOr<RateSchedule> ReadSchedule(Json given) {
  for (const auto& [name, read] : kSchedules) {
    if (name != given["class_name"].text()) continue;
    Options options(given, "schedule", "keras.optimizers.schedules");
    RateSchedule schedule = read(options);
    RETURN_IF_ERROR(options.Finish());
    return schedule;
  }
  return absl::UnimplementedError(
      "the built-in trainer does not support the learning-rate schedule " + given.Describe());
}

}  // namespace trainshed::trainer
