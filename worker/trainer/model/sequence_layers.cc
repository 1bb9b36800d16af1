// Recurrent layers, and the wrappers that work along a sequence.
#include <algorithm>

#include "absl/strings/str_cat.h"
#include "absl/strings/strip.h"
#include "worker/trainer/backend/activation_math.h"
#include "worker/trainer/model/attention_layers.h"
#include "worker/trainer/model/layers.h"

namespace trainshed::trainer {
namespace {

Activation ReadCellActivation(LayerCall& call, std::string_view key) {
  const Activation activation = call.ActivationOf(key);
  if (SlopeNeedsInput(activation)) call.RefuseOption(key);
  return activation;
}

// Reads the options and the variables of a cell into a layer of one pass. `cell` is a cell's own
// call, or that of a layer which has its cell built in and keeps its variables in `group`.
void ReadCell(LayerCall& cell, std::string_view kind, std::string_view group, bool trainable,
              layer::Recurrent& layer) {
  layer.cell =
      kind == "LSTM" ? CellKind::kLstm : (kind == "GRU" ? CellKind::kGru : CellKind::kSimple);
  if (layer.cell == CellKind::kSimple && kind != "SimpleRNN") cell.RefuseClass();
  const bool gru = layer.cell == CellKind::kGru;
  cell.Ignore({"unit_forget_bias"});
  if (gru && !cell.Flag("reset_after", true)) cell.RefuseOption("reset_after");
  layer.units = cell.Positive("units");
  layer.activation = ReadCellActivation(cell, "activation");
  if (layer.cell != CellKind::kSimple) {
    layer.gate_activation = ReadCellActivation(cell, "recurrent_activation");
  }
  const int64_t width = GatesOf(layer.cell) * layer.units;
  cell.CheckSize({cell.input_shape()[0], width}, cell.TensorOf(cell.input().tensor).frames);
  layer::Recurrent::Pass& pass = layer.passes[0];
  pass.kernel = cell.AddVariable("kernel", {cell.input_shape()[1], width}, trainable, group);
  pass.recurrent_kernel =
      cell.AddVariable("recurrent_kernel", {layer.units, width}, trainable, group);
  if (cell.Flag("use_bias", true)) {
    pass.bias = cell.AddVariable("bias", gru ? Shape{2, width} : Shape{width}, trainable, group);
  }
  pass.dropout = cell.Fraction("dropout", 0);
  pass.recurrent_dropout = cell.Fraction("recurrent_dropout", 0);
  pass.stream = cell.TakeStreams(2);
}

// A layer of one pass. It is frozen unless both it and what wraps it are `trainable`.
layer::Recurrent ReadPass(LayerCall& call, bool trainable) {
  layer::Recurrent layer{.passes = {{.backwards = call.Flag("go_backwards", false)}}};
  if (!call.ExpectRank(2, 2)) return layer;
  call.RefuseIfSet("stateful");
  call.Ignore({"unroll", "use_cudnn"});
  layer.returns_state = call.Flag("return_state", false);
  layer.all_steps = call.Flag("return_sequences", false);
  layer.zero_masked_output = call.Flag("zero_output_for_mask", false);
  if (layer.zero_masked_output && !layer.all_steps) call.RefuseOption("zero_output_for_mask");
  if (call.class_name() != "RNN") {
    ReadCell(call, call.class_name(), "cell/", trainable, layer);
    return layer;
  }
  LayerCall cell(call.graph(), call.Get("cell"), call.place().Child("cell", 0), call.inputs());
  std::string_view kind = cell.class_name();
  if (!absl::ConsumeSuffix(&kind, "Cell")) cell.RefuseClass();
  ReadCell(cell, kind, "", trainable && call.trainable(), layer);
  call.Fail(cell.Finish());
  return layer;
}

// Returns the passes' outputs, side by side, and then the last states if the layer returns them.
std::vector<Value> AddRecurrent(LayerCall& call, const layer::Recurrent& layer) {
  const int64_t states = std::ssize(layer.passes) * StatesOf(layer.cell);
  const Argument start = call.ArgumentOf("initial_state", 1);
  std::vector<TensorId> inputs = {call.input().tensor};
  bool fits = std::ssize(start.tensors) == (start.json.null() ? 0 : states);
  inputs.reserve(1 + start.tensors.size());
  for (const Value& array : start.tensors) {
    inputs.push_back(array.tensor);
    fits &= call.TensorOf(array.tensor).shape == Shape{layer.units};
  }
  if (!fits) {
    call.Refuse(absl::StrCat("an initial_state other than ", states, " tensors of shape ",
                             FormatShape({layer.units})));
  }
  if (!call.ok()) return {Value{}};
  // Keras hands a layer its input's mask only if that input is the only tensor that it is given.
  const bool heeds = start.tensors.empty() || !call.ArgumentOf("mask").json.null();
  const int64_t columns = std::ssize(layer.passes) * layer.units;
  const Shape shape = layer.all_steps ? Shape{call.input_shape()[0], columns} : Shape{columns};
  const int64_t count = ElementCount(shape);
  const TensorId all =
      call.AddNode(layer, inputs, layer.returns_state ? Shape{count + states * layer.units} : shape,
                   heeds ? call.input().mask : kAbsent);
  std::vector<Value> outputs = {{all, layer.all_steps ? call.input().mask : kAbsent}};
  if (!layer.returns_state) return outputs;
  const TensorId flat = call.AddNode(layer::Slice{0}, {all}, {count});
  outputs[0].tensor = call.AddNode(layer::Reshape{}, {flat}, shape);
  outputs.reserve(1 + states);
  for (int64_t i = 0; i < states; ++i) {
    outputs.push_back({call.AddNode(layer::Slice{count + i * layer.units}, {all}, {layer.units})});
  }
  return outputs;
}

layer::Recurrent ReadDirection(LayerCall& call, std::string_view key, std::string_view group,
                               int position) {
  LayerCall inner(call.graph(), call.Get(key), call.place().Child(group, position), call.inputs());
  layer::Recurrent layer = ReadPass(inner, call.trainable());
  call.Fail(inner.Finish());
  return layer;
}

bool Mirrors(const layer::Recurrent& a, const layer::Recurrent& b) {
  return a.cell == b.cell && a.units == b.units && a.all_steps == b.all_steps &&
         a.returns_state == b.returns_state && a.activation.kind == b.activation.kind &&
         a.gate_activation.kind == b.gate_activation.kind;
}

Value ReadBidirectional(LayerCall& call) {
  enum Merge { kConcat, kSum, kAverage, kMultiply };
  const bool apart = call.Get("merge_mode").null();
  const int merge = call.Choice("merge_mode", {"concat", "sum", "ave", "mul"});
  layer::Recurrent layer = ReadDirection(call, "layer", "forward_layer", 0);
  const layer::Recurrent backward = ReadDirection(call, "backward_layer", "backward_layer", 1);
  if (!call.ok()) return {};
  if (layer.passes[0].backwards || !backward.passes[0].backwards) call.Refuse("go_backwards=True");
  if (!Mirrors(layer, backward)) call.Refuse("a backward_layer unlike the forward one");
  layer.passes.push_back(backward.passes[0]);
  layer.zero_masked_output = layer.all_steps;

  std::vector<Value> outputs = AddRecurrent(call, layer);
  if (!call.ok() || (merge == kConcat && !apart)) return call.SetOutputs(std::move(outputs));
  const Value both = outputs[0];
  Shape shape = call.TensorOf(both.tensor).shape;
  shape.back() = layer.units;
  const std::vector<TensorId> halves = {
      call.AddNode(layer::Slice{0}, {both.tensor}, shape),
      call.AddNode(layer::Slice{layer.units}, {both.tensor}, shape)};
  const float factor = merge == kSum ? 1 : 0.5f;
  if (apart) {
    outputs[0].tensor = halves[1];
    outputs.insert(outputs.begin(), {halves[0], both.mask});
  } else if (merge == kMultiply) {
    outputs[0].tensor = call.AddNode(layer::Multiply{}, halves, shape);
  } else {
    outputs[0].tensor = call.AddNode(layer::Sum{{factor, factor}}, halves, shape);
  }
  return call.SetOutputs(std::move(outputs));
}

// Keras calls the layer once for each step. Here the steps are one large batch, which is the same
// unless the layer mixes examples or is handed a mask.
Value ReadTimeDistributed(LayerCall& call) {
  if (!call.ExpectRank(2, kMaxRank)) return {};
  const Tensor x = call.TensorOf(call.input().tensor);
  const int64_t steps = x.shape[0];
  const TensorId frames =
      call.AddNode(layer::Reshape{}, {call.input().tensor},
                   Shape(x.shape.begin() + 1, x.shape.end()), kAbsent, x.frames * steps);
  if (!call.ok()) return {};
  const std::vector<Node>& nodes = call.graph().model.nodes;
  const size_t first = nodes.size(), penalties = call.graph().model.activity_penalties.size();
  const absl::StatusOr<Value> inner =
      ReadLayer(call.graph(), call.Get("layer"), call.place().Child("layer", 0), {{frames}});
  call.Fail(inner.status());
  if (!call.ok()) return {};

  if (call.graph().model.activity_penalties.size() > penalties) {
    call.Refuse("an activity_regularizer on its layer");
  }
  const bool masked = call.input().mask != kAbsent;
  for (const Node& node : std::span(nodes).subspan(first)) {
    const auto* normalize = std::get_if<layer::Normalize>(&node.layer);
    if (normalize != nullptr && normalize->kind == NormKind::kBatch) {
      call.Refuse("BatchNormalization");
    }
    if (std::holds_alternative<layer::MakeMask>(node.layer)) call.Refuse("making a mask");
    if (masked && (std::holds_alternative<layer::Recurrent>(node.layer) ||
                   std::holds_alternative<layer::Attention>(node.layer) ||
                   std::holds_alternative<layer::Pool>(node.layer))) {
      call.Refuse("a mask");
    }
  }
  Shape shape = call.TensorOf(inner->tensor).shape;
  if (masked && (!std::equal(shape.begin(), shape.end() - (shape.empty() ? 0 : 1),
                             x.shape.begin() + 1, x.shape.end() - 1) ||
                 shape.empty() || call.Get("layer")["class_name"].text() == "Softmax")) {
    call.Refuse("a mask");
  }
  shape.insert(shape.begin(), steps);
  return {call.AddNode(layer::Reshape{}, {inner->tensor}, shape, kAbsent, x.frames),
          call.input().mask};
}

Value ReadRecurrent(LayerCall& call) {
  return call.SetOutputs(AddRecurrent(call, ReadPass(call, /*trainable=*/true)));
}

constexpr LayerReader kSequenceReaders[] = {
    {"Attention", ReadDotProductAttention},
    {"Bidirectional", ReadBidirectional},
    {"GRU", ReadRecurrent},
    {"GroupQueryAttention", ReadGroupQueryAttention},
    {"LSTM", ReadRecurrent},
    {"MultiHeadAttention", ReadMultiHeadAttention},
    {"RNN", ReadRecurrent},
    {"SimpleRNN", ReadRecurrent},
    {"TimeDistributed", ReadTimeDistributed},
};

}  // namespace

std::span<const LayerReader> SequenceLayers() { return kSequenceReaders; }

}  // namespace trainshed::trainer
