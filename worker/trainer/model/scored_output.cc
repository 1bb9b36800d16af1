#include "worker/trainer/model/scored_output.h"

#include <algorithm>
#include <cmath>
#include <utility>

#include "absl/strings/str_cat.h"
#include "base/status_macros.h"
#include "worker/trainer/model/heads.h"
#include "worker/trainer/model/measure_config.h"

namespace trainshed::trainer {
namespace {

Shape RowsOf(const Shape& shape) { return {shape.begin(), shape.end() - 1}; }

template <typename... Words>
absl::Status Unsupported(const Words&... words) {
  return absl::UnimplementedError(absl::StrCat("the built-in trainer does not support ", words...));
}

}  // namespace

std::optional<Shape> SettleShape(const Shape& wanted, Shape given) {
  if (given.size() == wanted.size() + 1 && given.back() == 1) given.pop_back();
  if (given.size() + 1 == wanted.size() && wanted.back() == 1) given.push_back(1);
  const auto fits = [](int64_t size, int64_t has) { return size == kOpenSize || size == has; };
  if (!std::ranges::equal(wanted, given, fits)) return std::nullopt;
  return given;
}

ScoredOutput::ScoredOutput(Model& model, Value value, std::string name, std::string layer_name,
                           KerasBackend backend)
    : model_(model),
      value_(value),
      name_(std::move(name)),
      layer_name_(std::move(layer_name)),
      backend_(backend),
      shape_(model.tensors[value.tensor].shape) {}

absl::Status ScoredOutput::AddTarget(const std::optional<Shape>& given, Json loss) {
  if (shape_.empty()) return Unsupported("an output with no axis");
  const int64_t columns = shape_.back();
  labels_ = given && columns > 1 && !SettleShape(shape_, *given);
  bool elementwise = false;
  if (!loss.null()) {
    ASSIGN_OR_RETURN(const Measure measure, ReadLoss(loss, {columns, labels_}));
    labels_ = measure.rule.labels;
    elementwise = measure.rule.kind <= ScoreKind::kSquaredHinge;
    ignored_label_ = measure.ignored_label;
  }
  Feed feed{.name = name_,
            .shape = labels_ ? RowsOf(shape_) : shape_,
            .index_limit = labels_ ? columns : 0,
            .ignored_label = ignored_label_};
  if (given && !SettleShape(feed.shape, *given)) {
    const std::string problem =
        absl::StrCat("the model's output '", name_, "' and its loss need ",
                     labels_ ? "class numbers" : "targets", " of shape ", FormatShape(feed.shape),
                     " for each example, but they have shape ", FormatShape(*given));
    // Keras repeats one number across a row.
    const bool repeats =
        !labels_ && given->size() == shape_.size() && given->back() == 1 && elementwise;
    return repeats ? absl::UnimplementedError(problem) : absl::InvalidArgumentError(problem);
  }
  label_axis_ = labels_ && given && given->size() == shape_.size();
  squeezed_ = !labels_ && given && !given->empty() && given->size() < shape_.size() &&
              value_.mask == kAbsent;
  if (squeezed_) shape_.pop_back();
  target_ = static_cast<int>(model_.inputs.size() + model_.targets.size());
  model_.targets.push_back(std::move(feed));
  return absl::OkStatus();
}

absl::Status ScoredOutput::SetWeights(int feed) {
  if (target_ == kAbsent) return absl::OkStatus();
  const Shape rows = RowsOf(shape_), &given = model_.feeds()[feed]->shape;
  std::optional<Shape> shape = SettleShape(Shape(rows.size(), kOpenSize), given);
  if (!shape && SettleShape(rows, given)) shape = rows;
  // Keras broadcasts them. Here only their last axes may be of 1.
  while (shape && !shape->empty() && shape->back() == 1) shape->pop_back();
  if (!shape || !std::equal(shape->begin(), shape->end(), rows.begin())) {
    return Unsupported("sample weights of shape ", FormatShape(given),
                       " for each example of the output '", name_, "', whose losses have shape ",
                       FormatShape(rows));
  }
  weights_ = feed;
  rows_per_weight_ = ElementCount(rows) / ElementCount(*shape);
  return absl::OkStatus();
}

absl::StatusOr<Measure> ScoredOutput::Bind(Measure measure, bool weighted, bool altered) const {
  if (target_ == kAbsent) {
    return absl::InvalidArgumentError(
        absl::StrCat("the data has no targets for the model's output '", name_, "'"));
  }
  measure.prediction = value_.tensor;
  // These metrics take no notice of a mask in Keras.
  if (!measure.confusion && !measure.root) measure.mask = value_.mask;
  measure.rows = ElementCount(RowsOf(shape_));
  measure.columns = shape_.back();
  if (measure.mask != kAbsent && model_.tensors[measure.mask].per_example() != measure.rows) {
    return Unsupported("a mask of this shape on the output '", name_, "'");
  }
  measure.target = target_;
  if (weighted) {
    measure.weights = weights_;
    measure.rows_per_weight = rows_per_weight_;
  }
  RETURN_IF_ERROR(StartFromLogits(model_, layer_name_, altered, backend_, measure));
  return measure;
}

absl::StatusOr<Measure> ScoredOutput::Loss(Json given) const {
  ASSIGN_OR_RETURN(Measure loss, ReadLoss(given, {squeezed_ ? 1 : shape_.back(), labels_}));
  if (loss.counts_weights && rows_per_weight_ > 1) {
    return Unsupported("reduction=mean_with_sample_weight with one weight for several steps");
  }
  return Bind(std::move(loss), /*weighted=*/true, /*altered=*/squeezed_ || ignored_label_);
}

absl::StatusOr<Measure> ScoredOutput::Metric(Json given, bool weighted) const {
  const int64_t columns = squeezed_ || shape_.empty() ? 1 : shape_.back();
  ASSIGN_OR_RETURN(Measure metric, ReadMetric(given, {columns, labels_}));
  ScoreRule& rule = metric.rule;
  if (rule.labels && !labels_ && rule.kind == ScoreKind::kAccuracy && columns == 1) {
    // The only class is 0, which no threshold is above.
    rule = {.kind = ScoreKind::kBinaryAccuracy, .parameter = INFINITY};
  } else if (label_axis_ && !metric.confusion && rule.kind <= ScoreKind::kLogCosh) {
    rule.labels = true;  // Keras compares every column with the label.
  }
  const bool strays = ignored_label_ && (*ignored_label_ < 0 || *ignored_label_ >= columns);
  const bool by_column = metric.confusion && !metric.confusion->column_weights.empty();
  if ((target_ != kAbsent && rule.labels != labels_) ||
      (strays && rule.kind == ScoreKind::kCrossentropy) ||
      (squeezed_ && (by_column || rule.kind >= ScoreKind::kAccuracy))) {
    return Unsupported("the metric ", given.Describe(), " with the ",
                       labels_ ? "class numbers" : "targets", " of the output '", name_, "'");
  }
  metric.counts_weights = true;
  metric.masked_in_training = backend_ != KerasBackend::kJax || value_.mask == kAbsent;
  return Bind(std::move(metric), weighted, /*altered=*/false);
}

}  // namespace trainshed::trainer
