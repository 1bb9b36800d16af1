// A few operations with random shapes and operands, for comparing two backends.
#pragma once

#include <cstddef>
#include <cstdint>
#include <span>
#include <vector>

#include "base/units.h"
#include "worker/trainer/backend/ops.h"

namespace trainshed::trainer::gpu {

// The same round and size always give the same trial.
class Trial {
 public:
  enum class Match { kExact, kCloseFloats, kCloseDoubles, kAnything };

  struct Operand {
    Offset at;
    Bytes bytes;
    Match match;
    // Errors are judged against its largest value, or against this if that is more.
    double least_scale = 0.1;
  };

  // Lengths go up to about `size` times those that a recipe names.
  Trial(int round, int size);

  const std::vector<Op>& ops() const { return ops_; }
  const std::vector<Operand>& operands() const { return operands_; }
  // What the arena starts as. The gaps between operands must stay as they are.
  const std::vector<std::byte>& memory() const { return memory_; }
  const StepInputs& step() const { return step_; }

  // Below `count`. A recipe's first call goes through every value as the rounds go by.
  int Variant(int count);
  bool Coin() { return Between(0, 1) == 1; }
  int Between(int least, int most);
  // From 1 to `most` times the size, with short lengths as likely as long ones.
  int Length(int most);

  Offset Floats(int64_t count, float low = -1, float high = 1);
  // `start` plus a whole number of steps, from `least` to `most` of them.
  Offset Multiples(int64_t count, float step, int least, int most, float start = 0);
  // Floats that bfloat16 holds exactly, so that it does not matter whether a backend rounds them.
  Offset ShortFloats(int64_t count, float reach = 1) {
    return Multiples(count, reach / 256, -255, 255);
  }
  // Whole numbers from 0 below `limit`, as floats.
  Offset Levels(int64_t count, int limit);
  // Half of them are the same.
  Offset Indices(int64_t count, int limit);
  // Absent half the time. The first of each `run` is never masked.
  Offset MaybeMask(int64_t count, int64_t run);
  Offset Maybe(Offset operand) { return Coin() ? operand : kNone; }
  // Starts as garbage.
  Offset Output(int64_t count, Match match = Match::kCloseFloats);
  // For sums of up to `terms` numbers, whose rounding does not shrink when they happen to cancel.
  // It starts as numbers if they are added to.
  Offset Sums(int64_t count, int64_t terms, bool accumulate);

  template <class Value>
  Offset Holding(const Value& value, Match match) {
    return Place(std::as_bytes(std::span(&value, 1)), match);
  }

  template <class Operation>
  void Add(const Operation& op) {
    ops_.emplace_back(op);
  }

 private:
  uint64_t Next();
  float Fraction();
  Offset Place(std::span<const std::byte> bytes, Match match);

  const int round_;
  const int size_;
  bool varied_ = false;
  uint64_t state_;
  StepInputs step_;
  std::vector<Op> ops_;
  std::vector<Operand> operands_;
  std::vector<std::byte> memory_;
};

struct Recipe {
  const char* name;
  void (*make)(Trial&);
};

// Between them they use every operation, and in kRoundsForEveryKernel rounds every GPU kernel.
std::span<const Recipe> Recipes();
constexpr int kRoundsForEveryKernel = 8;

}  // namespace trainshed::trainer::gpu
