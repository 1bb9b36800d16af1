// A compiled model as plain data: a graph whose shapes are all known, with masks made explicit and
// nested models flattened. It holds no weights.
#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "worker/trainer/backend/ops.h"
#include "worker/trainer/model/node.h"  // IWYU pragma: export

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
};

// An activity regularizer, which adds l1 * sum(|y|) + l2 * sum(y^2) of a layer's output, divided by
// the number of its rows (examples times frames), to the loss.
struct ActivityPenalty {
  TensorId tensor = kAbsent;
  float l1 = 0;
  float l2 = 0;
};

// An array of the data: an input, or the targets.
struct Feed {
  std::string name;
  Shape shape;
  // If positive, the values are staged as int32, and whoever stages them must first check that
  // they are in [0, index_limit). Otherwise they are staged as float32.
  int64_t index_limit = 0;
  bool integral = false;  // The model declares an integer type, to which Keras would truncate.
  TensorId tensor = kAbsent;
};

// A loss or a metric.
struct Measure {
  std::string name;  // Its key in Keras's history.
  ScoreKind kind = ScoreKind::kSquaredError;
  bool from_logits = false;
  float smoothing = 0;
  float threshold = 0.5f;
};

struct Optimizer {
  OptimizerRule rule;
  float learning_rate = 0;
  bool clip_globally = false;  // rule.clip_norm is for all gradients together.
  float initial_slot = 0;      // What slots hold before the first step.
};

struct Model {
  std::vector<Tensor> tensors;
  std::vector<Node> nodes;  // Each after those that it reads.
  // The weights, then the optimizer's slots. Keras also saves the count of iterations and the
  // learning rate, as "optimizer/vars/0" and "optimizer/vars/1"; those are not listed.
  std::vector<Variable> variables;

  std::vector<Feed> inputs;
  Feed target;
  TensorId output = kAbsent;
  TensorId output_mask = kAbsent;

  std::vector<ActivityPenalty> activity_penalties;

  Measure loss;
  std::vector<Measure> metrics;
  Optimizer optimizer;
};

}  // namespace trainshed::trainer
