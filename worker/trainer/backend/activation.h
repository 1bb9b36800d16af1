// The functions that are applied to each element by itself.
#pragma once

#include <cstdint>

namespace trainshed::trainer {

enum class ActivationKind : int32_t {
  // Only these four appear in Gemm and Convolution.
  kLinear,
  kRelu,
  kTanh,
  kSigmoid,
  // These also have a slope that follows from their output.
  kLeakyRelu,
  kRelu6,
  kElu,
  kSelu,
  kSoftplus,
  kSoftsign,
  kHardSigmoid,
  kExponential,
  // The slope of these needs their input.
  kSilu,
  kGelu,
  kMish,
  kHardSilu,
  kApproximateGelu,
};

struct Activation {
  ActivationKind kind = ActivationKind::kLinear;
  float alpha = 0;  // For kLeakyRelu and kElu. Not negative.
};

}  // namespace trainshed::trainer
