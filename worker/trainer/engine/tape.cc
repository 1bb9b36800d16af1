#include "worker/trainer/engine/tape.h"

#include <utility>

namespace trainshed::trainer {

Tape::Tape(const Model& model, const Layout& layout, ProgramKey key, ProgramBuilder& builder)
    : model_(model),
      layout_(layout),
      fusion_(model),
      key_(key),
      builder_(builder),
      values_(model.tensors.size()),
      gradients_(model.tensors.size()),
      offers_(model.tensors.size()),
      claims_(model.variables.size()) {
  for (size_t i = 0; i < model.inputs.size(); ++i) {
    values_[model.inputs[i].tensor] = {kStaged + layout.inputs[i]};
  }
}

Ref Tape::NewGradient(TensorId id) {
  if (!WantsGradient(id)) return {};
  return offers_[id] ? std::exchange(offers_[id], {}) : builder_.NewBuffer(Count(id));
}

void Tape::AddGradient(TensorId id, Ref gradient) {
  if (!WantsGradient(id)) return;
  if (!gradients_[id]) {
    if (gradient.buffer >= 0) gradient_buffers_.push_back(gradient.buffer);
    gradients_[id] = gradient;
    return;
  }
  builder_.Emit(Blend{.out = builder_.UseFlat(gradients_[id]),
                      .a = builder_.UseFlat(gradient),
                      .extents = {1, 1, Count(id)},
                      .accumulate = true});
}

Tape::WeightGradient Tape::ClaimGradient(VariableId id) {
  if (id == kAbsent) return {};
  return {layout_.gradients[id], claims_[id]++ > 0 || layout_.split};
}

int64_t Tape::ClaimLookups(VariableId id, int64_t lookups) {
  return std::exchange(claims_[id], claims_[id] + lookups);
}

void Tape::OnBackward(const Node& node, std::function<void(Ref)> backward) {
  if (!repeating_) steps_.push_back({node.output, std::move(backward)});
}

void Tape::RunBackward(absl::FunctionRef<void()> before_step) {
  for (auto step = steps_.rbegin(); step != steps_.rend(); ++step) {
    before_step();
    if (const Ref gradient = gradients_[step->output]) step->backward(gradient);
  }
}

void Tape::Repeat(absl::FunctionRef<void()> lower) {
  repeating_ = true;
  lower();
  repeating_ = false;
}

}  // namespace trainshed::trainer
