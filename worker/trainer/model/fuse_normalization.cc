#include "worker/trainer/model/fuse_normalization.h"

#include <map>
#include <utility>
#include <variant>
#include <vector>

namespace trainshed::trainer {
namespace {

// Each returns whether `normalize`, a node that has no activation yet, now also does what `next`
// does.

bool AbsorbActivation(Node& normalize, const Node& next) {
  using enum ActivationKind;
  const auto* activate = std::get_if<layer::Activate>(&next.layer);
  if (activate == nullptr) return false;
  const ActivationKind kind = activate->activation.kind;
  const bool alone = kind == kRelu6 || kind == kLeakyRelu || kind == kSilu || kind == kHardSilu;
  if (kind != kRelu && !(alone && normalize.inputs.size() == 1)) return false;
  std::get<layer::Normalize>(normalize.layer).activation = activate->activation;
  return true;
}

bool AbsorbSum(Node& normalize, const Node& next) {
  const auto* sum = std::get_if<layer::Sum>(&next.layer);
  if (sum == nullptr || sum->factors != std::vector{1.0f, 1.0f} || sum->shift != 0 ||
      normalize.inputs.size() != 1) {
    return false;
  }
  normalize.inputs.push_back(next.inputs[next.inputs[0] == normalize.output ? 1 : 0]);
  return true;
}

}  // namespace

void FuseNormalization(Model& model, std::span<const TensorId> kept) {
  std::vector<int> readers(model.tensors.size());
  // The calls of a shared layer move its statistics in turn, and so must keep their order.
  std::map<VariableId, int> calls;
  for (const TensorId id : kept) ++readers[id];
  for (const Node& node : model.nodes) {
    for (const TensorId id : node.inputs) ++readers[id];
    if (const auto* normalize = std::get_if<layer::Normalize>(&node.layer))
      ++calls[normalize->mean];
  }
  std::vector<Node*> open(model.tensors.size());  // The producers that may yet absorb their reader.
  for (Node& node : model.nodes) {
    for (const TensorId id : node.inputs) {
      Node* producer = open[id];
      if (producer == nullptr || readers[id] != 1) continue;
      if (!AbsorbActivation(*producer, node) && !AbsorbSum(*producer, node)) continue;
      // It takes the later node's place, where both of its inputs are known.
      const TensorId output = node.output;
      node = std::exchange(*producer, {});
      node.output = output;
      break;
    }
    const auto* normalize = std::get_if<layer::Normalize>(&node.layer);
    if (normalize != nullptr && normalize->kind != NormKind::kLayer &&
        calls[normalize->mean] == 1 && normalize->activation.kind == ActivationKind::kLinear) {
      open[node.output] = &node;
    }
  }
  std::erase_if(model.nodes, [](const Node& node) { return node.output == kAbsent; });
}

}  // namespace trainshed::trainer
