// Reads the config.json of a compiled Keras 3 model.
#pragma once

#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "absl/status/statusor.h"
#include "worker/trainer/model/model.h"

namespace trainshed::trainer {

// The shapes of one example of the data, in the order of the model's inputs and outputs, where a
// dictionary is ordered by key.
struct DataShapes {
  std::vector<Shape> inputs;  // If empty, the declared shapes are used.
  // For each output, or for each that has a loss. If empty, they follow from the outputs.
  std::vector<std::optional<Shape>> targets;
  // The same, or one for all outputs, or none.
  std::vector<std::optional<Shape>> sample_weights;
};

enum class KerasBackend { kTensorFlow, kJax, kTorch };

// Reads Keras's own name for it.
std::optional<KerasBackend> KerasBackendNamed(std::string_view name);

struct KerasUse {
  // The one to follow where they differ. Without it: PyTorch if the optimizer is from there, and
  // otherwise TensorFlow.
  std::optional<KerasBackend> backend;
  // The caller sets the rate for each step, so the optimizer may have any schedule.
  bool sets_learning_rate = false;
};

// `data` settles the dimensions that the model leaves open, and is checked against the others. As
// in Keras, a last dimension of 1 may be missing or extra.
//
// Fails with Unimplemented, naming the layer and the option, for all that the trainer would not do
// as Keras does, and with InvalidArgument for a damaged config or data that does not fit. Any text
// is safe to pass.
absl::StatusOr<Model> ReadKerasConfig(std::string_view json, const DataShapes& data = {},
                                      const KerasUse& use = {});

// What a user calls each input and output: its key in a dictionary, or else its layer's name.
struct EndNames {
  std::vector<std::string> inputs, outputs;
};
EndNames ReadEndNames(std::string_view json);

}  // namespace trainshed::trainer
