// Reads Keras's layers into a graph.
#pragma once

#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "absl/status/statusor.h"
#include "worker/trainer/model/graph.h"
#include "worker/trainer/model/options.h"

namespace trainshed::trainer {

// Adds the whole model, and returns its outputs in the order of OutputsOf. Its inputs must already
// be in `graph.model`. Afterwards the nodes are final: none is unused, and the inputs that
// an Embedding reads are marked as indices.
absl::StatusOr<std::vector<Value>> ReadModel(Graph& graph, Json model, std::vector<Value> inputs);

// Adds one call of `layer`, which may be a whole model, and returns its outputs. Needs an input.
absl::StatusOr<std::vector<Value>> ReadCall(Graph& graph, Json layer, const Place& place,
                                            std::vector<Value> inputs, Arguments arguments = {});
// The same, where the layer must have one output.
absl::StatusOr<Value> ReadLayer(Graph& graph, Json layer, const Place& place,
                                std::vector<Value> inputs);

struct LayerReader {
  std::string_view class_name;
  // Its result is not used if it leaves a problem with the call.
  Value (*read)(LayerCall& call);
};

std::span<const LayerReader> AugmentingLayers();
std::span<const LayerReader> CoreLayers();
std::span<const LayerReader> ImageLayers();
std::span<const LayerReader> MergingLayers();
std::span<const LayerReader> NormalizingLayers();
std::span<const LayerReader> ReshapingLayers();
std::span<const LayerReader> SequenceLayers();
std::span<const LayerReader> ModelLayers();

// For these, the inputs of a call are the tensors of all its arguments.
std::span<const LayerReader> MathOperations();
std::span<const LayerReader> ShapeOperations();

// How a model's inputs or outputs are arranged. Keras orders a dictionary by key.
struct Ends {
  enum class Structure { kSingle, kList, kDictionary, kNested };
  Structure structure = Structure::kSingle;
  std::vector<std::string> layer_names;  // Keras's `output_names`, for outputs.
  std::vector<std::string> keys;         // Only for kDictionary.
};
Ends InputsOf(Json model);
Ends OutputsOf(Json model);

// A model's InputLayers, in the order of its inputs.
absl::StatusOr<std::vector<Json>> InputLayersOf(Json model);

}  // namespace trainshed::trainer
