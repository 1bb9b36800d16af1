// Decides what a loss or a metric reads when its output ends in a softmax or a sigmoid: its head.
//
// On TensorFlow, Keras's cross-entropies take the input of a head as their logits, whatever their
// own kind and from_logits say. On its other backends they take the output as it is, and clip it.
#pragma once

#include <string_view>

#include "absl/status/status.h"
#include "worker/trainer/model/keras_config.h"
#include "worker/trainer/model/model.h"

namespace trainshed::trainer {

// Points `measure`, which reads the output of the layer `layer_name`, at the head's logits where
// Keras does so, or where that gives the same result sooner. `altered` says that Keras changes the
// output before the measure sees it. Refuses a mismatch whose meaning in Keras is not certain.
absl::Status StartFromLogits(const Model& model, std::string_view layer_name, bool altered,
                             KerasBackend backend, Measure& measure);

// Removes the head of `output` if nothing reads it any more.
void DropUnreadHead(Model& model, TensorId output);

}  // namespace trainshed::trainer
