#include "worker/trainer/model/compile_config.h"

#include <algorithm>
#include <cmath>
#include <map>
#include <optional>
#include <string>
#include <string_view>
#include <utility>

#include "absl/strings/str_cat.h"
#include "base/status_macros.h"
#include "base/text.h"
#include "worker/trainer/model/heads.h"
#include "worker/trainer/model/layers.h"
#include "worker/trainer/model/optimizer_config.h"
#include "worker/trainer/model/scored_output.h"

namespace trainshed::trainer {
namespace {

// These keep a step's program short, and the totals within half a MiB.
constexpr size_t kMostOutputs = 256;
constexpr size_t kMostMetrics = 1024;
constexpr int64_t kMostTallies = 1 << 15;
constexpr int kDeepestList = 8;

absl::Status Refused(std::string_view what) {
  return absl::UnimplementedError(absl::StrCat("the built-in trainer does not support ", what));
}

// A dictionary of the user's, and not one that describes an object.
bool IsDictionary(Json given) { return given.is_object() && given["class_name"].null(); }

// As keras.tree.flatten, which orders a dictionary by key.
void AppendLeaves(Json given, std::vector<Json>& leaves, int depth = 0) {
  if (depth < kDeepestList && given.is_list()) {
    for (const Json& item : given.items()) AppendLeaves(item, leaves, depth + 1);
  } else if (depth < kDeepestList && IsDictionary(given)) {
    for (const std::string_view key : given.keys()) AppendLeaves(given[key], leaves, depth + 1);
  } else {
    leaves.push_back(given);
  }
}

std::vector<Json> LeavesOf(Json given) {
  std::vector<Json> leaves;
  if (!given.null()) AppendLeaves(given, leaves);
  return leaves;
}

class ObjectiveReader {
 public:
  ObjectiveReader(Json config, Ends ends, Model& model)
      : config_(config), ends_(std::move(ends)), model_(model) {}

  absl::Status Read(const std::vector<Value>& values, const DataShapes& data,
                    KerasBackend backend) {
    if (values.size() > kMostOutputs) return Refused("a model with so many outputs");
    if (values.size() > 1 && (ends_.structure == Ends::Structure::kNested ||
                              ends_.layer_names.size() != values.size())) {
      return Refused("outputs in nested lists or dictionaries");
    }
    if (values.empty() || ends_.layer_names.size() != values.size()) {
      return absl::InvalidArgumentError("the model does not name its outputs");
    }
    for (size_t i = 0; i < values.size(); ++i) {
      outputs_.emplace_back(model_, values[i], Printable(names()[i], 80), ends_.layer_names[i],
                            backend);
    }
    ASSIGN_OR_RETURN(losses_, LossesByOutput());
    RETURN_IF_ERROR(AddTargets(data.targets));
    RETURN_IF_ERROR(AddSampleWeights(data.sample_weights));
    RETURN_IF_ERROR(AddLosses());
    RETURN_IF_ERROR(AddMetrics(config_["metrics"], /*weighted=*/false));
    return AddMetrics(config_["weighted_metrics"], /*weighted=*/true);
  }

 private:
  bool keyed() const { return ends_.structure == Ends::Structure::kDictionary; }
  const std::vector<std::string>& names() const { return keyed() ? ends_.keys : ends_.layer_names; }

  // From a list with an item for each output, or a dictionary of some.
  absl::StatusOr<std::vector<Json>> ByOutput(Json given, std::string_view what) const {
    std::vector<Json> items = given.items();
    if (IsDictionary(given)) {
      for (const std::string_view key : given.keys()) {
        if (std::ranges::count(names(), key) > 0) continue;
        return absl::InvalidArgumentError(absl::StrCat(
            "compile() has ", what, " for '", Printable(key, 80), "', which is no output"));
      }
      for (const std::string& name : names()) items.push_back(given[name]);
    }
    if (items.size() == outputs_.size()) return items;
    return Refused(absl::StrCat(what, "=", given.Describe(), " for a model with ",
                                Count(std::ssize(outputs_), "output")));
  }

  absl::StatusOr<std::vector<Json>> LossesByOutput() const {
    const Json given = config_["loss"];
    if (std::ranges::all_of(LeavesOf(given), &Json::null)) {
      return absl::InvalidArgumentError("the model was compiled without a loss");
    }
    if (outputs_.size() == 1 && LeavesOf(given).size() == 1) return LeavesOf(given);
    if (given.is_list() || IsDictionary(given)) return ByOutput(given, "loss");
    return std::vector(outputs_.size(), given);
  }

  // What was given for each output, or only for those with a loss.
  absl::StatusOr<std::vector<std::optional<Shape>>> Spread(
      const std::vector<std::optional<Shape>>& given, std::string_view what) const {
    if (given.size() == outputs_.size()) return given;
    if (std::ssize(given) != std::ssize(losses_) - std::ranges::count_if(losses_, &Json::null)) {
      return absl::InvalidArgumentError(
          absl::StrCat("the model has ", Count(std::ssize(outputs_), "output"),
                       ", but the data has ", what, " for ", given.size()));
    }
    std::vector<std::optional<Shape>> spread;
    spread.reserve(losses_.size());
    auto next = given.begin();
    for (const Json& loss : losses_) spread.push_back(loss.null() ? std::nullopt : *next++);
    return spread;
  }

  absl::Status AddTargets(const std::vector<std::optional<Shape>>& given) {
    std::vector<std::optional<Shape>> shapes(outputs_.size());
    if (!given.empty()) {
      ASSIGN_OR_RETURN(shapes, Spread(given, "targets"));
    }
    for (size_t i = 0; i < outputs_.size(); ++i) {
      if (given.empty() || shapes[i]) RETURN_IF_ERROR(outputs_[i].AddTarget(shapes[i], losses_[i]));
    }
    return absl::OkStatus();
  }

  absl::Status AddSampleWeights(const std::vector<std::optional<Shape>>& given) {
    if (given.empty()) return absl::OkStatus();
    const bool shared = given.size() == 1;
    std::vector<std::optional<Shape>> shapes(outputs_.size(), given[0]);
    if (!shared) {
      ASSIGN_OR_RETURN(shapes, Spread(given, "sample weights"));
    }
    for (size_t i = 0; i < outputs_.size(); ++i) {
      const std::optional<Shape>& shape = shapes[i];
      if (!shape) continue;
      if (!shared || i == 0) {
        model_.sample_weights.push_back({.name = outputs_[i].name(), .shape = *shape});
      }
      RETURN_IF_ERROR(outputs_[i].SetWeights(static_cast<int>(model_.feeds().size()) - 1));
    }
    return absl::OkStatus();
  }

  // Keras flattens the losses and their weights, and pairs them in that order. Only two
  // dictionaries are paired by name.
  absl::StatusOr<float> LossWeightOf(size_t output) const {
    const Json given = config_["loss_weights"], losses = config_["loss"];
    const std::vector<Json> weights = LeavesOf(given);
    if (weights.empty()) return 1;
    Json weight;
    if (weights.size() != LeavesOf(losses).size()) {
      return Refused(absl::StrCat("loss_weights=", given.Describe(), " for these losses"));
    } else if (weights.size() == 1) {
      weight = weights[0];
    } else if (IsDictionary(losses) && IsDictionary(given)) {
      weight = given[names()[output]];
    } else if (IsDictionary(losses) && keyed()) {
      const std::vector<std::string_view> keys = losses.keys();
      weight = weights[std::ranges::find(keys, names()[output]) - keys.begin()];
    } else if (output < weights.size()) {
      weight = weights[output];
    }
    const double number = weight.number().value_or(NAN);
    if (std::abs(number) < 1e30) return static_cast<float>(number);
    return Refused(absl::StrCat("the loss weight ", weight.Describe()));
  }

  absl::Status AddLosses() {
    for (size_t i = 0; i < outputs_.size(); ++i) {
      if (losses_[i].null()) continue;
      ASSIGN_OR_RETURN(Measure loss, outputs_[i].Loss(losses_[i]));
      ASSIGN_OR_RETURN(loss.weight, LossWeightOf(i));
      loss.name = outputs_[i].name() + "_loss";
      model_.losses.push_back(std::move(loss));
    }
    if (model_.losses.size() == 1) model_.losses[0].name.clear();
    return absl::OkStatus();
  }

  // Keras tells metrics of one name apart by "weighted_", and then by a number.
  std::string LogName(const std::string& prefix, const std::string& own, bool weighted) {
    std::string name = prefix + own;
    if (weighted && names_taken_.contains(name)) name = absl::StrCat(prefix, "weighted_", own);
    if (const int before = names_taken_[name]++; before > 0) absl::StrAppend(&name, "_", before);
    return name;
  }

  absl::Status AddMetrics(Json given, bool weighted) {
    if (LeavesOf(given).empty()) return absl::OkStatus();
    std::vector<Json> by_output = {given};
    if (outputs_.size() > 1) {
      // Keras would then take a list in the order of the layers' names, and not of the keys.
      if (keyed() && given.is_list() && ends_.keys != ends_.layer_names &&
          std::ranges::is_permutation(ends_.keys, ends_.layer_names)) {
        return Refused("a list of metrics for outputs whose keys are each other's layer names");
      }
      ASSIGN_OR_RETURN(by_output, ByOutput(given, weighted ? "weighted_metrics" : "metrics"));
    }
    for (size_t i = 0; i < outputs_.size(); ++i) {
      for (const Json& item : LeavesOf(by_output[i])) {
        ASSIGN_OR_RETURN(Measure metric, outputs_[i].Metric(item, weighted));
        metric.name =
            LogName(outputs_.size() > 1 ? outputs_[i].name() + "_" : "", metric.name, weighted);
        tallies_ += metric.tallies();
        if (metric.name == "loss") return Refused("a metric named loss");
        if (model_.metrics.size() == kMostMetrics || tallies_ > kMostTallies) {
          return Refused("so many metrics, or so many thresholds and labels in them");
        }
        model_.metrics.push_back(std::move(metric));
      }
    }
    return absl::OkStatus();
  }

  const Json config_;
  const Ends ends_;
  Model& model_;
  std::vector<ScoredOutput> outputs_;
  std::vector<Json> losses_;  // By output.
  std::map<std::string, int> names_taken_;
  int64_t tallies_ = 0;
};

}  // namespace

absl::Status ReadCompileConfig(Json model, const std::vector<Value>& outputs,
                               const DataShapes& data, KerasUse use, Graph& graph) {
  const Json config = model["compile_config"];
  if (config.keys().empty()) {
    return absl::InvalidArgumentError("the model is not compiled: call compile() before saving it");
  }
  // The last three change how Keras runs, and not what it computes.
  constexpr std::string_view kKnown[] = {
      "optimizer",        "loss",        "loss_weights", "metrics",
      "weighted_metrics", "run_eagerly", "jit_compile",  "steps_per_execution"};
  for (const std::string_view key : config.keys()) {
    if (std::ranges::count(kKnown, key) == 0 && !LeavesOf(config[key]).empty()) {
      return Refused(absl::StrCat(Printable(key, 80), " in compile()"));
    }
  }
  const KerasBackend backend = use.backend.value_or(
      IsTorchOptimizer(config["optimizer"]) ? KerasBackend::kTorch : KerasBackend::kTensorFlow);
  use.backend = backend;
  RETURN_IF_ERROR(
      ObjectiveReader(config, OutputsOf(model), graph.model).Read(outputs, data, backend));
  for (const Value output : outputs) DropUnreadHead(graph.model, output.tensor);
  if (std::ranges::none_of(graph.model.losses, [&](const Measure& loss) {
        return graph.model.tensors[loss.prediction].learned;
      })) {
    return absl::InvalidArgumentError("the model has no trainable weights");
  }
  return ReadOptimizer(config["optimizer"], use, graph);
}

}  // namespace trainshed::trainer
