// Sequential and Functional models, at the top or nested.
#include <algorithm>
#include <map>
#include <optional>
#include <utility>

#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "base/text.h"
#include "worker/trainer/model/layers.h"

namespace trainshed::trainer {
namespace {

constexpr size_t kMaxListed = 2'000;

bool IsInputLayer(Json layer) { return layer["class_name"].text() == "InputLayer"; }

// Something like `x != 0`, which Keras lists among the layers.
bool IsOperation(Json layer) { return absl::StartsWith(layer["module"].text(), "keras.src.ops."); }

// The file names each layer by its class, and numbers the second of a class and those after.
std::vector<Place> PlacesOf(const Place& model, const std::vector<Json>& layers) {
  std::vector<Place> places;
  std::map<std::string, int> seen;
  for (const Json& layer : layers) {
    std::string name = SnakeCase(layer["class_name"].text().substr(0, 100));
    if (const int before = IsOperation(layer) ? 0 : seen[name]++)
      absl::StrAppend(&name, "_", before);
    places.push_back(model.Child("layers/" + name, static_cast<int>(places.size())));
  }
  return places;
}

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
  if (!call.ExpectRank(0, kMaxRank)) return {};
  Value value = call.input();
  for (size_t i = 0; i < layers.size() && call.ok(); ++i) {
    if (i == 0 && IsInputLayer(layers[i])) continue;
    const absl::StatusOr<Value> output = ReadLayer(call.graph(), layers[i], places[i], {value});
    call.Fail(output.status());
    value = output.value_or(Value{});
  }
  return value;
}

// One call of a layer: its name, and which of its calls.
using CallId = std::pair<std::string_view, int64_t>;

// From [name, call, output].
CallId CallIdOf(Json history) {
  const std::vector<Json> parts = history.items();
  if (parts.size() != 3 || parts[2].integer() != 0) return {"", -1};
  return {parts[0].text(), parts[1].integer().value_or(-1)};
}

// A model's inputs or outputs: one, a list, or a dictionary, which Keras orders by key.
std::vector<CallId> EndsOf(Json ends) {
  std::vector<Json> items = ends.items();
  if (!items.empty() && !items[0].is_list()) items = {ends};
  if (!ends.is_list()) {
    for (const std::string_view key : ends.keys()) items.push_back(ends[key]);
  }
  std::vector<CallId> ids;
  ids.reserve(items.size());
  for (const Json& item : items) ids.push_back(CallIdOf(item));
  return ids;
}

bool IsTensor(Json value) { return value["class_name"].text() == "__keras_tensor__"; }

// The tensors in an argument that is one, or a list of them.
std::vector<CallId> TensorsIn(Json argument) {
  std::vector<CallId> ids;
  for (const Json& item : argument.is_list() ? argument.items() : std::vector{argument}) {
    if (IsTensor(item)) ids.push_back(CallIdOf(item["config"]["keras_history"]));
  }
  return ids;
}

// Keras passes masks from layer to layer unseen, and a Functional model's config also spells out
// how each is computed. The graph follows the first; the second is only traced, to be sure that it
// is the same mask and not one of the user's own.
class FunctionalReader {
 public:
  explicit FunctionalReader(LayerCall& call) : model_(call), layers_(LayersOf(call)) {}

  Value Read() {
    const std::vector<CallId> inputs = EndsOf(model_.Get("input_layers"));
    const std::vector<CallId> outputs = EndsOf(model_.Get("output_layers"));
    if (inputs.size() != model_.inputs().size()) model_.Invalid("has the wrong number of inputs");
    if (outputs.size() != 1) model_.Refuse("more than one output");
    if (!model_.ok()) return {};
    for (size_t i = 0; i < inputs.size(); ++i) results_[inputs[i]].value = model_.inputs()[i];
    ReadCalls();
    if (!results_.contains(outputs[0])) model_.Invalid("has layers that are not connected");
    return model_.ok() ? ValueOf(outputs[0]) : Value{};
  }

 private:
  struct Result {
    Value value;  // Of a layer.
    Json operation;
    std::optional<MaskOrigin> origin;  // Of an operation that is a step towards a mask.
  };
  struct Pending {
    size_t layer;
    int64_t index;
    Json node;
    std::vector<CallId> needs;
  };

  std::vector<Pending> ListCalls() const {
    std::vector<Pending> calls;
    for (size_t i = 0; i < layers_.size(); ++i) {
      int64_t index = 0;
      for (const Json& node : layers_[i]["inbound_nodes"].items()) {
        Pending& call =
            calls.emplace_back(Pending{i, index++, node, TensorsIn(node["kwargs"]["mask"])});
        for (const Json& argument : node["args"].items()) {
          for (const CallId& id : TensorsIn(argument)) call.needs.push_back(id);
        }
      }
    }
    return calls;
  }

  // The layers are listed in order, but a shared one may be called again after later ones.
  void ReadCalls() {
    const std::vector<Place> places = PlacesOf(model_.place(), layers_);
    std::vector<Pending> waiting = ListCalls();
    if (waiting.size() > kMaxListed) model_.Refuse("a model of so many layers");
    while (!waiting.empty() && model_.ok()) {
      const auto next = std::ranges::find_if(waiting, [this](const Pending& call) {
        return std::ranges::all_of(call.needs, [this](CallId id) { return results_.contains(id); });
      });
      if (next == waiting.end()) return model_.Invalid("has layers that are not connected");
      const Json layer = layers_[next->layer];
      Result result = IsOperation(layer) ? Result{.operation = layer, .origin = Trace(layer, *next)}
                                         : Result{Call(layer, places[next->layer], next->node)};
      results_[{layer["name"].text(), next->index}] = std::move(result);
      waiting.erase(next);
    }
  }

  Value ValueOf(CallId id) {
    const Result& result = results_[id];
    if (result.value.tensor == kAbsent) {
      model_.Refuse(absl::StrCat("the operation ", result.operation.Describe()));
    }
    return result.value;
  }

  std::optional<MaskOrigin> Trace(Json operation, const Pending& call) {
    const std::string_view type = operation["class_name"].text();
    const std::vector<Json> arguments = call.node["args"].items();
    if (type == "OnesLike") return MaskOrigin{kNothingMasked};
    if (type == "ZerosLike") return MaskOrigin{};
    if (type == "NotEqual" && call.needs.size() == 1 && arguments.size() == 2 &&
        std::abs(arguments[1].number().value_or(1e39)) < 3e38) {
      const TensorId tensor = ValueOf(call.needs[0]).tensor;
      return MaskOrigin{{tensor, static_cast<float>(*arguments[1].number())}};
    }
    constexpr std::string_view kUniting[] = {"Any", "Concatenate", "ExpandDims", "LogicalOr"};
    if (std::ranges::count(kUniting, type) == 0) return std::nullopt;
    MaskOrigin origin;
    for (const CallId& id : call.needs) {
      const std::optional<MaskOrigin>& part = results_[id].origin;
      if (!part) return std::nullopt;
      origin.insert(part->begin(), part->end());
    }
    return origin;
  }

  bool IsOwnMask(CallId given, const std::vector<Value>& inputs) {
    const std::optional<MaskOrigin>& origin = results_[given].origin;
    return origin && std::ranges::any_of(inputs, [&](Value input) {
             return input.mask == kAbsent ? origin->contains(kNothingMasked)
                                          : model_.graph().mask_origins[input.mask] == *origin;
           });
  }

  Value Call(Json layer, const Place& place, Json node) {
    Options options(layer, "layer", layer["module"].text());
    const std::vector<Json> arguments = node["args"].items();
    std::vector<Value> inputs;
    if (arguments.size() == 1) {
      for (const CallId& id : TensorsIn(arguments[0])) inputs.push_back(ValueOf(id));
    }
    if (!model_.ok()) return {};
    if (inputs.empty()) options.Refuse("being called with anything but one input or one list");
    for (const std::string_view key : node["kwargs"].keys()) {
      // Keras overrides `training` with its own while it fits and evaluates.
      if (key == "mask" || key == "training" || node["kwargs"][key].null()) continue;
      options.Refuse(absl::StrCat("the argument ", Printable(key, 80)));
    }
    for (const CallId& mask : TensorsIn(node["kwargs"]["mask"])) {
      if (!IsOwnMask(mask, inputs)) options.Refuse("a mask other than that of its input");
    }
    if (inputs.empty()) {
      model_.Fail(options.status());
      return {};
    }
    // That a layer is unknown says more than any fault in how it is called.
    const absl::StatusOr<Value> output = ReadLayer(model_.graph(), layer, place, std::move(inputs));
    model_.Fail(output.status());
    model_.Fail(options.status());
    return output.value_or(Value{});
  }

  LayerCall& model_;
  const std::vector<Json> layers_;
  std::map<CallId, Result> results_;
};

constexpr LayerReader kModelReaders[] = {
    {"Functional", [](LayerCall& call) { return FunctionalReader(call).Read(); }},
    {"Sequential", ReadSequential},
};

}  // namespace

std::span<const LayerReader> ModelLayers() { return kModelReaders; }

absl::StatusOr<std::vector<Json>> InputLayersOf(Json model) {
  const std::vector<Json> layers = model["config"]["layers"].items();
  std::vector<Json> inputs;
  if (model["class_name"].text() == "Sequential") {
    if (!layers.empty() && IsInputLayer(layers[0])) inputs = {layers[0]};
  } else if (layers.size() <= kMaxListed) {
    for (const CallId& id : EndsOf(model["config"]["input_layers"])) {
      const auto found = std::ranges::find_if(layers, [&](Json layer) {
        return IsInputLayer(layer) && layer["name"].text() == id.first;
      });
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
