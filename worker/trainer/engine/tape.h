// The state of compiling one micro-batch: where each tensor and its gradient are, and what the
// backward pass has yet to do.
#pragma once

#include <cstdint>
#include <functional>
#include <vector>

#include "absl/functional/function_ref.h"
#include "worker/trainer/engine/fusion.h"
#include "worker/trainer/engine/layout.h"
#include "worker/trainer/engine/program_builder.h"
#include "worker/trainer/model/model.h"

namespace trainshed::trainer {

class Tape {
 public:
  // Borrows its arguments.
  Tape(const Model& model, const Layout& layout, ProgramKey key, ProgramBuilder& builder);

  const Model& model() const { return model_; }
  const Layout& layout() const { return layout_; }
  const Fusion& fusion() const { return fusion_; }
  ProgramBuilder& builder() const { return builder_; }
  bool training() const { return key_.phase == Phase::kTrain; }
  int64_t examples() const { return key_.examples; }
  // Whether the nodes now being lowered have run before, and run again for the backward pass.
  bool repeating() const { return repeating_; }

  // Sizes, over the whole micro-batch. Rows and columns split a tensor before its last axis.
  const Shape& ShapeOf(TensorId id) const { return model_.tensors[id].shape; }
  int64_t Frames(TensorId id) const { return examples() * model_.tensors[id].frames; }
  int64_t Count(TensorId id) const { return examples() * model_.tensors[id].per_example(); }
  int64_t Columns(TensorId id) const { return model_.tensors[id].columns(); }
  int64_t Rows(TensorId id) const { return Count(id) / Columns(id); }

  // Several tensors may share a buffer, so only one that Fusion calls spare may be overwritten.
  // These give nowhere for kAbsent.
  Ref Value(TensorId id) const { return id == kAbsent ? Ref{} : values_[id]; }
  Ref Weight(VariableId id) const { return {id == kAbsent ? kNone : layout_.values[id]}; }
  void SetValue(TensorId id, Ref value) { values_[id] = value; }
  Ref NewValue(TensorId id) { return values_[id] = builder_.NewBuffer(Count(id)); }

  // Whether the backward pass will reach this tensor.
  bool WantsGradient(TensorId id) const { return training() && model_.tensors[id].learned; }
  // A buffer for the tensor's gradient if it wants one, and otherwise nowhere.
  Ref NewGradient(TensorId id);
  // Makes `place` the first buffer that NewGradient gives for the tensor, which may save a copy.
  void OfferGradient(TensorId id, Ref place) {
    if (!repeating_) offers_[id] = place;
  }
  // Adds to a tensor's gradient, if it wants one. The caller gives up `gradient`.
  void AddGradient(TensorId id, Ref gradient);
  // What has been added so far, or nowhere. The caller may add to it in place.
  Ref GradientSoFar(TensorId id) const { return gradients_[id]; }

  struct WeightGradient {
    Offset at = kNone;        // Absent if the variable is, or is not trained.
    bool accumulate = false;  // Whether it already holds a part of the sum.
  };
  // The caller must then write it.
  WeightGradient ClaimGradient(VariableId id);
  // Where the next `lookups` for each example go among those of a sparse gradient.
  int64_t ClaimLookups(VariableId id, int64_t lookups);

  // Has `backward` called with the gradient of the node's output, which it may overwrite, once
  // that is complete; or never, if it has none.
  void OnBackward(const Node& node, std::function<void(Ref)> backward);
  // Calls `before_step` ahead of each function that OnBackward was given, called or not.
  void RunBackward(absl::FunctionRef<void()> before_step);

  // Calls `lower` with repeating() set. The backward steps of the first lowering stay in force.
  void Repeat(absl::FunctionRef<void()> lower);
  // The buffers that have held gradients.
  const std::vector<int>& gradient_buffers() const { return gradient_buffers_; }

 private:
  struct Step {
    TensorId output;
    std::function<void(Ref)> backward;
  };

  const Model& model_;
  const Layout& layout_;
  const Fusion fusion_;
  const ProgramKey key_;
  ProgramBuilder& builder_;
  std::vector<Ref> values_, gradients_, offers_;
  std::vector<int64_t> claims_;  // By variable.
  std::vector<Step> steps_;
  std::vector<int> gradient_buffers_;
  bool repeating_ = false;
};

}  // namespace trainshed::trainer
