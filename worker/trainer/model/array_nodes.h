// The kinds of node that move elements, or work on each element or row by itself.
#pragma once

#include <cstdint>
#include <vector>

#include "worker/trainer/backend/ops.h"
#include "worker/trainer/model/tensor.h"

namespace trainshed::trainer::layer {

struct Reshape {};
struct Activate {
  Activation activation;
};
struct Softmax {};
struct Dropout {
  float rate = 0;
  bool whole_channels = false;
  uint32_t stream = 0;  // Tells one layer's random numbers from another's.
};
struct Embedding {
  VariableId table = kAbsent;

  std::vector<VariableId> variables() const { return {table}; }
};
// Its output has one element for each row of its input, or for each index.
struct MakeMask {
  float value = 0;
};
// Zeroes the masked rows.
struct ApplyMask {};
// The sum of the inputs, each times its factor, plus `shift`.
struct Sum {
  std::vector<float> factors;
  float shift = 0;
};
// Of two inputs.
struct Multiply {};
struct Concatenate {
  int axis = 0;
};
// A run of the last axis.
struct Slice {
  int64_t start = 0;
};
struct Warp {
  trainer::Warp op;  // Without operands.
  float low = 0, high = 1;
  uint32_t stream = 0;
};

// clang-format off
#define TRAINSHED_ARRAY_NODES(X) \
  X(Reshape) X(Activate) X(Softmax) X(Dropout) X(Embedding) X(MakeMask) X(ApplyMask) X(Sum) \
  X(Multiply) X(Concatenate) X(Slice) X(Warp)
// clang-format on

}  // namespace trainshed::trainer::layer
