#include "worker/trainer/model/graph_passes.h"

#include <algorithm>

#include "absl/strings/str_cat.h"

namespace trainshed::trainer {
namespace {

// An input that an Embedding reads is staged as indices, and so nothing else may compute with it.
absl::Status StageIndices(Model& model) {
  std::vector<Feed*> feeds(model.tensors.size());  // The input that a tensor is a reshaping of.
  for (Feed& input : model.inputs) feeds[input.tensor] = &input;
  for (const Node& node : model.nodes) {
    Feed* feed = feeds[node.inputs[0]];
    if (std::holds_alternative<layer::Reshape>(node.layer)) feeds[node.output] = feed;
    const auto* embedding = std::get_if<layer::Embedding>(&node.layer);
    if (embedding == nullptr) continue;
    if (feed == nullptr) {
      return absl::UnimplementedError(
          absl::StrCat("the built-in trainer does not support computed indices in the Embedding "
                       "layer '",
                       node.name, "'"));
    }
    const int64_t rows = model.variables[embedding->table].shape[0];
    feed->index_limit = feed->index_limit > 0 ? std::min(feed->index_limit, rows) : rows;
  }
  for (size_t id = 0; id < feeds.size(); ++id) {
    model.tensors[id].indices = feeds[id] != nullptr && feeds[id]->index_limit > 0;
  }
  for (const Node& node : model.nodes) {
    const bool takes_indices = std::holds_alternative<layer::Reshape>(node.layer) ||
                               std::holds_alternative<layer::Embedding>(node.layer) ||
                               std::holds_alternative<layer::MakeMask>(node.layer);
    for (const TensorId input : node.inputs) {
      if (takes_indices || !model.tensors[input].indices) continue;
      return absl::UnimplementedError(
          absl::StrCat("the built-in trainer does not support giving the input '",
                       feeds[input]->name, "' both to an Embedding and to '", node.name, "'"));
    }
  }
  return absl::OkStatus();
}

}  // namespace

absl::Status FinishGraph(Model& model, const std::vector<Value>&) { return StageIndices(model); }

}  // namespace trainshed::trainer
