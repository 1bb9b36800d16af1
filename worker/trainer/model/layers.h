// Reads Keras's layers into a graph.
#pragma once

#include <span>
#include <string_view>
#include <vector>

#include "absl/status/statusor.h"
#include "worker/trainer/model/graph.h"
#include "worker/trainer/model/options.h"

namespace trainshed::trainer {

// Adds one call of `layer`, which may be a whole model, and returns its output. Needs an input.
absl::StatusOr<Value> ReadLayer(Graph& graph, Json layer, Place place, std::vector<Value> inputs);

struct LayerReader {
  std::string_view class_name;
  // Its result is not used if it leaves a problem with the call.
  Value (*read)(LayerCall& call);
};

std::span<const LayerReader> AugmentingLayers();
std::span<const LayerReader> CoreLayers();
std::span<const LayerReader> ImageLayers();
std::span<const LayerReader> MergingLayers();
std::span<const LayerReader> SequenceLayers();
std::span<const LayerReader> ModelLayers();

// A model's InputLayers, in the order of its inputs.
absl::StatusOr<std::vector<Json>> InputLayersOf(Json model);

}  // namespace trainshed::trainer
