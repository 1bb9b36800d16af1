// Turns each kind of layer into operations. Each Lower emits the node's forward pass, and leaves
// its backward pass with the tape.
#pragma once

#include "worker/trainer/engine/tape.h"
#include "worker/trainer/model/model.h"

namespace trainshed::trainer {

// NOLINTNEXTLINE(bugprone-macro-parentheses): the argument is a type.
#define TRAINSHED_DECLARE_LOWER(Name) void Lower(Tape&, const Node&, const layer::Name&);
TRAINSHED_FOR_EACH_NODE(TRAINSHED_DECLARE_LOWER)
#undef TRAINSHED_DECLARE_LOWER

// The pieces that several of them share.

// The activation that a Dense or Convolution applies itself.
Activation EpilogueOf(const Tape& tape, const Node& node);

// Sums the rows of `dy` into the gradient of `bias`, if there is one and it is trained.
void AddBiasGradient(Tape& tape, VariableId bias, Ref dy, int64_t rows, int64_t columns);

// The same for a Dense or Convolution, whose whole output's gradient is `dy`.
void AddBiasGradient(Tape& tape, const Node& node, VariableId bias, Ref dy);

// Where to write a part of a tensor's gradient: nowhere, a new buffer, or the parts so far.
struct InputGradient {
  InputGradient(Tape& tape, TensorId id, bool may_accumulate = true)
      : accumulate(may_accumulate && tape.GradientSoFar(id)),
        at(accumulate ? tape.GradientSoFar(id) : tape.NewGradient(id)),
        tensor(id) {}

  // Called once it is written.
  void AddTo(Tape& tape) const {
    if (!accumulate) tape.AddGradient(tensor, at);
  }

  bool accumulate;
  Ref at;
  TensorId tensor;
};

// Fills a new buffer with `draw`, whose operand and examples are set here.
Ref EmitDraw(Tape& tape, Draw draw);

}  // namespace trainshed::trainer
