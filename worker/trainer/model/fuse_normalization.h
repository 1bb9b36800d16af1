// Saves passes over memory around each BatchNormalization.
#pragma once

#include <span>

#include "worker/trainer/model/model.h"

namespace trainshed::trainer {

// Merges into each such node the sum with another tensor, and the activation, that alone read it.
// The tensors in between lose their producers, so those in `kept` are left alone.
void FuseNormalization(Model& model, std::span<const TensorId> kept);

}  // namespace trainshed::trainer
