#include "worker/trainer/model/graph.h"

#include <algorithm>
#include <limits>
#include <variant>

#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"

namespace trainshed::trainer {
namespace {

// Backends index within a tensor of one example, or a variable, in 32 bits.
constexpr double kMaxElements = std::numeric_limits<int32_t>::max();
// These keep planning quick, and every offset far from overflow.
constexpr double kMaxElementsInAll = 0x1p34;
constexpr size_t kMaxNodes = 10'000;

std::vector<VariableId> VariablesOf(const Layer& layer) {
  if (const auto* dense = std::get_if<layer::Dense>(&layer)) return {dense->kernel};
  if (const auto* conv = std::get_if<layer::Convolution>(&layer)) return {conv->kernel};
  if (const auto* conv = std::get_if<layer::TransposedConvolution>(&layer)) return {conv->kernel};
  if (const auto* norm = std::get_if<layer::Normalize>(&layer)) return {norm->gamma, norm->beta};
  if (const auto* embedding = std::get_if<layer::Embedding>(&layer)) return {embedding->table};
  if (const auto* recurrent = std::get_if<layer::Recurrent>(&layer)) {
    return {recurrent->passes.front().kernel, recurrent->passes.back().kernel};
  }
  return {};
}

std::string_view ModuleOf(Json layer) {
  const std::string_view type = layer["class_name"].text();
  if (type == "Functional") return "keras.src.models.functional";
  return type == "Sequential" ? "keras" : "keras.layers";
}

}  // namespace

Place Place::Child(std::string_view name, int position) const {
  Place child{path.empty() ? std::string(name) : absl::StrCat(path, "/", name), order};
  child.order.push_back(position);
  return child;
}

LayerCall::LayerCall(Graph& graph, Json layer, Place place, std::vector<Value> inputs)
    : Options(layer, ModuleOf(layer) == "keras.layers" ? "layer" : "model", ModuleOf(layer)),
      graph_(graph),
      place_(std::move(place)),
      inputs_(std::move(inputs)) {
  trainable_ = Flag("trainable", true);
  const Json dtype = Get("dtype");
  const Json policy = dtype.is_object() ? dtype["config"]["name"] : dtype;
  if (!dtype.null() && policy.text() != "float32" && class_name() != "InputLayer") {
    Refuse(absl::StrCat("dtype=", (policy.null() ? dtype : policy).Describe()));
  }
  // The file holds the initial weights, and the job has one seed for all its random numbers.
  Ignore({"seed"});
  for (const std::string_view key : layer["config"].keys()) {
    if (absl::EndsWith(key, "_initializer")) Get(key);
  }
  if (const auto id = layer["shared_object_id"].number()) {
    const auto key = static_cast<int64_t>(std::clamp(*id, 0.0, 0x1p62));
    if (graph_.shared_layers.try_emplace(key, place_.path).first->second != place_.path) {
      Refuse("being listed in two places");
    }
  }
  if (++graph_.calls > static_cast<int64_t>(kMaxNodes)) Refuse("a model of so many layers");
}

bool LayerCall::ExpectRank(int least, int most) {
  if (inputs_.size() != 1) Refuse("several inputs");
  if (const Shape shape = input_shape(); std::ssize(shape) < least || std::ssize(shape) > most) {
    Invalid(absl::StrCat("cannot take examples of shape ", FormatShape(shape)));
  }
  return ok();
}

bool LayerCall::CheckSize(const Shape& shape, int64_t frames) {
  auto elements = static_cast<double>(frames);
  for (const int64_t size : shape) {
    if (size < 1) Invalid(absl::StrCat("would have an empty array, ", FormatShape(shape)));
    elements *= static_cast<double>(size);
  }
  graph_.elements += elements;
  if (shape.size() > kMaxRank || elements > kMaxElements || graph_.elements > kMaxElementsInAll) {
    Refuse(absl::StrCat("an array as large as ", FormatShape(shape)));
  }
  return ok();
}

VariableId LayerCall::AddVariable(std::string_view name, Shape shape, bool learned,
                                  std::string_view group) {
  const int index = variable_count_++;
  Place place = place_.Child(absl::StrCat(group, "vars/", index), index);
  std::vector<Variable>& variables = graph_.model.variables;
  if (const auto known = graph_.variables_by_path.find(place.path);
      known != graph_.variables_by_path.end()) {
    if (variables[known->second].shape != shape) Invalid("is shared by inputs of unlike shapes");
    return ok() ? known->second : kAbsent;
  }
  if (!CheckSize(shape)) return kAbsent;
  const auto id = static_cast<VariableId>(variables.size());
  graph_.variables_by_path[place.path] = id;
  graph_.variables_in_order[place.order] = id;
  variables.push_back({.path = std::move(place.path),
                       .name = absl::StrCat(this->name(), "/", name),
                       .shape = std::move(shape),
                       .trainable = learned && trainable_});
  return id;
}

TensorId LayerCall::AddNode(Layer layer, std::vector<TensorId> inputs, Shape shape, TensorId mask,
                            int64_t frames) {
  Model& model = graph_.model;
  if (model.nodes.size() >= kMaxNodes) Refuse("a model of so many layers");
  if (!ok()) return kAbsent;
  Tensor output{.shape = std::move(shape),
                .frames = frames > 0 ? frames : model.tensors[inputs[0]].frames};
  if (!CheckSize(output.shape, output.frames)) return kAbsent;
  for (const TensorId input : inputs) output.learned |= model.tensors[input].learned;
  for (const VariableId id : VariablesOf(layer)) {
    output.learned |= id != kAbsent && model.variables[id].trainable;
  }
  if (std::holds_alternative<layer::MakeMask>(layer)) output.learned = false;

  const auto id = static_cast<TensorId>(model.tensors.size());
  model.tensors.push_back(std::move(output));
  model.nodes.push_back({name(), std::move(layer), std::move(inputs), mask, id});
  return id;
}

TensorId LayerCall::AddActivation(TensorId x) {
  if (!ok()) return kAbsent;
  if (Get("activation").text() == "softmax") {
    if (TensorOf(x).shape.empty()) Refuse("a softmax across the batch");
    return AddNode(layer::Softmax{}, {x}, TensorOf(x).shape);
  }
  const Activation activation = ActivationOf("activation");
  if (activation.kind == ActivationKind::kLinear) return x;
  return AddNode(layer::Activate{activation}, {x}, TensorOf(x).shape);
}

TensorId LayerCall::AddMask(TensorId x, Shape shape, float value) {
  const TensorId mask = AddNode(layer::MakeMask{value}, {x}, std::move(shape));
  if (ok()) graph_.mask_origins[mask] = {{x, value}};
  return mask;
}

uint32_t LayerCall::TakeStreams(uint32_t count) {
  return std::exchange(graph_.streams, graph_.streams + count);
}

}  // namespace trainshed::trainer
