#include "worker/trainer/gpu/check/trial.h"

#include <algorithm>
#include <cmath>
#include <utility>

#include "worker/trainer/backend/random_math.h"

namespace trainshed::trainer::gpu {
namespace {

// Four of them are a NaN, and an index of -1.
constexpr std::byte kGarbage{0xff};

}  // namespace

Trial::Trial(int round, int size) : round_(round), size_(size), state_(Mix64(round)) {
  step_ = {.seed = Next(),
           .iteration = Between(0, 1000),
           .first_example = Between(0, 3),
           .batch_examples = 5,
           .learning_rate = 0.5f,
           .step_size = 0.25f};
}

uint64_t Trial::Next() { return state_ = Mix64(state_); }

float Trial::Fraction() { return static_cast<float>(Next() >> 40) * 0x1p-24f; }

int Trial::Between(int least, int most) {
  return least + static_cast<int>(Next() % (most - least + 1));
}

int Trial::Variant(int count) {
  return std::exchange(varied_, true) ? Between(0, count - 1) : round_ % count;
}

int Trial::Length(int most) {
  const int longest = most * size_;
  return Coin() ? Between(1, longest) : static_cast<int>(std::pow(longest + 1.0, Fraction()));
}

Offset Trial::Place(std::span<const std::byte> bytes, Match match) {
  const auto at = static_cast<Offset>(memory_.size());
  memory_.insert(memory_.end(), bytes.begin(), bytes.end());
  memory_.resize((memory_.size() / kAlignment + 2) * kAlignment, kGarbage);
  operands_.push_back({at, std::ssize(bytes), match});
  return at;
}

Offset Trial::Floats(int64_t count, float low, float high) {
  std::vector<float> values(count);
  std::ranges::generate(values, [&] { return low + Fraction() * (high - low); });
  return Place(std::as_bytes(std::span(values)), Match::kCloseFloats);
}

Offset Trial::Multiples(int64_t count, float step, int least, int most, float start) {
  std::vector<float> values(count);
  std::ranges::generate(values,
                        [&] { return start + step * static_cast<float>(Between(least, most)); });
  return Place(std::as_bytes(std::span(values)), Match::kCloseFloats);
}

Offset Trial::Levels(int64_t count, int limit) {
  std::vector<float> values(count);
  std::ranges::generate(values, [&] { return static_cast<float>(Between(0, limit - 1)); });
  return Place(std::as_bytes(std::span(values)), Match::kExact);
}

Offset Trial::Indices(int64_t count, int limit) {
  const int common = Between(0, limit - 1);
  std::vector<int32_t> values(count);
  std::ranges::generate(values, [&] { return Coin() ? common : Between(0, limit - 1); });
  return Place(std::as_bytes(std::span(values)), Match::kExact);
}

Offset Trial::MaybeMask(int64_t count, int64_t run) {
  if (Coin()) return kNone;
  std::vector<float> values(count);
  for (int64_t i = 0; i < count; ++i) values[i] = i % run == 0 || Between(0, 2) > 0 ? 1 : 0;
  return Place(std::as_bytes(std::span(values)), Match::kExact);
}

Offset Trial::Output(int64_t count, Match match) {
  return Place(std::vector<std::byte>(count * sizeof(float), kGarbage), match);
}

Offset Trial::Sums(int64_t count, int64_t terms, bool accumulate) {
  const Offset at = accumulate ? Floats(count) : Output(count);
  operands_.back().least_scale = std::sqrt(terms) / 3;
  return at;
}

}  // namespace trainshed::trainer::gpu
