// What is done to a graph once all its layers have been read.
#pragma once

#include <vector>

#include "absl/status/status.h"
#include "worker/trainer/model/graph.h"

namespace trainshed::trainer {

// Folds paddings into windows, drops the nodes that nothing needs, and settles which tensors hold
// indices. Tensors keep their ids.
absl::Status FinishGraph(Model& model, const std::vector<Value>& outputs);

}  // namespace trainshed::trainer
