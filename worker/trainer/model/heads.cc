#include "worker/trainer/model/heads.h"

#include <algorithm>
#include <variant>

#include "absl/strings/str_cat.h"

namespace trainshed::trainer {
namespace {

template <typename Kind>
bool IsNodeOf(const Node* node) {
  return node != nullptr && std::holds_alternative<Kind>(node->layer);
}

bool IsHead(const Node* node) {
  return IsNodeOf<layer::Softmax>(node) ||
         (IsNodeOf<layer::Activate>(node) &&
          std::get<layer::Activate>(node->layer).activation.kind == ActivationKind::kSigmoid);
}

const Node* NodeThatMakes(const Model& model, TensorId tensor) {
  const auto found = std::ranges::find(model.nodes, tensor, &Node::output);
  return found == model.nodes.end() ? nullptr : &*found;
}

}  // namespace

absl::Status StartFromLogits(const Model& model, std::string_view layer_name, bool altered,
                             KerasBackend backend, Measure& measure) {
  ScoreRule& rule = measure.rule;
  const bool tensorflow = backend == KerasBackend::kTensorFlow;
  const bool of_classes = rule.kind == ScoreKind::kCrossentropy;
  const bool focal = rule.kind == ScoreKind::kBinaryFocal;
  rule.clips_first = of_classes && rule.labels && tensorflow;
  if (focal && rule.from_logits) {
    rule.clipped = !tensorflow;  // It applies a sigmoid of its own.
    return absl::OkStatus();
  }

  const Node* const last = NodeThatMakes(model, measure.prediction);
  const Node* head = last;
  bool usable = true;
  // A Dropout hands its input on untouched in validation, head and all.
  while (IsNodeOf<layer::Reshape>(head) || IsNodeOf<layer::Dropout>(head) ||
         (head != nullptr && head->name == layer_name && !head->inputs.empty() && !IsHead(head))) {
    usable &= IsNodeOf<layer::Reshape>(head);
    head = NodeThatMakes(model, head->inputs[0]);
    // Any other layer that computes something hides the head before it.
    if (!usable && !IsNodeOf<layer::Dropout>(last) && head != nullptr && head->name != layer_name) {
      return absl::OkStatus();
    }
  }
  if (!IsHead(head)) return absl::OkStatus();
  const bool softmax = IsNodeOf<layer::Softmax>(head);
  usable &= head->mask == kAbsent &&
            (!softmax || model.tensors[head->output].columns() == measure.columns);
  if (rule.kind == ScoreKind::kAccuracy && softmax && usable) measure.prediction = head->inputs[0];
  if (!of_classes && !focal && rule.kind != ScoreKind::kBinaryCrossentropy) return absl::OkStatus();

  // Casting from bfloat16, like any other operation, makes a tensor that has no logits.
  const bool untouched = !altered && !head->bfloat16;
  if (!rule.from_logits && softmax == of_classes) {
    if (!usable) return absl::OkStatus();
    rule.clipped = !(tensorflow && untouched && (head == last || head->name == layer_name));
  } else if (!tensorflow) {
    return absl::OkStatus();
  } else if (!usable || !untouched || head->name != layer_name || focal) {
    return absl::UnimplementedError(absl::StrCat(
        "the built-in trainer does not support a ", of_classes ? "categorical" : "binary",
        " cross-entropy", rule.from_logits ? " with from_logits=True" : "", " after the ",
        softmax ? "softmax" : "sigmoid", " of the layer '", head->name, "' in this model"));
  }
  rule.from_logits = true;
  measure.prediction = head->inputs[0];
  return absl::OkStatus();
}

void DropUnreadHead(Model& model, TensorId output) {
  const std::vector<TensorId> scored = model.ScoredTensors();
  while (true) {
    const Node* node = NodeThatMakes(model, output);
    const auto reads = [&](const Node& other) {
      return other.mask == output || std::ranges::count(other.inputs, output) > 0;
    };
    if (!(IsHead(node) || IsNodeOf<layer::Reshape>(node)) ||
        std::ranges::count(scored, output) > 0 || std::ranges::any_of(model.nodes, reads)) {
      return;
    }
    output = node->inputs[0];
    model.nodes.erase(model.nodes.begin() + (node - model.nodes.data()));
  }
}

}  // namespace trainshed::trainer
