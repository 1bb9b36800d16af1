#include "worker/trainer/model/graph_passes.h"

#include <algorithm>
#include <ranges>
#include <variant>

#include "absl/strings/str_cat.h"
#include "base/status_macros.h"

namespace trainshed::trainer {
namespace {

template <typename Kind>
const Kind* KindOf(const Node* node) {
  return node == nullptr ? nullptr : std::get_if<Kind>(&node->layer);
}

// A max pool leaves out what lies beyond the image, and zeros there would never be greater.
bool IsRectified(const Model& model, TensorId tensor) {
  const auto* activate = KindOf<layer::Activate>(ProducerOf(model, tensor));
  return activate != nullptr && (activate->activation.kind == ActivationKind::kRelu ||
                                 activate->activation.kind == ActivationKind::kRelu6);
}

void FoldPadding(Model& model, Node& node) {
  auto* convolution = std::get_if<layer::Convolution>(&node.layer);
  auto* pool = std::get_if<layer::Pool>(&node.layer);
  if (convolution == nullptr && (pool == nullptr || !pool->maximum)) return;
  const Node* producer = ProducerOf(model, node.inputs[0]);
  const auto* pad = KindOf<layer::Pad>(producer);
  if (pad == nullptr || pad->value != 0) return;
  const TensorId x = producer->inputs[0];
  if (pool != nullptr && !IsRectified(model, x)) return;

  Window& padded = pool != nullptr ? pool->window : convolution->window;
  Window window = padded;
  const Shape& shape = model.tensors[x].shape;
  if (shape.back() != window.channels) return;
  window.width = static_cast<int32_t>(shape[shape.size() - 2]);
  window.pad_left += static_cast<int32_t>(pad->before[shape.size() - 2]);
  if (shape.size() == 3) {
    window.height = static_cast<int32_t>(shape[0]);
    window.pad_top += static_cast<int32_t>(pad->before[0]);
  }
  // Every window must still reach the image.
  if (window.pad_top > (window.window_h - 1) * window.dilation_h ||
      window.pad_left > (window.window_w - 1) * window.dilation_w ||
      (window.out_height - 1) * window.stride_h - window.pad_top >= window.height ||
      (window.out_width - 1) * window.stride_w - window.pad_left >= window.width) {
    return;
  }
  padded = window;
  node.inputs[0] = x;
}

// The tensors that the loss may read.
std::vector<bool> ScoredOf(const Model& model, const std::vector<Value>& outputs) {
  std::vector<bool> scored(model.tensors.size());
  for (const Value& output : outputs) {
    scored[output.tensor] = true;
    if (output.mask != kAbsent) scored[output.mask] = true;
  }
  for (const ActivityPenalty& penalty : model.activity_penalties) scored[penalty.tensor] = true;
  return scored;
}

void DropUnusedNodes(Model& model, std::vector<bool> used) {
  for (const Node& node : std::views::reverse(model.nodes)) {
    const auto* normalize = KindOf<layer::Normalize>(&node);
    if (normalize != nullptr && normalize->kind == NormKind::kBatch) used[node.output] = true;
    if (!used[node.output]) continue;
    for (const TensorId input : node.inputs) {
      if (input != kAbsent) used[input] = true;
    }
    if (node.mask != kAbsent) used[node.mask] = true;
  }
  std::erase_if(model.nodes, [&](const Node& node) { return !used[node.output]; });
}

// Keras's backends disagree on whether an optimizer touches a weight that has no gradient.
absl::Status ExpectGradients(const Model& model, std::vector<bool> reached) {
  std::vector<bool> trained(model.variables.size());
  for (const Node& node : std::views::reverse(model.nodes)) {
    if (!reached[node.output] || !model.tensors[node.output].learned) continue;
    for (const VariableId id : VariablesOf(node.layer)) {
      if (id != kAbsent) trained[id] = true;
    }
    for (size_t i = 0; i < node.inputs.size(); ++i) {
      if (node.inputs[i] != kAbsent && PassesGradient(node.layer, i))
        reached[node.inputs[i]] = true;
    }
  }
  for (size_t id = 0; id < trained.size(); ++id) {
    if (trained[id] || !model.variables[id].trainable) continue;
    return absl::UnimplementedError(
        absl::StrCat("the built-in trainer does not support a trainable weight with no gradient, '",
                     model.variables[id].name, "'"));
  }
  return absl::OkStatus();
}

// An input that only Embeddings and their masks read is staged as indices, which are checked on the
// way. Any other Embedding makes its indices of floats.
absl::Status StageIndices(Model& model, const std::vector<bool>& scored) {
  std::vector<Feed*> feeds(model.tensors.size());  // The input that a tensor is a reshaping of.
  for (Feed& input : model.inputs) feeds[input.tensor] = &input;
  std::vector<bool> computed_with = scored;
  for (const Node& node : model.nodes) {
    if (node.mask != kAbsent) computed_with[node.mask] = true;
    if (KindOf<layer::Reshape>(&node) != nullptr) {
      feeds[node.output] = feeds[node.inputs[0]];
    } else if (const auto* embedding = KindOf<layer::Embedding>(&node)) {
      const int64_t rows = model.variables[embedding->table].shape[0];
      if (Feed* feed = feeds[node.inputs[0]]) {
        feed->index_limit = feed->index_limit > 0 ? std::min(feed->index_limit, rows) : rows;
      }
    } else if (KindOf<layer::MakeMask>(&node) == nullptr) {
      for (const TensorId input : node.inputs) {
        if (input != kAbsent) computed_with[input] = true;
      }
    }
  }
  for (size_t id = 0; id < feeds.size(); ++id) {
    if (feeds[id] != nullptr && computed_with[id]) feeds[id]->index_limit = 0;
  }
  for (size_t id = 0; id < feeds.size(); ++id) {
    model.tensors[id].indices = feeds[id] != nullptr && feeds[id]->index_limit > 0;
  }
  for (const Node& node : model.nodes) {
    const auto* embedding = KindOf<layer::Embedding>(&node);
    if (embedding == nullptr || model.tensors[node.inputs[0]].indices ||
        model.variables[embedding->table].shape[0] <= 1 << 24) {
      continue;
    }
    return absl::UnimplementedError(absl::StrCat(
        "the built-in trainer does not support computed indices into as many rows as the Embedding "
        "layer '",
        node.name, "' has"));
  }
  return absl::OkStatus();
}

}  // namespace

absl::Status FinishGraph(Model& model, const std::vector<Value>& outputs) {
  for (Node& node : model.nodes) FoldPadding(model, node);
  const std::vector<bool> scored = ScoredOf(model, outputs);
  DropUnusedNodes(model, scored);
  RETURN_IF_ERROR(ExpectGradients(model, scored));
  return StageIndices(model, scored);
}

}  // namespace trainshed::trainer
