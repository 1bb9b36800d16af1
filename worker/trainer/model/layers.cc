#include "worker/trainer/model/layers.h"

#include <utility>

#include "base/status_macros.h"

namespace trainshed::trainer {
namespace {

constexpr size_t kDeepestNesting = 16;

const LayerReader* FindReader(std::string_view class_name) {
  for (const auto readers : {AugmentingLayers(), CoreLayers(), ImageLayers(), MergingLayers(),
                             SequenceLayers(), ModelLayers()}) {
    for (const LayerReader& reader : readers) {
      if (reader.class_name == class_name) return &reader;
    }
  }
  return nullptr;
}

}  // namespace

absl::StatusOr<Value> ReadLayer(Graph& graph, Json layer, Place place, std::vector<Value> inputs) {
  LayerCall call(graph, layer, std::move(place), std::move(inputs));
  const LayerReader* reader = FindReader(call.class_name());
  if (call.place().order.size() > kDeepestNesting) call.Refuse("nesting so deep");
  if (reader == nullptr) call.RefuseClass();
  if (reader == nullptr || !call.ok()) return call.status();
  const Value output = reader->read(call);
  RETURN_IF_ERROR(call.Finish());
  return output;
}

}  // namespace trainshed::trainer
