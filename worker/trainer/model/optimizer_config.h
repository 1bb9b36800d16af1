// Reads one of Keras's optimizers.
#pragma once

#include "absl/status/status.h"
#include "worker/trainer/model/graph.h"
#include "worker/trainer/model/keras_config.h"
#include "worker/trainer/model/options.h"

namespace trainshed::trainer {

// Whether Keras saved it on its PyTorch backend, which has optimizer classes of its own.
bool IsTorchOptimizer(Json given);

// Sets the optimizer of a graph whose losses have been read, and adds its state to the variables.
absl::Status ReadOptimizer(Json given, const KerasUse& use, Graph& graph);

}  // namespace trainshed::trainer
