// The arrays of a model: those that flow through it, and those that are saved with it.
#pragma once

#include <cstdint>
#include <string>
#include <vector>

namespace trainshed::trainer {

// Of one example, unless it is a variable's.
using Shape = std::vector<int64_t>;

int64_t ElementCount(const Shape& shape);

// "(28, 28, 1)", "(3,)" or "()".
std::string FormatShape(const Shape& shape);

// An index into Model::tensors or Model::variables.
using TensorId = int;
using VariableId = int;
constexpr int kAbsent = -1;

struct Tensor {
  Shape shape;
  int64_t frames = 1;    // How many of them one example has: more than 1 inside TimeDistributed.
  bool learned = false;  // It depends on a trainable variable.
  bool indices = false;  // It holds int32.

  int64_t per_example() const { return frames * ElementCount(shape); }
  int64_t columns() const { return shape.empty() ? 1 : shape.back(); }
};

}  // namespace trainshed::trainer
