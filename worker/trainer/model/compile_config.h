// Reads what was given to model.compile.
#pragma once

#include <vector>

#include "absl/status/status.h"
#include "worker/trainer/model/graph.h"
#include "worker/trainer/model/keras_config.h"
#include "worker/trainer/model/options.h"

namespace trainshed::trainer {

// Sets the losses, the metrics, their feeds and the optimizer of a graph whose layers have been
// read from `model`, and which has these `outputs`.
absl::Status ReadCompileConfig(Json model, const std::vector<Value>& outputs,
                               const DataShapes& data, KerasUse use, Graph& graph);

}  // namespace trainshed::trainer
