#include "worker/trainer/model/keras_config.h"

#include <algorithm>
#include <nlohmann/json.hpp>
#include <utility>

#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "base/status_macros.h"
#include "base/text.h"
#include "worker/trainer/model/compile_config.h"
#include "worker/trainer/model/fuse_normalization.h"
#include "worker/trainer/model/layers.h"
#include "worker/trainer/model/scored_output.h"

namespace trainshed::trainer {
namespace {

absl::StatusOr<Value> ReadInput(Graph& graph, Json layer, const Shape* data) {
  LayerCall call(graph, layer, {}, {});
  call.RefuseIfSet("sparse");
  call.RefuseIfSet("ragged");
  call.RefuseIfSet("optional");
  const std::string_view dtype = call.Get("dtype").text();
  Feed feed{
      .name = call.name(), .integral = absl::StrContains(dtype, "int"), .boolean = dtype == "bool"};
  if (!feed.integral && !feed.boolean && dtype != "float32" && dtype != "float64")
    call.RefuseOption("dtype");

  const Json declared = call.Get("batch_shape");
  const std::vector<Json> sizes = declared.items();
  if (sizes.empty()) call.Invalid("has no shape");
  for (size_t i = 1; i < sizes.size(); ++i) {
    feed.shape.push_back(sizes[i].null() ? kOpenSize : sizes[i].integer().value_or(0));
  }
  if (data == nullptr) {
    if (std::ranges::count(feed.shape, kOpenSize) > 0)
      call.Invalid("needs data to settle its shape");
  } else if (std::optional<Shape> settled = SettleShape(feed.shape, *data)) {
    feed.shape = *std::move(settled);
  } else {
    call.Invalid(absl::StrCat("takes batches of shape ", declared.Describe(),
                              ", but each example has shape ", FormatShape(*data)));
  }
  call.CheckSize(feed.shape);
  RETURN_IF_ERROR(call.Finish());
  feed.tensor = static_cast<TensorId>(graph.model.tensors.size());
  graph.model.tensors.push_back({.shape = feed.shape});
  return Value{graph.model.inputs.emplace_back(std::move(feed)).tensor};
}

absl::StatusOr<std::vector<Value>> ReadLayers(Json config, const DataShapes& data, Graph& graph) {
  if (const std::string_view type = config["class_name"].text();
      type != "Sequential" && type != "Functional") {
    if (type.empty()) return absl::InvalidArgumentError("config.json does not describe a model");
    return absl::UnimplementedError(
        absl::StrCat("the built-in trainer takes Sequential and Functional models, and not ",
                     config.Describe()));
  }
  ASSIGN_OR_RETURN(const std::vector<Json> layers, InputLayersOf(config));
  if (!data.inputs.empty() && data.inputs.size() != layers.size()) {
    return absl::InvalidArgumentError(absl::StrCat("the model has ",
                                                   Count(std::ssize(layers), "input"),
                                                   ", but the data has ", data.inputs.size()));
  }
  std::vector<Value> inputs(layers.size());
  for (size_t i = 0; i < layers.size(); ++i) {
    ASSIGN_OR_RETURN(inputs[i],
                     ReadInput(graph, layers[i], data.inputs.empty() ? nullptr : &data.inputs[i]));
  }
  return ReadModel(graph, config, std::move(inputs));
}

}  // namespace

std::optional<KerasBackend> KerasBackendNamed(std::string_view name) {
  if (name == "tensorflow") return KerasBackend::kTensorFlow;
  if (name == "jax") return KerasBackend::kJax;
  if (name == "torch") return KerasBackend::kTorch;
  return std::nullopt;
}

absl::StatusOr<Model> ReadKerasConfig(std::string_view json, const DataShapes& data,
                                      const KerasUse& use) {
  const nlohmann::json parsed = nlohmann::json::parse(json, nullptr, /*allow_exceptions=*/false);
  if (parsed.is_discarded()) {
    // Python writes these, although JSON does not have them.
    if (absl::StrContains(json, "Infinity") || absl::StrContains(json, "NaN")) {
      return absl::UnimplementedError(
          "the built-in trainer does not support an option or a constant that is infinite or NaN");
    }
    return absl::InvalidArgumentError("config.json is not valid JSON");
  }
  const Json config(parsed);
  Graph graph;
  ASSIGN_OR_RETURN(const std::vector<Value> outputs, ReadLayers(config, data, graph));
  RETURN_IF_ERROR(ReadCompileConfig(config, outputs, data, use, graph));
  FuseNormalization(graph.model, graph.model.ScoredTensors());
  return std::move(graph.model);
}

EndNames ReadEndNames(std::string_view json) {
  const nlohmann::json parsed = nlohmann::json::parse(json, nullptr, /*allow_exceptions=*/false);
  const auto names = [](const Ends& ends) {
    return ends.structure == Ends::Structure::kDictionary ? ends.keys : ends.layer_names;
  };
  return {names(InputsOf(Json(parsed))), names(OutputsOf(Json(parsed)))};
}

}  // namespace trainshed::trainer
