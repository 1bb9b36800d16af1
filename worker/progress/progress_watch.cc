#include "worker/progress/progress_watch.h"

#include <algorithm>
#include <cmath>

#include "absl/strings/match.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "absl/strings/strip.h"
#include "base/rpc/time.h"
#include "base/text.h"
#include "nlohmann/json.hpp"
#include "worker/diagnosis/line_splitter.h"

namespace trainshed::worker {
namespace {

constexpr size_t kOutputKept = KiB(16);
constexpr int kMostMetrics = 32;
constexpr size_t kLongestMetricName = 80;
// A script may start a file for each trial or each curve, and the latest say most.
constexpr size_t kMostEventFiles = 32;
// The time left goes by the pace over this long, which takes in validation and saving.
constexpr absl::Duration kPaceWindow = absl::Minutes(30);
constexpr absl::Duration kLongestTimeLeft = absl::Hours(24 * 365 * 10);
// No count is larger, and no sum or product of two overflows a double.
constexpr double kLargestCount = 1e15;

bool IsTrainingLoss(std::string_view name) {
  const auto has = [&](std::string_view word) { return absl::StrContainsIgnoreCase(name, word); };
  return has("loss") && !has("val") && !has("test") && !has("scale");
}

// As JSON. The numbers that it lacks are strings, as in the job's own metrics.
std::string Member(const std::string& name, double value) {
  const std::string number = std::isnan(value)   ? R"("NaN")"
                             : std::isinf(value) ? (value > 0 ? R"("Infinity")" : R"("-Infinity")")
                                                 : absl::StrFormat("%.7g", value);
  return absl::StrCat(nlohmann::json(name).dump(), ":", number);
}

std::optional<double> NumberOf(const nlohmann::json& value) {
  if (value.is_number()) return value.get<double>();
  double number = 0;
  const bool is_non_number = value.is_string() &&
                             absl::SimpleAtod(value.get<std::string>(), &number) &&
                             !std::isfinite(number);
  return is_non_number ? std::optional(number) : std::nullopt;
}

// Null for a name that is no count.
std::optional<int64_t>* CountNamed(std::string_view name, Standing& standing) {
  if (name == "step") return &standing.step;
  if (name == "epoch") return &standing.epoch;
  if (name == "total_steps" || name == "steps" || name == "max_steps") return &standing.total_steps;
  return name == "total_epochs" || name == "epochs" ? &standing.total_epochs : nullptr;
}

// In steps or in epochs, whichever has a total.
std::optional<double> WorkLeft(const Standing& at) {
  const auto left = [](int64_t count, int64_t total) {
    return static_cast<double>(std::max<int64_t>(0, total - count));
  };
  const bool has_epochs = at.epoch && at.total_epochs;
  if (!at.step || at.total_steps.value_or(0) <= 0) {
    return has_epochs ? std::optional(left(*at.epoch, *at.total_epochs)) : std::nullopt;
  }
  const double later_epochs = at.per_epoch && has_epochs ? left(*at.epoch, *at.total_epochs) : 0;
  return left(*at.step, *at.total_steps) + later_epochs * static_cast<double>(*at.total_steps);
}

}  // namespace

void ProgressWatch::AddOutput(LogStream stream, std::string_view data) {
  Output& output = outputs_[stream == LogStream::kStdout ? 0 : 1];
  if (output.text.size() + data.size() > kOutputKept) output.text.clear();
  output.text += data.substr(data.size() - std::min(data.size(), kOutputKept));
  output.is_new = true;
}

void ProgressWatch::AddReport(std::string_view line, bool own) {
  if (own) progress_.set_reported(true);
  const auto report = nlohmann::json::parse(line, nullptr, /*allow_exceptions=*/false);
  if (!report.is_object()) return;
  for (const auto& [name, value] : report.items()) {
    const std::optional<double> number = NumberOf(value);
    if (!number) continue;
    if (std::optional<int64_t>* count = CountNamed(name, reported_)) {
      if (std::abs(*number) < kLargestCount) *count = static_cast<int64_t>(*number);
    } else if (const std::string clean = Printable(name, kLongestMetricName);
               Note(clean, *number) && !own && MayDraw(clean, /*from_events=*/false)) {
      unsent_[clean] = *number;
    }
  }
}

void ProgressWatch::AddFile(const Path& path) {
  if (!absl::StrContains(path.filename().native(), "tfevents") ||
      std::ranges::count(event_files_, path, &EventFile::path) > 0)
    return;
  if (event_files_.size() == kMostEventFiles) event_files_.erase(event_files_.begin());
  event_files_.emplace_back(path);
}

bool ProgressWatch::Update(absl::Time now, Sink sink, bool last) {
  ReadOutput(now);
  const bool has_more = ReadEvents(sink);
  const Standing standing = Choose();
  Describe(standing, now);
  if (unsent_.empty() || (now < next_line_ && !last)) return has_more;

  // The longer a run has lasted, the fewer points its curve needs.
  first_sent_ = std::min(first_sent_, now);
  next_line_ = now + std::min((now - first_sent_) / 200, absl::Seconds(30));
  const double before = standing.per_epoch
                            ? static_cast<double>(std::max<int64_t>(0, *standing.epoch - 1)) *
                                  static_cast<double>(*standing.total_steps)
                            : 0;
  std::string line = standing.step ? absl::StrFormat(R"("step":%.0f,)",
                                                     before + static_cast<double>(*standing.step))
                     : standing.epoch ? absl::StrCat(R"("epoch":)", *standing.epoch, ",")
                                      : "";
  for (const auto& [name, value] : std::exchange(unsent_, {}))
    absl::StrAppend(&line, Member(name, value), ",");
  line.pop_back();
  if (!progress_.reported()) sink(absl::StrCat("{", line, "}\n"));
  return has_more;
}

void ProgressWatch::ReadOutput(absl::Time now) {
  const auto read = [&](const Line& line) {
    for (const auto& [name, value] : bars_.Read(line.text, now)) {
      // What the job reports is more exact than what it prints.
      const std::string clean = Printable(name, kLongestMetricName);
      if (Standing unused; CountNamed(clean, unused) != nullptr || progress_.reported()) continue;
      if (Note(clean, value) && MayDraw(clean, /*from_events=*/false)) unsent_[clean] = value;
    }
  };
  // Bars go to standard error, and what is printed beside them is about their latest step.
  for (Output* output : {&outputs_[1], &outputs_[0]}) {
    if (!std::exchange(output->is_new, false)) continue;
    LineSplitter splitter;
    splitter.Feed(output->text, read);
    // A bar has no line end until the next one is drawn. It is read again if more of it comes.
    splitter.EndLine(read);
    output->text.erase(0, output->text.find_last_of("\r\n") + 1);
  }
}

bool ProgressWatch::ReadEvents(Sink sink) {
  bool has_more = false;
  for (EventFile& file : event_files_) {
    // Keras tells validation from training only by the file's folder.
    const std::string folder = file.path().parent_path().filename();
    const bool validates =
        folder == "validation" || folder == "val" || folder == "eval" || folder == "test";
    has_more |= file.Poll([&](int64_t step, std::string_view tag, double value) {
      // Lightning logs the first to make room for a table, and Keras the others a second time.
      if (tag == "hp_metric" || tag.ends_with("_vs_iterations")) return;
      const bool by_epoch = absl::ConsumePrefix(&tag, "epoch_");
      const std::string name =
          Printable(absl::StrCat(validates ? "val_" : "", tag), kLongestMetricName);
      if (Standing unused; CountNamed(name, unused) != nullptr) return;
      if (!by_epoch && !validates) event_step_ = step;
      if (!Note(name, value) || progress_.reported()) return;
      // A bar draws the same curves in more detail.
      if ((by_epoch && bars_.standing().step) || !MayDraw(name, /*from_events=*/true)) return;
      sink(absl::StrCat(by_epoch ? R"({"epoch":)" : R"({"step":)", step, ",", Member(name, value),
                        "}\n"));
    });
  }
  return has_more;
}

bool ProgressWatch::Note(const std::string& name, double value) {
  if (name == "loss" || (loss_name_.empty() && IsTrainingLoss(name))) loss_name_ = name;
  if (name == loss_name_) progress_.set_loss(value);
  auto& metrics = *progress_.mutable_metrics();
  const auto found = std::ranges::find(metrics, name, &v1::Metric::name);
  if (found == metrics.end() && metrics.size() == kMostMetrics) return name == loss_name_;
  v1::Metric& metric = found == metrics.end() ? *metrics.Add() : *found;
  metric.set_name(name);
  metric.set_value(value);
  return true;
}

bool ProgressWatch::MayDraw(const std::string& name, bool from_events) {
  return from_events_.try_emplace(name, from_events).first->second == from_events;
}

// The first source that says how much is left, or else the first that says anything.
Standing ProgressWatch::Choose() const {
  const Standing drawn = bars_.standing();
  if (WorkLeft(reported_)) return reported_;
  if (WorkLeft(drawn)) return drawn;
  if (reported_.step || reported_.epoch) return reported_;
  return {.step = event_step_, .epoch = drawn.epoch};
}

void ProgressWatch::Describe(const Standing& standing, absl::Time now) {
  standing.step ? progress_.set_step(*standing.step) : progress_.clear_step();
  standing.total_steps ? progress_.set_total_steps(*standing.total_steps)
                       : progress_.clear_total_steps();
  standing.epoch ? progress_.set_epoch(*standing.epoch) : progress_.clear_epoch();
  standing.total_epochs ? progress_.set_total_epochs(*standing.total_epochs)
                        : progress_.clear_total_epochs();
  progress_.set_epoch_only(standing.per_epoch && !standing.total_epochs);

  const std::optional<double> left = WorkLeft(standing);
  const std::pair totals(standing.total_steps.value_or(0), standing.total_epochs.value_or(0));
  if (!left || std::exchange(paced_totals_, totals) != totals ||
      (!pace_.empty() && *left > pace_.back().second)) {
    pace_.clear();
    progress_.clear_time_left();
  }
  // The first step often takes far longer than the others, so the pace is measured from its end.
  if (!left || standing.step == 0 || (!pace_.empty() && *left == pace_.back().second)) return;
  pace_.emplace_back(now, *left);
  while (pace_.size() > 2 && now - pace_[1].first > kPaceWindow) pace_.pop_front();
  if (pace_.size() < 2) return;
  const auto& [then, left_then] = pace_.front();
  const absl::Duration time_left =
      std::min((now - then) * (*left / (left_then - *left)), kLongestTimeLeft);
  *progress_.mutable_time_left() = ToProto(absl::Ceil(time_left, absl::Seconds(1)));
}

}  // namespace trainshed::worker
