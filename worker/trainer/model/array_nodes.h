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
  Shape noise;          // The shape of the factors, which are broadcast.
  uint32_t stream = 0;  // Tells one layer's random numbers from another's.
};
// Its input holds indices if the tensor says so, and otherwise floats to make them of.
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

// Has no input. It gives each frame a copy of a variable, of a run of Model::constants, or of
// `fill`.
struct Spread {
  VariableId variable = kAbsent;
  int64_t constant = kAbsent;
  float fill = 0;

  std::vector<VariableId> variables() const { return {variable}; }
};
// Has no input. Its numbers are uniform in [low, high).
struct Random {
  float low = 0, high = 1;
  uint32_t stream = 0;
};
// Its first input while training, and otherwise its second.
struct WhileTraining {};
// A Reshape that passes no gradient back.
struct Detach {};
// Of up to three inputs, which are broadcast to the output's shape.
struct Elementwise {
  MapFunction function = MapFunction::kCopy;
};
// Folds the axes that have size 1 in its output, whose rank is the input's.
struct Reduce {
  MapFunction fold = MapFunction::kAdd;
  float scale = 1;  // Only for a sum.
};
// The elements of a strided view of each frame, in order. Only a stride of 0 repeats one.
struct Rearrange {
  Shape extents;
  std::vector<int64_t> strides;
  int64_t start = 0;
};
struct Pad {
  Shape before;  // For each axis. The output's shape says how much comes after.
  float value = 0;
};
// Of [batches, m, k] and [batches, k, n].
struct MatrixProduct {};
// To the output's size along one axis.
struct Resample {
  int axis = 0;
  bool linear = false;
};

// clang-format off
#define TRAINSHED_ARRAY_NODES(X) \
  X(Reshape) X(Activate) X(Softmax) X(Dropout) X(Embedding) X(MakeMask) X(ApplyMask) X(Sum) \
  X(Multiply) X(Concatenate) X(Slice) X(Warp) X(Spread) X(Random) X(WhileTraining) X(Detach) \
  X(Elementwise) X(Reduce) X(Rearrange) X(Pad) X(MatrixProduct) X(Resample)
// clang-format on

}  // namespace trainshed::trainer::layer
