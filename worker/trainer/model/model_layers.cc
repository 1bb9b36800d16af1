// Sequential and Functional models, at the top or nested.
#include <algorithm>
#include <functional>
#include <map>
#include <optional>
#include <ranges>
#include <set>
#include <utility>

#include "absl/strings/str_cat.h"
#include "worker/trainer/model/algebra.h"
#include "worker/trainer/model/layers.h"
#include "worker/trainer/model/listings.h"

namespace trainshed::trainer {
namespace {

constexpr size_t kMaxListed = 10'000;

bool IsInputLayer(Json layer) { return layer["class_name"].text() == "InputLayer"; }

std::vector<Json> LayersOf(LayerCall& call) {
  std::vector<Json> layers = call.Get("layers").items();
  if (layers.size() <= kMaxListed) return layers;
  call.Refuse("a model of so many layers");
  return {};
}

Value ReadSequential(LayerCall& call) {
  call.Ignore({"build_input_shape"});
  const std::vector<Json> layers = LayersOf(call);
  const std::vector<Place> places = PlacesOf(call.place(), layers);
  std::vector<Value> values = call.inputs();
  for (size_t i = 0; i < layers.size() && call.ok(); ++i) {
    if (i == 0 && IsInputLayer(layers[i])) continue;
    const auto outputs = ReadCall(call.graph(), layers[i], places[i], values);
    call.Fail(outputs.status());
    values = outputs.value_or(std::vector<Value>{});
  }
  return call.SetOutputs(values);
}

// One call of a layer: its name, and which of its calls.
using CallId = std::pair<std::string_view, int64_t>;

// One output of a call.
struct History {
  CallId call = {"", -1};
  int64_t output = 0;
};

// From [name, call, output].
History HistoryOf(Json history) {
  const std::vector<Json> parts = history.items();
  if (parts.size() != 3) return {};
  return {{parts[0].text(), parts[1].integer().value_or(-1)}, parts[2].integer().value_or(-1)};
}

bool IsHistory(Json value) {
  const std::vector<Json> parts = value.items();
  return !parts.empty() && !parts[0].text().empty();
}

bool IsDictionary(Json value) { return value.is_object() && value["class_name"].text().empty(); }

// The leaves of nested lists and dictionaries, in Keras's order. A history counts as a leaf.
std::vector<Json> LeavesOf(Json tree, int depth = 0) {
  if (depth > 8 || IsHistory(tree) || !(tree.is_list() || IsDictionary(tree))) return {tree};
  std::vector<Json> branches = tree.items();
  if (IsDictionary(tree)) {
    for (const std::string_view key : tree.keys()) branches.push_back(tree[key]);
  }
  std::vector<Json> leaves;
  for (const Json& branch : branches) {
    std::ranges::copy(LeavesOf(branch, depth + 1), std::back_inserter(leaves));
  }
  return leaves;
}

Ends EndsOf(Json ends) {
  Ends result;
  const std::vector<Json> leaves = LeavesOf(ends);
  for (const Json& leaf : leaves) result.layer_names.emplace_back(HistoryOf(leaf).call.first);
  if (IsHistory(ends)) return result;
  const std::vector<std::string_view> keys = ends.keys();
  if (ends.is_list() && std::ranges::all_of(ends.items(), IsHistory)) {
    result.structure = Ends::Structure::kList;
  } else if (IsDictionary(ends) &&
             std::ranges::all_of(keys, [&](auto key) { return IsHistory(ends[key]); })) {
    result.structure = Ends::Structure::kDictionary;
    result.keys.assign(keys.begin(), keys.end());
  } else {
    result.structure = Ends::Structure::kNested;
  }
  return result;
}

struct ListedCall {
  CallId id;
  size_t layer = 0;
  Json node;
  std::vector<CallId> parents;  // The calls that make its tensors.
  bool visited = false;
  int depth = -1;  // How far it is from the outputs.
};

// The calls that the outputs need, in the order in which Keras runs them. That order shows where
// attention takes the mask off a tensor that others read, and in a shared BatchNormalization.
std::vector<ListedCall> InRunningOrder(const std::vector<Json>& layers,
                                       const std::vector<History>& outputs) {
  std::map<CallId, ListedCall> calls;
  for (size_t i = 0; i < layers.size(); ++i) {
    int64_t index = 0;
    for (const Json& node : layers[i]["inbound_nodes"].items()) {
      ListedCall call{{layers[i]["name"].text(), index++}, i, node};
      for (const Json& leaf : LeavesOf(node)) {
        if (IsTensor(leaf)) call.parents.push_back(HistoryOf(leaf["config"]["keras_history"]).call);
      }
      calls[call.id] = call;
    }
  }

  std::vector<ListedCall*> parents_first;
  std::vector<std::pair<ListedCall*, size_t>> path;  // Each with the next parent to visit.
  const auto visit = [&](CallId id) {
    const auto found = calls.find(id);
    if (found != calls.end() && !std::exchange(found->second.visited, true)) {
      path.emplace_back(&found->second, 0);
    }
  };
  for (const History& output : outputs) {
    for (visit(output.call); !path.empty();) {
      if (auto& [call, next] = path.back(); next < call->parents.size()) {
        visit(call->parents[next++]);
      } else {
        parents_first.push_back(call);
        path.pop_back();
      }
    }
  }

  std::vector<const ListedCall*> met;
  const auto deepen = [&](ListedCall& call, int depth) {
    if (call.depth < 0) met.push_back(&call);
    call.depth = std::max(call.depth, depth);
  };
  std::vector<int> layer_depths(layers.size());
  for (ListedCall* call : std::views::reverse(parents_first)) {
    deepen(*call, layer_depths[call->layer]);
    layer_depths[call->layer] = call->depth;
    for (const CallId& id : call->parents) {
      if (const auto parent = calls.find(id); parent != calls.end()) {
        deepen(parent->second, call->depth + 1);
      }
    }
  }
  std::ranges::stable_sort(met, std::greater(), &ListedCall::depth);
  std::vector<ListedCall> ordered(met.size());
  std::ranges::transform(met, ordered.begin(), [](const ListedCall* call) { return *call; });
  return ordered;
}

// Keras passes masks from layer to layer unseen, and a Functional model's config also spells out
// how most are computed, as operations. A mask that is spelled out replaces the unseen one.
class FunctionalReader {
 public:
  explicit FunctionalReader(LayerCall& call) : model_(call), layers_(LayersOf(call)) {}

  Value Read() {
    const std::vector<Json> inputs = LeavesOf(model_.Get("input_layers"));
    if (inputs.size() != model_.inputs().size()) model_.Invalid("has the wrong number of inputs");
    if (!model_.ok()) return {};
    for (size_t i = 0; i < inputs.size(); ++i) {
      results_[HistoryOf(inputs[i]).call] = {model_.inputs()[i]};
    }

    std::set<std::string_view> nested;
    for (const Json& layer : layers_) {
      if (layer["class_name"].text() == "Functional") nested.insert(layer["name"].text());
    }
    std::vector<History> ends;
    for (const Json& output : LeavesOf(model_.Get("output_layers"))) {
      History& history = ends.emplace_back(HistoryOf(output));
      // Here alone, Keras counts the making of a Functional model as its first call.
      if (nested.contains(history.call.first) && history.call.second > 0) --history.call.second;
    }
    if (ends.empty()) model_.Invalid("has no output");

    const std::vector<Place> places = PlacesOf(model_.place(), layers_);
    for (const ListedCall& call : InRunningOrder(layers_, ends)) {
      if (model_.ok()) results_[call.id] = Call(layers_[call.layer], places[call.layer], call.node);
    }
    std::vector<Value> outputs(ends.size());
    std::ranges::transform(ends, outputs.begin(), [this](History end) { return ValueOf(end); });
    return model_.SetOutputs(outputs);
  }

 private:
  Value ValueOf(History history) {
    const std::vector<Value>& outputs = results_[history.call];
    if (history.output < 0 || history.output >= std::ssize(outputs)) {
      model_.Invalid("has layers that are not connected");
      return {};
    }
    const Value value = outputs[history.output];
    if (value.mask != kAbsent && model_.graph().unmasked_in_evaluation.contains(value.tensor)) {
      model_.Refuse("reading a masked tensor again after its Dropout went into MultiHeadAttention");
    }
    return model_.graph().unmasked.contains(value.tensor) ? Value{value.tensor} : value;
  }

  Argument ArgumentOf(Json json) {
    Argument argument{json};
    for (const Json& leaf : LeavesOf(json)) {
      if (IsTensor(leaf)) {
        argument.tensors.push_back(ValueOf(HistoryOf(leaf["config"]["keras_history"])));
      }
    }
    return argument;
  }

  // A layer may be given a constant beside its tensors, if it is one for all the batch.
  std::vector<Value> InputsOf(Options& layer, const Argument& argument) {
    if (argument.tensors.empty()) return {};
    std::vector<Value> inputs;
    auto tensor = argument.tensors.begin();
    for (const Json& leaf : LeavesOf(argument.json)) {
      if (IsTensor(leaf)) {
        inputs.push_back(*tensor++);
      } else if (std::optional<Constant> constant = ConstantOf(leaf);
                 constant && !constant->shape.empty() && constant->shape[0] == 1) {
        constant->shape.erase(constant->shape.begin());
        inputs.push_back({Algebra(model_).Of(*constant)});
      } else {
        layer.Refuse(absl::StrCat("the input ", leaf.Describe()));
      }
    }
    return inputs;
  }

  // A nested model puts the mask that it is given on its caller's tensor, where later calls see it.
  void LeaveMaskOn(Value masked) {
    model_.graph().unmasked.erase(masked.tensor);
    for (std::vector<Value>& outputs : std::views::values(results_)) {
      for (Value& value : outputs) {
        if (value.tensor == masked.tensor) value.mask = masked.mask;
      }
    }
  }

  // The argument has a mask or None for each of the first few inputs.
  void GiveMasks(Options& layer, const Argument& argument, std::vector<Value>& inputs) {
    const std::vector<Json> leaves = LeavesOf(argument.json);
    auto mask = argument.tensors.begin();
    for (size_t i = 0; i < leaves.size() && layer.status().ok(); ++i) {
      if (leaves[i].null()) continue;
      if (i >= inputs.size() || !IsTensor(leaves[i]) ||
          leaves[i]["config"]["dtype"].text() != "bool") {
        return layer.Refuse("a mask that is not a tensor of bool");
      }
      inputs[i].mask = mask++->tensor;
      if (layer.class_name() == "Sequential" || layer.class_name() == "Functional") {
        LeaveMaskOn(inputs[i]);
      }
      Shape rows = model_.TensorOf(inputs[i].tensor).shape;
      if (!rows.empty()) rows.pop_back();
      if (const Shape given = model_.TensorOf(inputs[i].mask).shape; given != rows) {
        layer.Refuse(absl::StrCat("a mask of shape ", FormatShape(given)));
      }
    }
  }

  std::vector<Value> Call(Json layer, const Place& place, Json node) {
    Arguments arguments;
    for (const Json& json : node["args"].items()) arguments.positional.push_back(ArgumentOf(json));
    for (const std::string_view key : node["kwargs"].keys()) {
      arguments.keywords[key] = ArgumentOf(node["kwargs"][key]);
    }
    // The first argument may also be given by its keyword.
    for (const std::string_view key : {"inputs", "sequences", "query"}) {
      if (!arguments.positional.empty() || !arguments.keywords.contains(key)) continue;
      arguments.positional.push_back(arguments.keywords.extract(key).mapped());
    }
    if (!model_.ok()) return {};
    Options options(layer, "layer", layer["module"].text());
    std::vector<Value> inputs;
    if (IsOperation(layer)) {
      inputs = ArgumentOf(node).tensors;
    } else if (!arguments.positional.empty()) {
      inputs = InputsOf(options, arguments.positional[0]);
      // A Softmax's mask is of elements, and not of rows.
      if (options.class_name() != "Softmax") GiveMasks(options, arguments.keywords["mask"], inputs);
      model_.Fail(options.status());
      if (!model_.ok()) return {};
    }
    const auto outputs = ReadCall(model_.graph(), layer, place, inputs, std::move(arguments));
    model_.Fail(outputs.status());
    return outputs.value_or(std::vector<Value>{});
  }

  LayerCall& model_;
  const std::vector<Json> layers_;
  std::map<CallId, std::vector<Value>> results_;
};

constexpr LayerReader kModelReaders[] = {
    {"Functional", [](LayerCall& call) { return FunctionalReader(call).Read(); }},
    {"Sequential", ReadSequential},
};

}  // namespace

std::span<const LayerReader> ModelLayers() { return kModelReaders; }

Ends InputsOf(Json model) {
  const Json config = model["config"];
  if (model["class_name"].text() != "Sequential") return EndsOf(config["input_layers"]);
  const std::vector<Json> layers = config["layers"].items();
  return {.layer_names = {std::string(layers.empty() ? "" : layers[0]["config"]["name"].text())}};
}

Ends OutputsOf(Json model) {
  const Json config = model["config"];
  if (model["class_name"].text() != "Sequential") return EndsOf(config["output_layers"]);
  const std::vector<Json> layers = config["layers"].items();
  return {
      .layer_names = {std::string(layers.empty() ? "" : layers.back()["config"]["name"].text())}};
}

absl::StatusOr<std::vector<Json>> InputLayersOf(Json model) {
  const std::vector<Json> layers = model["config"]["layers"].items();
  std::vector<Json> inputs;
  if (model["class_name"].text() == "Sequential") {
    if (!layers.empty() && IsInputLayer(layers[0])) inputs = {layers[0]};
  } else if (layers.size() <= kMaxListed) {
    for (const std::string& name : InputsOf(model).layer_names) {
      const auto found = std::ranges::find_if(
          layers, [&](Json layer) { return IsInputLayer(layer) && layer["name"].text() == name; });
      if (found == layers.end() || inputs.size() == layers.size()) {
        return absl::InvalidArgumentError("the model names an input that it does not have");
      }
      inputs.push_back(*found);
    }
  } else {
    return absl::UnimplementedError("the built-in trainer does not support so many layers");
  }
  if (inputs.empty()) {
    return absl::InvalidArgumentError(
        "the model has no input shape: start it with keras.Input, or build it before saving");
  }
  return inputs;
}

}  // namespace trainshed::trainer
