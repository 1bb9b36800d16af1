#include "worker/trainer/model/measure_config.h"

#include <algorithm>
#include <cmath>
#include <limits>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "absl/strings/ascii.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/strip.h"
#include "base/status_macros.h"
#include "base/text.h"

namespace trainshed::trainer {
namespace {

constexpr size_t kLongestMeasureName = 80;
// Each is an operation of its own.
constexpr size_t kMostListedThresholds = 256;
constexpr int32_t kMostEvenThresholds = 1 << 14;

// By the names of Keras's functions, which are those of its classes in snake case.
constexpr std::pair<std::string_view, ScoreKind> kMeasures[] = {
    {"mse", ScoreKind::kSquaredError},
    {"mean_squared_error", ScoreKind::kSquaredError},
    {"root_mean_squared_error", ScoreKind::kSquaredError},
    {"mae", ScoreKind::kAbsoluteError},
    {"mean_absolute_error", ScoreKind::kAbsoluteError},
    {"mape", ScoreKind::kPercentageError},
    {"mean_absolute_percentage_error", ScoreKind::kPercentageError},
    {"msle", ScoreKind::kSquaredLogError},
    {"mean_squared_logarithmic_error", ScoreKind::kSquaredLogError},
    {"huber", ScoreKind::kHuber},
    {"log_cosh", ScoreKind::kLogCosh},
    {"log_cosh_error", ScoreKind::kLogCosh},
    {"poisson", ScoreKind::kPoisson},
    {"hinge", ScoreKind::kHinge},
    {"squared_hinge", ScoreKind::kSquaredHinge},
    {"bce", ScoreKind::kBinaryCrossentropy},
    {"binary_crossentropy", ScoreKind::kBinaryCrossentropy},
    {"binary_focal_crossentropy", ScoreKind::kBinaryFocal},
    {"binary_accuracy", ScoreKind::kBinaryAccuracy},
    {"kld", ScoreKind::kDivergence},
    {"kl_divergence", ScoreKind::kDivergence},
    {"cosine_similarity", ScoreKind::kCosine},
    // These take labels if their name starts with "sparse_".
    {"categorical_crossentropy", ScoreKind::kCrossentropy},
    {"categorical_accuracy", ScoreKind::kAccuracy},
    {"top_k_categorical_accuracy", ScoreKind::kTopK},
};

constexpr std::pair<std::string_view, Confusion::Result> kConfusions[] = {
    {"true_positives", Confusion::Result::kTruePositives},
    {"false_positives", Confusion::Result::kFalsePositives},
    {"true_negatives", Confusion::Result::kTrueNegatives},
    {"false_negatives", Confusion::Result::kFalseNegatives},
    {"precision", Confusion::Result::kPrecision},
    {"recall", Confusion::Result::kRecall},
    {"auc", Confusion::Result::kRoc},
};

float UsualParameter(ScoreKind kind) {
  if (kind == ScoreKind::kBinaryAccuracy) return 0.5f;
  if (kind == ScoreKind::kBinaryFocal) return 2;
  if (kind == ScoreKind::kCosine) return -1;
  return kind == ScoreKind::kTopK ? 5 : 1;
}

// With Keras's defaults for its options.
std::optional<Measure> MeasureNamed(std::string_view given) {
  const std::string snake = SnakeCase(given.substr(0, kLongestMeasureName));
  std::string_view name = snake;
  const bool sparse = absl::ConsumePrefix(&name, "sparse_");
  Measure measure{.name = Printable(given, kLongestMeasureName), .root = name.starts_with("root_")};
  for (const auto& [known, kind] : kMeasures) {
    if (known != name || (sparse && kind < ScoreKind::kCrossentropy)) continue;
    measure.rule = {.kind = kind, .labels = sparse, .parameter = UsualParameter(kind)};
    return measure;
  }
  for (const auto& [known, result] : kConfusions) {
    if (known != snake) continue;
    measure.confusion = result == Confusion::Result::kRoc
                            ? Confusion{.result = result, .even_thresholds = 200}
                            : Confusion{.result = result, .thresholds = {0.5f}};
    return measure;
  }
  return std::nullopt;
}

// Of a number, a list, or a tensor as Keras writes it.
std::vector<double> NumbersOf(Options& options, std::string_view key) {
  Json given = options.Get(key);
  if (given.null()) return {};
  if (given.is_object()) given = given["config"]["value"];
  std::vector<double> numbers;
  for (const Json& item : given.is_list() ? given.items() : std::vector{given}) {
    const double number = item.number().value_or(NAN);
    const bool fits = std::abs(number) <= std::numeric_limits<float>::max();
    if (!fits) options.RefuseOption(key);
    numbers.push_back(fits ? number : 0);
  }
  return numbers;
}

void ReadCurve(Options& options, int64_t columns, Confusion& curve) {
  if (options.Choice("curve", {"ROC", "PR"}) == 1) {
    curve.result = Confusion::Result::kPrecisionRecall;
  }
  curve.summation = static_cast<Confusion::Summation>(
      options.Choice("summation_method", {"interpolation", "minoring", "majoring"}));
  curve.from_logits = options.Flag("from_logits", false);
  curve.even_thresholds = options.Positive("num_thresholds");
  if (curve.even_thresholds < 2 || curve.even_thresholds > kMostEvenThresholds) {
    options.RefuseOption("num_thresholds");
  }
  std::vector<double> listed = NumbersOf(options, "thresholds");
  std::ranges::sort(listed);
  const auto steps = static_cast<double>(listed.size() + 1);
  bool even = true;
  for (size_t i = 0; i < listed.size(); ++i) {
    const double expected = static_cast<double>(i + 1) / steps;
    even &= std::abs(listed[i] - expected) <= 1e-7 + 1e-5 * expected;
  }
  if (!even) {
    if (listed.size() > kMostListedThresholds) options.RefuseOption("thresholds");
    curve.even_thresholds = 0;
    curve.thresholds = {-1e-7f};
    for (const double threshold : listed) curve.thresholds.push_back(static_cast<float>(threshold));
    curve.thresholds.push_back(1 + 1e-7f);
  }
  options.Ignore({"num_labels"});
  curve.averages_columns = options.Flag("multi_label", false);
  curve.column_weights = NumbersOf(options, "label_weights");
  if (curve.averages_columns && columns > kMostEvenThresholds) {
    options.RefuseOption("multi_label");
  } else if (curve.averages_columns && curve.column_weights.empty()) {
    curve.column_weights.assign(columns, 1);
  } else if (!curve.column_weights.empty() && std::ssize(curve.column_weights) != columns) {
    options.RefuseOption("label_weights");
  }
}

void ReadConfusion(Options& options, int64_t columns, Confusion& confusion) {
  if (confusion.result == Confusion::Result::kRoc) return ReadCurve(options, columns, confusion);
  if (!options.Get("top_k").null()) {
    confusion.top_k = options.Positive("top_k");
    confusion.thresholds = {-1e10f};
  }
  // With several, Keras's history holds an array for each epoch.
  const std::vector<double> listed = NumbersOf(options, "thresholds");
  if (listed.size() > 1) options.RefuseOption("thresholds");
  if (!listed.empty()) confusion.thresholds = {static_cast<float>(listed[0])};
  if (const Json given = options.Get("class_id"); !given.null()) {
    const int64_t id = given.integer().value_or(-1);
    if (id < 0 || id >= columns || columns > kMostEvenThresholds) {
      return options.RefuseOption("class_id");
    }
    confusion.column_weights.assign(columns, 0);
    confusion.column_weights[id] = 1;
  }
}

void ReadScoreRule(Options& options, ScoreRule& rule) {
  const ScoreKind kind = rule.kind;
  if (options.Number("axis", -1) != -1) options.RefuseOption("axis");
  if (kind == ScoreKind::kCrossentropy || kind == ScoreKind::kBinaryCrossentropy ||
      kind == ScoreKind::kBinaryFocal) {
    rule.from_logits = options.Flag("from_logits", false);
    if (!rule.labels) rule.smoothing = options.Float("label_smoothing", 0);
  }
  for (const auto& [of, key] : {std::pair(ScoreKind::kBinaryAccuracy, "threshold"),
                                {ScoreKind::kHuber, "delta"},
                                {ScoreKind::kBinaryFocal, "gamma"},
                                {ScoreKind::kTopK, "k"}}) {
    if (of == kind) rule.parameter = options.Float(key, rule.parameter);
  }
  if (kind != ScoreKind::kBinaryFocal) return;
  const float alpha = options.Float("alpha", 0.25);
  if (options.Flag("apply_class_balancing", false)) {
    rule.positive_weight = alpha;
    rule.negative_weight = 1 - alpha;
  }
}

void ReadReduction(Options& options, Measure& loss) {
  const int reduction = options.Choice(
      "reduction", {"sum_over_batch_size", "sum", "mean_with_sample_weight", "mean", "auto"});
  loss.sums = reduction == 1;
  loss.counts_weights = reduction == 2;
  if (loss.rule.labels && !options.Get("ignore_class").null()) {
    const std::optional<int64_t> label = options.Get("ignore_class").integer();
    if (!label) options.RefuseOption("ignore_class");
    loss.ignored_label = static_cast<int32_t>(label.value_or(0));
  }
}

absl::StatusOr<Measure> ReadMeasure(Json given, bool is_loss, TargetForm form) {
  const std::string_view noun = is_loss ? "loss" : "metric";
  const std::string_view type = given["class_name"].text();
  const bool is_function = type == "function";
  const bool is_object = given.is_object() && !is_function;
  const std::string_view name = is_object ? type : (is_function ? given["config"] : given).text();
  const std::string lower = absl::AsciiStrToLower(given.text().substr(0, kLongestMeasureName));
  const bool by_form =
      is_loss ? lower == "crossentropy" || lower == "ce" : lower == "accuracy" || lower == "acc";
  std::optional<Measure> measure =
      MeasureNamed(by_form ? absl::StrCat(form.columns == 1 ? "binary_"
                                          : form.labels     ? "sparse_categorical_"
                                                            : "categorical_",
                                          is_loss ? "crossentropy" : "accuracy")
                           : name);
  if (is_loss && measure &&
      (measure->confusion || measure->root || measure->rule.kind >= ScoreKind::kAccuracy ||
       measure->rule.kind == ScoreKind::kBinaryAccuracy)) {
    measure.reset();
  }
  if (!measure) {
    return absl::UnimplementedError(
        absl::StrCat("the built-in trainer does not support the ", noun, " ", given.Describe()));
  }
  if (by_form) measure->name = given.text();
  // The function is the loss, which is negated, and the class is not.
  if (!is_loss && !is_function && measure->rule.kind == ScoreKind::kCosine) {
    measure->rule.parameter = 1;
  }
  if (!is_object) return *std::move(measure);

  Options options(given, noun, is_loss ? "keras.losses" : "keras.metrics");
  measure->name = options.name();
  options.Choice("dtype", {"float32"});
  if (measure->confusion) {
    ReadConfusion(options, form.columns, *measure->confusion);
  } else {
    ReadScoreRule(options, measure->rule);
  }
  if (is_loss) ReadReduction(options, *measure);
  // Keras writes None for "none", which leaves a loss as an array.
  if (is_loss && std::ranges::count(given["config"].keys(), "reduction") > 0 &&
      given["config"]["reduction"].null()) {
    options.RefuseOption("reduction");
  }
  RETURN_IF_ERROR(options.Finish());
  return *std::move(measure);
}

}  // namespace

absl::StatusOr<Measure> ReadLoss(Json given, TargetForm form) {
  return ReadMeasure(given, /*is_loss=*/true, form);
}

absl::StatusOr<Measure> ReadMetric(Json given, TargetForm form) {
  return ReadMeasure(given, /*is_loss=*/false, form);
}

}  // namespace trainshed::trainer
