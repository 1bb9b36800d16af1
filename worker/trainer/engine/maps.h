// Emits Maps.
#pragma once

#include <cstdint>
#include <initializer_list>
#include <vector>

#include "worker/trainer/engine/tape.h"

namespace trainshed::trainer {

// An operand of a Map, with a stride for each of its extents.
struct MapOperand {
  Ref at;
  std::vector<int64_t> strides;
};

// The strides of a dense array of `shape` that is broadcast to `rank` axes, with one more in front
// for the frames.
std::vector<int64_t> FrameStrides(const Shape& shape, size_t rank);

// Emits `op` on `operands`, which are out, a, b and c, joining the axes that it can.
void EmitMap(ProgramBuilder& b, Map op, const std::vector<int64_t>& extents,
             std::initializer_list<MapOperand> operands);

// Where a part of a tensor's gradient is to be written: onto the parts so far, if there are any.
// Nowhere if the tensor wants none.
struct GradientPart {
  Ref at;
  bool accumulate = false;
};
GradientPart NextGradientPart(Tape& tape, TensorId id);

}  // namespace trainshed::trainer
