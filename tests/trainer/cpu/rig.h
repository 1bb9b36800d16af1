// Runs operations on the CPU backend, and checks what holds for all of them.
#pragma once

#include <cstdint>
#include <random>
#include <string>
#include <vector>

#include "worker/trainer/backend/ops.h"

namespace trainshed::trainer {

using Values = std::vector<double>;

class Rig {
 public:
  // Each makes a tensor, with a fence of NaN after it.
  Offset Floats(const Values& values);
  Offset Integers(const std::vector<int32_t>& values);
  Offset Random(int64_t count, double low = -1, double high = 1);
  // Random too. With `bfloat16` that type holds them exactly, so rounding changes nothing.
  Offset Factors(int64_t count, bool bfloat16);
  Offset Mask(int64_t count);    // A third of it is 0.
  Offset Output(int64_t count);  // Full of NaN.

  // Runs `ops` on one thread and on three, with NaN in the workspace. Fails the test unless both
  // give the same bits in all tensors but `unread`, and leave every fence alone.
  void Run(std::vector<Op> ops, Offset unread = kNone);

  // A tensor as it is now. Empty for kNone.
  Values Read(Offset tensor) const;
  std::vector<int32_t> ReadIntegers(Offset tensor) const;

  // The tolerance is a share of the greatest value expected, or of 1 if that is more.
  void ExpectNear(Offset tensor, const Values& expected, double tolerance = 2e-5) const;

  std::mt19937 random{1};  // NOLINT(bugprone-random-generator-seed): runs must repeat.
  StepInputs step;
  bool prefer_library = false;

 private:
  struct Tensor {
    Offset at;
    int64_t count;
  };

  Offset Add(const std::vector<uint32_t>& words);
  std::vector<uint32_t> RunOn(int threads, std::vector<Op> ops) const;

  std::vector<uint32_t> arena_;
  std::vector<Tensor> tensors_;
};

}  // namespace trainshed::trainer
