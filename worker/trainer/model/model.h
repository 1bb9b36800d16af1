// A compiled model as plain data: a graph whose shapes are all known, with masks made explicit and
// nested models flattened. It holds no weights.
#pragma once

#include <cstdint>
#include <functional>
#include <optional>
#include <string>
#include <vector>

#include "worker/trainer/backend/ops.h"
#include "worker/trainer/model/measure.h"  // IWYU pragma: export
#include "worker/trainer/model/node.h"     // IWYU pragma: export

namespace trainshed::trainer {

// An array of float32 that is saved with the model: a weight, or an optimizer's slot for one.
struct Variable {
  std::string path;  // Its dataset in model.weights.h5: "layers/dense/vars/0", "optimizer/vars/2".
  std::string name;  // For people: "dense_1/kernel".
  Shape shape;
  bool trainable = false;
  VariableId slot_of = kAbsent;  // For a slot, its weight.
  int slot = 0;                  // For a slot, its index in Update::slots.
  // A regularizer adds l1 * sum(|w|) + l2 * sum(w^2) to the loss, if the weight is trainable.
  float l1 = 0;
  float l2 = 0;
  bool idle = false;  // It is trainable, but no backward pass reaches it.

  bool regularized() const { return trainable && (l1 != 0 || l2 != 0); }
  bool of_optimizer() const { return path.starts_with("optimizer/"); }
};

// An activity regularizer, which adds l1 * sum(|y|) + l2 * sum(y^2) of a layer's output, divided by
// the number of its rows (examples times frames), to the loss.
struct ActivityPenalty {
  TensorId tensor = kAbsent;
  float l1 = 0;
  float l2 = 0;
};

// An array of the data: an input, an output's targets, or their sample weights.
struct Feed {
  std::string name;
  Shape shape;
  // If positive, the values are staged as int32, and whoever stages them must first check that
  // they are in [0, index_limit). Otherwise they are staged as float32.
  int64_t index_limit = 0;
  bool integral = false;  // The model declares an integer type, to which Keras would truncate.
  TensorId tensor = kAbsent;
  std::optional<int32_t> ignored_label;  // It is allowed too, wherever it lies.
  bool boolean = false;  // The model declares bool, so whoever stages a value makes it 0 or 1.
};

// The learning rate after so many updates.
using RateSchedule = std::function<float(int64_t)>;

struct Optimizer {
  OptimizerRule rule;
  float learning_rate = 0;
  // Keras computes the rate, and saves none. `schedule` is empty if the caller computes it.
  bool scheduled = false;
  RateSchedule schedule;
  bool clip_globally = false;             // rule.clip_norm is for all gradients together.
  float initial_slot = 0;                 // What slots hold before the first step.
  VariableId momentum_product = kAbsent;  // Nadam's.
};

struct Model {
  std::vector<Tensor> tensors;
  std::vector<Node> nodes;  // Each after those that it reads.
  // The weights, then the optimizer's. Keras also saves the count of iterations and any learning
  // rate, as "optimizer/vars/0" and "optimizer/vars/1"; those are not listed.
  std::vector<Variable> variables;
  std::vector<float> constants;  // Arrays that nodes read, one after another. They are not saved.

  std::vector<Feed> inputs;
  std::vector<Feed> targets, sample_weights;  // In the order of the outputs that have any.

  std::vector<Measure> losses;  // At least one.
  std::vector<Measure> metrics;
  std::vector<ActivityPenalty> activity_penalties;
  Optimizer optimizer;

  // The inputs, the targets and the sample weights.
  std::vector<const Feed*> feeds() const;
  // The tensors that are read after the forward pass, and so must outlive it unchanged.
  std::vector<TensorId> ScoredTensors() const;
  // Whether the divisors of the loss's terms are in a fixed ratio, so that their gradients can be
  // added before any is known. Two different masks are not, nor is a mask with an activity penalty.
  bool shares_divisor() const;
  // Whether the losses and metrics of micro-batches can add up to those of a batch.
  bool splits() const;
};

}  // namespace trainshed::trainer
