#include "worker/trainer/engine/fusion.h"

#include <variant>

#include "worker/trainer/backend/activation_math.h"

namespace trainshed::trainer {
namespace {

template <typename Kind>
const Kind* As(const Node* node) {
  return node == nullptr ? nullptr : std::get_if<Kind>(&node->layer);
}

}  // namespace

Fusion::Fusion(const Model& model)
    : producers_(model.tensors.size()), readers_(model.tensors.size()) {
  for (const Node& node : model.nodes) {
    producers_[node.output] = &node;
    for (const TensorId input : node.inputs) readers_[input].push_back(&node);
  }
  for (const TensorId scored : model.ScoredTensors()) readers_[scored].push_back(nullptr);
}

const Node* Fusion::SoleReader(TensorId tensor) const {
  return readers_[tensor].size() == 1 ? readers_[tensor][0] : nullptr;
}

const Node* Fusion::EpilogueOf(const Node& node) const {
  if (As<layer::Dense>(&node) == nullptr && As<layer::Convolution>(&node) == nullptr) {
    return nullptr;
  }
  const Node* reader = SoleReader(node.output);
  const auto* activate = As<layer::Activate>(reader);
  const bool fits = activate != nullptr && activate->activation.kind <= ActivationKind::kSigmoid;
  return fits ? reader : nullptr;
}

bool Fusion::IsEpilogue(const Node& node) const {
  const Node* producer = node.inputs.empty() ? nullptr : producers_[node.inputs[0]];
  return producer != nullptr && EpilogueOf(*producer) == &node;
}

bool Fusion::OnlyPooled(const Node& convolution) const {
  const Node* epilogue = EpilogueOf(convolution);
  if (epilogue != nullptr && epilogue != &convolution + 1) return false;
  const Node* last = epilogue == nullptr ? &convolution : epilogue;
  const auto* pool = As<layer::Pool>(SoleReader(last->output));
  return pool != nullptr && pool->maximum && SoleReader(last->output) == last + 1;
}

bool Fusion::IsSpare(TensorId tensor) const {
  const Node* producer = producers_[tensor];
  const Node* reader = SoleReader(tensor);
  const auto* normalize = As<layer::Normalize>(producer);
  return reader != nullptr &&
         (As<layer::Dense>(producer) != nullptr || As<layer::Convolution>(producer) != nullptr ||
          (normalize != nullptr && normalize->activation.kind == ActivationKind::kLinear) ||
          As<layer::Sum>(producer) != nullptr);
}

bool Fusion::CancelsBias(const Node& node) const {
  const Node* reader = SoleReader(node.output);
  const auto* normalize = As<layer::Normalize>(reader);
  return normalize != nullptr && normalize->kind == NormKind::kBatch && reader->mask == kAbsent &&
         reader->inputs[0] == node.output;
}

Fusion::BeforePool Fusion::Before(const Node& pool) const {
  BeforePool before;
  if (!std::get<layer::Pool>(pool.layer).maximum) return before;
  const auto private_producer = [this](const Node& reader) {
    return SoleReader(reader.inputs[0]) == &reader ? producers_[reader.inputs[0]] : nullptr;
  };
  const Node* producer = private_producer(pool);
  if (const auto* activate = As<layer::Activate>(producer);
      activate != nullptr && !SlopeNeedsInput(activate->activation)) {
    before.activate = producer;
    producer = private_producer(*producer);
  }
  if (As<layer::Convolution>(producer) != nullptr) before.convolution = producer;
  return before;
}

}  // namespace trainshed::trainer
