#include "worker/trainer/model/layers.h"

#include <utility>

#include "base/status_macros.h"
#include "worker/trainer/model/graph_passes.h"
#include "worker/trainer/model/listings.h"

namespace trainshed::trainer {
namespace {

constexpr size_t kDeepestNesting = 16;

const LayerReader* FindReader(std::string_view class_name, bool operation) {
  const std::vector families =
      operation ? std::vector{MathOperations(), ShapeOperations()}
                : std::vector{AugmentingLayers(), CoreLayers(),    ImageLayers(),
                              MergingLayers(),    ModelLayers(),   NormalizingLayers(),
                              ReshapingLayers(),  SequenceLayers()};
  for (const auto readers : families) {
    for (const LayerReader& reader : readers) {
      if (reader.class_name == class_name) return &reader;
    }
  }
  return nullptr;
}

}  // namespace

absl::StatusOr<std::vector<Value>> ReadModel(Graph& graph, Json model, std::vector<Value> inputs) {
  ASSIGN_OR_RETURN(graph.first_listings, FindFirstListings(model));
  ASSIGN_OR_RETURN(std::vector<Value> outputs, ReadCall(graph, model, {}, std::move(inputs)));
  RETURN_IF_ERROR(FinishGraph(graph.model, outputs));
  return outputs;
}

absl::StatusOr<std::vector<Value>> ReadCall(Graph& graph, Json layer, const Place& place,
                                            std::vector<Value> inputs, Arguments arguments) {
  LayerCall call(graph, layer, place, std::move(inputs), std::move(arguments));
  const LayerReader* reader = FindReader(call.class_name(), IsOperation(layer));
  if (call.place().order.size() > kDeepestNesting) call.Refuse("nesting so deep");
  if (reader == nullptr) call.RefuseClass();
  if (call.inputs().empty()) call.Refuse("a first argument that is not a tensor");
  if (reader == nullptr || !call.ok()) return call.status();
  return call.FinishCall(reader->read(call));
}

absl::StatusOr<Value> ReadLayer(Graph& graph, Json layer, const Place& place,
                                std::vector<Value> inputs) {
  ASSIGN_OR_RETURN(const std::vector<Value> outputs,
                   ReadCall(graph, layer, place, std::move(inputs)));
  if (outputs.size() == 1) return outputs[0];
  Options options(layer, "layer", layer["module"].text());
  options.Refuse("several outputs");
  return options.status();
}

}  // namespace trainshed::trainer
