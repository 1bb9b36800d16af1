#include "worker/trainer/model/graph.h"

#include <algorithm>
#include <limits>
#include <variant>

#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/strip.h"
#include "base/status_macros.h"
#include "base/text.h"
#include "worker/trainer/model/algebra.h"
#include "worker/trainer/model/layers.h"

namespace trainshed::trainer {
namespace {

// Backends index within a tensor of one example, or a variable, in 32 bits.
constexpr double kMaxElements = std::numeric_limits<int32_t>::max();
// These keep planning quick, and every offset far from overflow.
constexpr double kMaxElementsInAll = 0x1p34;
constexpr size_t kMaxNodes = 20'000;

std::string_view ModuleOf(Json layer) {
  if (IsOperation(layer)) return layer["module"].text();
  const std::string_view type = layer["class_name"].text();
  if (type == "Functional") return "keras.src.models.functional";
  return type == "Sequential" ? "keras" : "keras.layers";
}

std::string_view NounOf(Json layer) {
  if (IsOperation(layer)) return "operation";
  return ModuleOf(layer) == "keras.layers" ? "layer" : "model";
}

Place FirstListing(const Graph& graph, const Place& place) {
  const auto first = graph.first_listings.find(place.path);
  return first == graph.first_listings.end() ? place : first->second;
}

}  // namespace

bool IsOperation(Json layer) {
  const std::string_view module = layer["module"].text();
  return module.starts_with("keras.src.ops.") || module == "keras.src.activations.activations";
}

bool IsTensor(Json value) { return value["class_name"].text() == "__keras_tensor__"; }

const Node* ProducerOf(const Model& model, TensorId tensor) {
  const auto found = std::ranges::lower_bound(model.nodes, tensor, {}, &Node::output);
  return found != model.nodes.end() && found->output == tensor ? &*found : nullptr;
}

bool PassesGradient(const Layer& layer, size_t input) {
  if (const auto* elementwise = std::get_if<layer::Elementwise>(&layer)) {
    return elementwise->function < MapFunction::kEqual &&
           (elementwise->function != MapFunction::kSelect || input > 0);
  }
  if (std::holds_alternative<layer::WhileTraining>(layer)) return input == 0;
  return !std::holds_alternative<layer::MakeMask>(layer) &&
         !std::holds_alternative<layer::Detach>(layer) &&
         !std::holds_alternative<layer::Embedding>(layer);
}

std::vector<VariableId> VariablesOf(const Layer& layer) {
  return std::visit(
      [](const auto& kind) -> std::vector<VariableId> {
        if constexpr (requires { kind.variables(); }) {
          return kind.variables();
        } else if constexpr (requires { kind.kernel + kind.bias; }) {
          return {kind.kernel, kind.bias};
        } else if constexpr (requires { kind.gamma + kind.beta; }) {
          return {kind.gamma, kind.beta};
        } else if constexpr (requires { kind.passes; }) {
          std::vector<VariableId> ids;
          for (const auto& pass : kind.passes) {
            ids.insert(ids.end(), {pass.kernel, pass.recurrent_kernel, pass.bias});
          }
          return ids;
        } else {
          return {};
        }
      },
      layer);
}

Place Place::Child(std::string_view name, int position) const {
  Place child{path.empty() ? std::string(name) : absl::StrCat(path, "/", name), order};
  child.order.push_back(position);
  return child;
}

LayerCall::LayerCall(Graph& graph, Json layer, const Place& place, std::vector<Value> inputs,
                     Arguments arguments)
    : Options(layer, NounOf(layer), ModuleOf(layer)),
      graph_(graph),
      place_(FirstListing(graph, place)),
      inputs_(std::move(inputs)),
      arguments_(std::move(arguments)) {
  if (++graph_.calls > static_cast<int64_t>(kMaxNodes)) Refuse("a model of so many layers");
  if (IsOperation(layer)) {
    // It is the result's type where that makes no difference, and in some versions a policy.
    Ignore({"dtype"});
    return;
  }
  trainable_ = Flag("trainable", true);
  const Json dtype = Get("dtype");
  const Json policy = dtype.is_object() ? dtype["config"]["name"] : dtype;
  bfloat16_ = policy.text() == "mixed_bfloat16";
  if (!dtype.null() && !bfloat16_ && policy.text() != "float32" && class_name() != "InputLayer") {
    Refuse(absl::StrCat("dtype=", (policy.null() ? dtype : policy).Describe()));
  }
  // The file holds the initial weights, and the job has one seed for all its random numbers.
  Ignore({"seed"});
  // A layer may have these without the variables that they are for.
  Ignore({"bias_regularizer", "beta_regularizer", "gamma_regularizer"});
  for (const std::string_view key : layer["config"].keys()) {
    if (absl::EndsWith(key, "_initializer")) Get(key);
  }
}

Argument LayerCall::ArgumentOf(std::string_view keyword, int position) {
  const Argument* argument = nullptr;
  if (const auto found = arguments_.keywords.find(keyword); found != arguments_.keywords.end()) {
    argument = &found->second;
  } else if (position >= 0 && position < std::ssize(arguments_.positional)) {
    argument = &arguments_.positional[position];
  }
  read_arguments_.insert(argument);
  if (argument != nullptr) return *argument;
  return {.tensors = position == 0 ? inputs_ : std::vector<Value>{}};
}

TensorId LayerCall::MaskArgument(std::string_view keyword, int position) {
  const Argument argument = ArgumentOf(keyword, position);
  if (argument.json.null()) return kAbsent;
  if (argument.tensors.size() != 1) {
    Refuse(absl::StrCat(keyword, "=", argument.json.Describe()));
    return kAbsent;
  }
  const TensorId mask = argument.value().tensor;
  if (argument.json["config"]["dtype"].text() == "bool") return mask;
  return AddMask(mask, TensorOf(mask).shape, 0);
}

Value LayerCall::SetOutputs(std::vector<Value> outputs) {
  outputs_ = std::move(outputs);
  return outputs_.empty() ? Value{} : outputs_[0];
}

absl::StatusOr<std::vector<Value>> LayerCall::FinishCall(Value output) {
  if (outputs_.empty()) outputs_ = {output};
  if (const auto [l1, l2] = RegularizerOf("activity_regularizer"); l1 != 0 || l2 != 0) {
    for (const Value& each : outputs_) {
      graph_.model.activity_penalties.push_back({each.tensor, l1, l2});
    }
  }
  const auto unread = [this](const Argument& argument) {
    return !argument.json.null() && !read_arguments_.contains(&argument);
  };
  for (size_t i = 1; i < arguments_.positional.size(); ++i) {
    if (unread(arguments_.positional[i])) Refuse(absl::StrCat("argument number ", i + 1));
  }
  for (const auto& [keyword, argument] : arguments_.keywords) {
    // Keras overrides `training` with its own while it fits and evaluates.
    if (unread(argument) && keyword != "mask" && keyword != "training") {
      Refuse(absl::StrCat("the argument ", Printable(keyword, 80)));
    }
  }
  RETURN_IF_ERROR(Finish());
  return outputs_;
}

std::pair<float, float> LayerCall::RegularizerOf(std::string_view key) {
  const Json option = Get(key);
  if (option.null()) return {0, 0};
  Options regularizer(option, "regularizer", "keras.regularizers");
  const std::string_view type = regularizer.class_name();
  const std::pair factors = {regularizer.Float("l1", 0), regularizer.Float("l2", 0)};
  if ((type != "L1" && type != "L2" && type != "L1L2") || !regularizer.Finish().ok()) {
    RefuseOption(key);
  }
  return factors;
}

bool LayerCall::ExpectRank(int least, int most) {
  if (inputs_.size() != 1) Refuse("several inputs");
  if (const Shape shape = input_shape(); std::ssize(shape) < least || std::ssize(shape) > most) {
    Invalid(absl::StrCat("cannot take examples of shape ", FormatShape(shape)));
  }
  return ok();
}

bool LayerCall::CheckSize(const Shape& shape, int64_t frames) {
  auto elements = static_cast<double>(std::max<int64_t>(frames, 1));
  for (const int64_t size : shape) {
    if (size < 1) Invalid(absl::StrCat("would have an empty array, ", FormatShape(shape)));
    elements *= static_cast<double>(size);
  }
  if (frames > 0) graph_.elements += elements;
  if (shape.size() > kMaxRank || elements > kMaxElements || graph_.elements > kMaxElementsInAll) {
    Refuse(absl::StrCat("an array as large as ", FormatShape(shape)));
  }
  return ok();
}

VariableId LayerCall::AddVariable(std::string_view name, Shape shape, bool learned,
                                  std::string_view group) {
  const int index = group_sizes_[std::string(group)]++;
  Place place = place_.Child(absl::StrCat(group, "vars/", index), variable_count_++);
  const auto [l1, l2] =
      RegularizerOf(absl::StrCat(absl::StripSuffix(name, "_kernel"), "_regularizer"));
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
                       .trainable = learned && trainable_,
                       .l1 = l1,
                       .l2 = l2});
  return id;
}

TensorId LayerCall::AddNode(Layer layer, std::vector<TensorId> inputs, Shape shape, TensorId mask,
                            int64_t frames) {
  Model& model = graph_.model;
  if (model.nodes.size() >= kMaxNodes) Refuse("a model of so many layers");
  if (!ok()) return kAbsent;
  if (frames == 0) frames = TensorOf(inputs.empty() ? input().tensor : inputs[0]).frames;
  Tensor output{.shape = std::move(shape), .frames = frames};
  if (!CheckSize(output.shape, output.frames)) return kAbsent;
  for (size_t i = 0; i < inputs.size(); ++i) {
    output.learned |= TensorOf(inputs[i]).learned && PassesGradient(layer, i);
  }
  for (const VariableId id : VariablesOf(layer)) {
    output.learned |= id != kAbsent && model.variables[id].trainable;
  }

  const auto id = static_cast<TensorId>(model.tensors.size());
  model.tensors.push_back(std::move(output));
  model.nodes.push_back({name(), std::move(layer), std::move(inputs), mask, id, bfloat16_});
  return id;
}

TensorId LayerCall::AddActivation(TensorId x) {
  if (!ok()) return kAbsent;
  const Json option = Get("activation");
  if (option.text() == "softmax" || option.text() == "log_softmax") {
    Algebra algebra(*this);
    const int last = algebra.RankOf(x) - 1;
    if (last < 0) Refuse("a softmax across the batch");
    return option.text() == "softmax" ? algebra.Softmax(x, {last}) : algebra.LogSoftmax(x, last);
  }
  constexpr std::string_view kLayers[] = {"Activation", "ELU", "LeakyReLU", "ReLU", "Softmax"};
  if (std::ranges::count(kLayers, option["class_name"].text()) > 0) {
    const absl::StatusOr<Value> y = ReadLayer(graph_, option, place_.Child("activation", 0), {{x}});
    Fail(y.status());
    return y.value_or(Value{}).tensor;
  }
  const Activation activation = ActivationOf("activation");
  if (activation.kind == ActivationKind::kLinear) return x;
  return AddNode(layer::Activate{activation}, {x}, TensorOf(x).shape);
}

TensorId LayerCall::AddMask(TensorId x, Shape shape, float value) {
  return AddNode(layer::MakeMask{value}, {x}, std::move(shape));
}

uint32_t LayerCall::TakeStreams(uint32_t count) {
  return std::exchange(graph_.streams, graph_.streams + count);
}

}  // namespace trainshed::trainer
