// The parts of a step that compile() decides: the losses, the metrics and the update.
#pragma once

#include <cstdint>

#include "worker/trainer/engine/tape.h"

namespace trainshed::trainer {

void LowerNode(Tape& tape, const Node& node);

// Follows the forward pass. While training, it also gives the tape its first gradients.
void EmitScores(Tape& tape);

// Follows the last micro-batch of a batch of `examples`.
void EmitUpdate(const Model& model, const Layout& layout, int64_t examples, ProgramBuilder& b);
// The same for a batch that is only evaluated.
void EmitClose(const Model& model, const Layout& layout, ProgramBuilder& b);

}  // namespace trainshed::trainer
