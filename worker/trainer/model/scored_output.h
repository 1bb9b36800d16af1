// Joins one output of a model to its targets, its sample weights, its loss and its metrics.
#pragma once

#include <optional>
#include <string>

#include "absl/status/statusor.h"
#include "worker/trainer/model/graph.h"
#include "worker/trainer/model/keras_config.h"
#include "worker/trainer/model/options.h"

namespace trainshed::trainer {

// `wanted` with its open dimensions settled, or nothing if `given` does not fit it.
constexpr int64_t kOpenSize = -1;
std::optional<Shape> SettleShape(const Shape& wanted, Shape given);

// Borrows the model, and adds its feeds to it. Each step comes before those listed after it, and
// all outputs' AddTarget before any SetWeights.
class ScoredOutput {
 public:
  // `name` is the one in Keras's history, and `layer_name` that of the layer that makes it.
  ScoredOutput(Model& model, Value value, std::string name, std::string layer_name,
               KerasBackend backend);

  const std::string& name() const { return name_; }

  // `given` is the shape of one example's targets, if that is known. `loss` may be null.
  absl::Status AddTarget(const std::optional<Shape>& given, Json loss);
  // They are in Model::feeds() at `feed`.
  absl::Status SetWeights(int feed);

  absl::StatusOr<Measure> Loss(Json given) const;
  absl::StatusOr<Measure> Metric(Json given, bool weighted) const;

 private:
  absl::StatusOr<Measure> Bind(Measure measure, bool weighted, bool altered) const;

  Model& model_;
  const Value value_;
  const std::string name_, layer_name_;
  const KerasBackend backend_;
  // Of one example, as the measures see it: without a last axis of 1 that the targets lack.
  Shape shape_;
  bool squeezed_ = false;
  bool labels_ = false;
  bool label_axis_ = false;  // The labels have a last axis of 1.
  std::optional<int32_t> ignored_label_;
  int target_ = kAbsent, weights_ = kAbsent;
  int64_t rows_per_weight_ = 1;
};

}  // namespace trainshed::trainer
