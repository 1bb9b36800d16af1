// Recurrent layers, and the wrappers that work along a sequence.
#include <algorithm>

#include "worker/trainer/backend/activation_math.h"
#include "worker/trainer/model/layers.h"

namespace trainshed::trainer {
namespace {

Activation ReadCellActivation(LayerCall& call, std::string_view key) {
  const Activation activation = call.ActivationOf(key);
  if (SlopeNeedsInput(activation)) call.RefuseOption(key);
  return activation;
}

// A layer of one pass.
layer::Recurrent ReadCell(LayerCall& call) {
  layer::Recurrent layer{.lstm = call.class_name() == "LSTM"};
  if (!layer.lstm && call.class_name() != "GRU") call.RefuseClass();
  if (!call.ExpectRank(2, 2)) return layer;
  call.RefuseIfSet("return_state");
  call.RefuseIfSet("stateful");
  call.Ignore({"unroll", "unit_forget_bias", "use_cudnn"});
  if (!layer.lstm && !call.Flag("reset_after", true)) call.RefuseOption("reset_after");
  layer.all_steps = call.Flag("return_sequences", false);
  layer.zero_masked_output = call.Flag("zero_output_for_mask", false);
  if (layer.zero_masked_output && !layer.all_steps) call.RefuseOption("zero_output_for_mask");
  layer.units = call.Positive("units");
  layer.activation = ReadCellActivation(call, "activation");
  layer.gate_activation = ReadCellActivation(call, "recurrent_activation");

  const int64_t width = (layer.lstm ? 4 : 3) * layer.units;
  call.CheckSize({call.input_shape()[0], kSavedPerUnit, layer.units},
                 call.TensorOf(call.input().tensor).frames);
  layer::Recurrent::Pass& pass = layer.passes.emplace_back();
  pass.kernel = call.AddVariable("kernel", {call.input_shape()[1], width}, true, "cell/");
  pass.recurrent_kernel = call.AddVariable("recurrent_kernel", {layer.units, width}, true, "cell/");
  if (call.Flag("use_bias", true)) {
    pass.bias =
        call.AddVariable("bias", layer.lstm ? Shape{width} : Shape{2, width}, true, "cell/");
  }
  pass.backwards = call.Flag("go_backwards", false);
  pass.dropout = call.Fraction("dropout", 0);
  pass.recurrent_dropout = call.Fraction("recurrent_dropout", 0);
  pass.stream = call.TakeStreams(2);
  return layer;
}

Shape OutputShape(const LayerCall& call, const layer::Recurrent& layer, int64_t columns) {
  return layer.all_steps ? Shape{call.input_shape()[0], columns} : Shape{columns};
}

Value AddRecurrent(LayerCall& call, const layer::Recurrent& layer) {
  if (!call.ok()) return {};
  const Shape shape = OutputShape(call, layer, std::ssize(layer.passes) * layer.units);
  return {call.AddNode(layer, {call.input().tensor}, shape, call.input().mask),
          layer.all_steps ? call.input().mask : kAbsent};
}

layer::Recurrent ReadDirection(LayerCall& call, std::string_view key, std::string_view group,
                               int position) {
  LayerCall inner(call.graph(), call.Get(key), call.place().Child(group, position), call.inputs());
  layer::Recurrent layer = ReadCell(inner);
  call.Fail(inner.Finish());
  return layer;
}

bool Mirrors(const layer::Recurrent& a, const layer::Recurrent& b) {
  return a.lstm == b.lstm && a.units == b.units && a.all_steps == b.all_steps &&
         a.activation.kind == b.activation.kind && a.gate_activation.kind == b.gate_activation.kind;
}

Value ReadBidirectional(LayerCall& call) {
  enum Merge { kConcat, kSum, kAverage, kMultiply };
  if (call.Get("merge_mode").null()) call.RefuseOption("merge_mode");
  const int merge = call.Choice("merge_mode", {"concat", "sum", "ave", "mul"});
  layer::Recurrent layer = ReadDirection(call, "layer", "forward_layer", 0);
  const layer::Recurrent backward = ReadDirection(call, "backward_layer", "backward_layer", 1);
  if (!call.ok()) return {};
  if (layer.passes[0].backwards || !backward.passes[0].backwards) call.Refuse("go_backwards=True");
  if (!Mirrors(layer, backward)) call.Refuse("a backward_layer unlike the forward one");
  layer.passes.push_back(backward.passes[0]);
  layer.zero_masked_output = layer.all_steps;

  const Value both = AddRecurrent(call, layer);
  if (merge == kConcat) return both;
  const Shape shape = OutputShape(call, layer, layer.units);
  const std::vector<TensorId> halves = {
      call.AddNode(layer::Slice{0}, {both.tensor}, shape),
      call.AddNode(layer::Slice{layer.units}, {both.tensor}, shape)};
  if (merge == kMultiply) return {call.AddNode(layer::Multiply{}, halves, shape), both.mask};
  const float factor = merge == kSum ? 1 : 0.5f;
  return {call.AddNode(layer::Sum{{factor, factor}}, halves, shape), both.mask};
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
  const size_t first = nodes.size();
  const absl::StatusOr<Value> inner =
      ReadLayer(call.graph(), call.Get("layer"), call.place().Child("layer", 0), {{frames}});
  call.Fail(inner.status());
  if (!call.ok()) return {};

  const bool masked = call.input().mask != kAbsent;
  for (const Node& node : std::span(nodes).subspan(first)) {
    const auto* normalize = std::get_if<layer::Normalize>(&node.layer);
    if (normalize != nullptr && normalize->kind == NormKind::kBatch) {
      call.Refuse("BatchNormalization");
    }
    if (std::holds_alternative<layer::MakeMask>(node.layer)) call.Refuse("making a mask");
    if (masked && (std::holds_alternative<layer::Recurrent>(node.layer) ||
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

Value ReadRecurrent(LayerCall& call) { return AddRecurrent(call, ReadCell(call)); }

constexpr LayerReader kSequenceReaders[] = {
    {"Bidirectional", ReadBidirectional},
    {"GRU", ReadRecurrent},
    {"LSTM", ReadRecurrent},
    {"TimeDistributed", ReadTimeDistributed},
};

}  // namespace

std::span<const LayerReader> SequenceLayers() { return kSequenceReaders; }

}  // namespace trainshed::trainer
