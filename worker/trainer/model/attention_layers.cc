// Each layer is Dense nodes around one Attention node.
#include "worker/trainer/model/attention_layers.h"

#include <algorithm>
#include <cmath>
#include <string>

#include "absl/strings/str_cat.h"
#include "worker/trainer/model/algebra.h"

namespace trainshed::trainer {
namespace {

// These keep a GPU's list of tiles, and so its planning, short.
constexpr int64_t kMostHeads = 4096;
constexpr double kMostScores = 0x1p38;

struct Attended {
  Value query, key, value;
  int axes = 1;  // How many axes before the last are attended over. Any others are like the batch.
};

bool FlagArgument(LayerCall& call, std::string_view keyword, int position) {
  const Json given = call.ArgumentOf(keyword, position).json;
  if (!given.null() && !given.flag()) call.Refuse(absl::StrCat(keyword, "=", given.Describe()));
  return given.flag().value_or(false);
}

// The shape of a tensor without its last axis.
Shape PositionsOf(const LayerCall& call, Value of) {
  const Shape shape = call.TensorOf(of.tensor).shape;
  return {shape.begin(), shape.end() - (shape.empty() ? 0 : 1)};
}

// Fills in all that follows from the shapes of the inputs and from the options that all share.
layer::Attention DescribeAttention(LayerCall& call, const Attended& in, int scores_position) {
  if (FlagArgument(call, "return_attention_scores", scores_position)) {
    call.Refuse("return_attention_scores=True");
  }
  const Shape queries = PositionsOf(call, in.query), keys = PositionsOf(call, in.key);
  if (std::ssize(queries) < in.axes || keys.size() != queries.size() ||
      keys != PositionsOf(call, in.value) ||
      !std::equal(queries.begin(), queries.end() - in.axes, keys.begin())) {
    call.Invalid(absl::StrCat("cannot attend from ", FormatShape(call.input_shape()), " to ",
                              FormatShape(call.TensorOf(in.value.tensor).shape)));
    return {};
  }
  Attention op{.dropout = call.Fraction("dropout", 0),
               .frames = ElementCount({queries.begin(), queries.end() - in.axes})};
  op.reach_back = op.queries = ElementCount(queries) / op.frames;
  op.reach_ahead = op.keys = ElementCount(keys) / op.frames;
  if (op.dropout > 0) op.stream = call.TakeStreams(1);
  return {op};
}

TensorId AddAttention(LayerCall& call, const layer::Attention& attention,
                      std::vector<TensorId> inputs) {
  if (!call.ok()) return kAbsent;
  const Attention& op = attention.op;
  const Tensor query = call.TensorOf(inputs[0]);
  if (op.heads > kMostHeads) call.Refuse("so many heads");
  if (static_cast<double>(query.frames * op.frames * op.heads * op.queries) *
          static_cast<double>(op.keys) >
      kMostScores) {
    call.Refuse("sequences so long");
  }
  for (const TensorId mask :
       {attention.query_mask, attention.key_mask, attention.value_mask, attention.pair_mask}) {
    if (mask != kAbsent) inputs.push_back(mask);
  }
  Shape shape = query.shape;
  shape.back() = op.heads * op.value_size;
  return call.AddNode(attention, std::move(inputs), std::move(shape));
}

// Keras broadcasts it to [heads, queries, keys], where the first may be left out.
void ReadPairMask(LayerCall& call, const Attended& in, layer::Attention& attention) {
  attention.pair_mask = call.MaskArgument("attention_mask", 6);
  if (attention.pair_mask == kAbsent || !call.ok()) return;
  Attention& op = attention.op;
  const Shape given = call.TensorOf(attention.pair_mask).shape;
  const Shape queries = PositionsOf(call, in.query), keys = PositionsOf(call, in.key);
  // Keras would line up the heads of this mask with the batch of another.
  const bool alone = attention.query_mask == kAbsent && attention.key_mask == kAbsent &&
                     attention.value_mask == kAbsent;
  for (const Shape& heads : {Shape{}, Shape{1}, Shape{op.heads}}) {
    for (const Shape& rows : {queries, Shape(queries.size(), 1)}) {
      Shape shape = heads;
      shape.insert(shape.end(), rows.begin(), rows.end());
      shape.insert(shape.end(), keys.begin(), keys.end());
      if (shape != given || std::ssize(queries) != in.axes || !(alone || heads.empty())) continue;
      const int64_t of_head = ElementCount(rows) * op.keys;
      op.pair_mask = {kNone,
                      {ElementCount(given), ElementCount(heads) > 1 ? of_head : 0,
                       ElementCount(rows) > 1 ? op.keys : 0}};
      return;
    }
  }
  call.Refuse(absl::StrCat("an attention_mask of shape ", FormatShape(given)));
}

// The masks of MultiHeadAttention and GroupQueryAttention.
void ReadAttentionMasks(LayerCall& call, const Attended& in, layer::Attention& attention) {
  const auto read = [&](std::string_view keyword, int position, Value of) {
    const TensorId given = call.MaskArgument(keyword, position);
    if (given != kAbsent && call.TensorOf(given).shape != PositionsOf(call, of)) {
      call.Refuse(
          absl::StrCat("a ", keyword, " of shape ", FormatShape(call.TensorOf(given).shape)));
    }
    return given != kAbsent ? given : of.mask;
  };
  attention.query_mask = read("query_mask", 3, in.query);
  // This layer overwrites the argument with the query's own mask.
  if (call.class_name() == "MultiHeadAttention") attention.query_mask = in.query.mask;
  attention.value_mask = read("value_mask", 4, in.value);
  attention.key_mask = read("key_mask", 5, in.key);
  if (attention.key_mask == attention.value_mask) attention.key_mask = kAbsent;

  Attention& op = attention.op;
  const bool windowed = !call.Get("sliding_window").null();
  if (windowed) {
    const int64_t reach = call.Positive("sliding_window") - 1;
    op.reach_back = std::min(op.reach_back, reach);
    op.reach_ahead = std::min(op.reach_ahead, reach);
  }
  const bool causal = FlagArgument(call, "use_causal_mask", 9);
  if (causal) op.reach_ahead = 0;
  const bool plain = call.input_shape().size() == 2;
  if (!plain && (windowed || causal || attention.query_mask != kAbsent ||
                 attention.key_mask != kAbsent || attention.value_mask != kAbsent)) {
    call.Refuse(absl::StrCat("masking examples of shape ", FormatShape(call.input_shape())));
  }
  ReadPairMask(call, in, attention);
  // Keras has a fused form, and one that is spelled out and zeroes the masked probabilities.
  op.blind = plain && op.dropout == 0 ? BlindQuery::kMean : BlindQuery::kZeros;
}

// An EinsumDense that turns the last axis of `x`, which it sees as `from`, into `to`.
TensorId AddProjection(LayerCall& call, TensorId x, Shape from, const Shape& to,
                       const std::string& group) {
  if (!call.ok()) return kAbsent;
  from.insert(from.end(), to.begin(), to.end());
  layer::Dense dense{.kernel = call.AddVariable("kernel", std::move(from), true, group)};
  if (call.Flag("use_bias", true)) dense.bias = call.AddVariable("bias", to, true, group);
  if (!call.ok()) return kAbsent;
  Shape shape = call.TensorOf(x).shape;
  shape.back() = ElementCount(to);
  return call.AddNode(dense, {x}, std::move(shape));
}

// What the two layers with heads do, once their sizes are in `attention`. The groups of their
// variables start with `prefix`.
TensorId AddHeads(LayerCall& call, const Attended& in, layer::Attention attention,
                  std::string_view prefix, const Shape& output_shape) {
  // Keras applies it to each projection.
  if (!call.Get("activity_regularizer").null()) call.RefuseOption("activity_regularizer");
  call.ArgumentOf("training", 8);
  ReadAttentionMasks(call, in, attention);
  Attention& op = attention.op;
  op.scale = static_cast<float>(1 / std::sqrt(static_cast<double>(op.key_size)));
  const auto project = [&](Value x, int64_t heads, int64_t size, const std::string& group) {
    return AddProjection(call, x.tensor, {call.TensorOf(x.tensor).columns()}, {heads, size}, group);
  };
  const auto group = [&](std::string_view name) { return absl::StrCat(prefix, name, "_dense/"); };
  const TensorId query = project(in.query, op.heads, op.key_size, group("query"));
  const TensorId key = project(in.key, op.key_heads, op.key_size, group("key"));
  TensorId gate = kAbsent;
  if (call.Flag("use_gate", false))
    gate = project(in.query, op.heads, op.value_size, "_gate_dense/");
  const TensorId value = project(in.value, op.key_heads, op.value_size, group("value"));
  TensorId attended = AddAttention(call, attention, {query, key, value});
  if (gate != kAbsent && call.ok()) {
    const Shape shape = call.TensorOf(gate).shape;
    gate = call.AddNode(layer::Activate{{ActivationKind::kSigmoid}}, {gate}, shape);
    attended = call.AddNode(layer::Multiply{}, {attended, gate}, shape);
  }
  return AddProjection(call, attended, {op.heads, op.value_size}, output_shape, group("output"));
}

Attended ReadAttended(LayerCall& call) {
  const Argument value = call.ArgumentOf("value", 1), key = call.ArgumentOf("key", 2);
  call.ArgumentOf("query", 0);
  if (value.tensors.size() != 1 || key.tensors.size() != (key.json.null() ? 0 : 1)) {
    call.Invalid("needs a query, a value and perhaps a key");
  }
  call.ExpectRank(2, kMaxRank - 2);
  return {call.input(), key.json.null() ? Value{value.value().tensor} : key.value(), value.value()};
}

// How many axes the option "attention_axes" names, which must be the last of the positions.
int AttentionAxes(LayerCall& call) {
  const auto positions = static_cast<int>(call.input_shape().size()) - 1;
  const Json option = call.Get("attention_axes");
  if (option.null()) return positions;
  const std::vector<Json> axes = option.is_list() ? option.items() : std::vector{option};
  const auto count = static_cast<int>(std::min<size_t>(axes.size(), kMaxRank));
  bool last = count >= 1 && count <= positions;
  for (int i = 0; i < count; ++i) {
    last &= axes[i].integer() == positions + 1 + i - count || axes[i].integer() == i - count - 1;
  }
  if (!last) call.RefuseOption("attention_axes");
  return last ? count : 1;
}

// MultiHeadAttention takes the masks off the very tensors that it is called with, so later layers
// find none there. An input of another type escapes that, since the layer sees a converted copy.
void DropInputMasks(LayerCall& call, const Attended& in) {
  const Model& model = call.graph().model;
  for (const Value& input : {in.query, in.key, in.value}) {
    bool behind_dropout = false;
    for (TensorId id = input.tensor; id != kAbsent;) {
      const Node* producer = ProducerOf(model, id);
      const bool made = producer != nullptr;
      if (made && producer->bfloat16 != model.nodes.back().bfloat16) break;
      if (behind_dropout) {
        call.graph().unmasked_in_evaluation.insert(id);
      } else {
        call.DropMask(id);
      }
      // An Identity returns the very tensor that it was given, as a Dropout does in evaluation.
      const bool dropout = made && std::holds_alternative<layer::Dropout>(producer->layer);
      const bool same = made && input.mask != kAbsent &&
                        (dropout || std::holds_alternative<layer::Reshape>(producer->layer));
      behind_dropout |= dropout;
      id = same ? producer->inputs[0] : kAbsent;
    }
  }
}

}  // namespace

Value ReadMultiHeadAttention(LayerCall& call) {
  Attended in = ReadAttended(call);
  if (!call.ok()) return {};
  in.axes = AttentionAxes(call);
  layer::Attention attention = DescribeAttention(call, in, 7);
  Attention& op = attention.op;
  op.key_heads = op.heads = call.Positive("num_heads");
  op.key_size = call.Positive("key_dim");
  op.value_size = call.Get("value_dim").null() ? op.key_size : call.Positive("value_dim");
  Shape output_shape = {call.input_shape().back()};
  if (const Json given = call.Get("output_shape"); !given.null()) {
    const size_t rank = std::clamp<size_t>(given.items().size(), 1, kMaxRank);
    const std::vector<int32_t> sizes = call.Positives("output_shape", static_cast<int>(rank), 1);
    output_shape.assign(sizes.begin(), sizes.end());
  }
  if (output_shape.size() > 1 && in.query.mask != kAbsent) {
    call.Refuse("a mask with an output_shape of several axes");
  }
  TensorId output = AddHeads(call, in, attention, "", output_shape);
  if (!call.ok()) return {};
  DropInputMasks(call, in);
  if (output_shape.size() > 1) {
    Shape shape = PositionsOf(call, in.query);
    shape.insert(shape.end(), output_shape.begin(), output_shape.end());
    output = call.AddNode(layer::Reshape{}, {output}, shape);
  }
  return {output, in.query.mask};
}

Value ReadGroupQueryAttention(LayerCall& call) {
  const Attended in = ReadAttended(call);
  if (!call.ExpectRank(2, 2)) return {};
  layer::Attention attention = DescribeAttention(call, in, 7);
  Attention& op = attention.op;
  op.heads = call.Positive("num_query_heads");
  op.key_heads = call.Positive("num_key_value_heads");
  op.value_size = op.key_size = call.Positive("head_dim");
  if (op.heads % op.key_heads != 0) call.Invalid("has heads that do not form equal groups");
  // With dropout this layer compares numbers with 0.5 rather than 0, unless another mask joins in.
  const Json mask = call.ArgumentOf("attention_mask", 6).json;
  if (op.dropout > 0 && mask["config"]["dtype"].text().find("float") != std::string_view::npos) {
    call.Refuse("dropout with an attention_mask of floats");
  }
  return {AddHeads(call, in, attention, "_", {call.input_shape().back()}), in.query.mask};
}

Value ReadDotProductAttention(LayerCall& call) {
  const std::vector<Value>& inputs = call.inputs();
  if (inputs.size() != 2 && inputs.size() != 3) {
    call.Invalid("needs a query, a value and perhaps a key");
    return {};
  }
  const Attended in = {inputs[0], inputs.back(), inputs[1]};
  call.Choice("score_mode", {"dot"});
  if (call.input_shape().size() != 2) {
    call.Refuse(absl::StrCat("examples of shape ", FormatShape(call.input_shape())));
  }
  layer::Attention attention = DescribeAttention(call, in, 3);
  Attention& op = attention.op;
  op.key_size = call.TensorOf(in.key.tensor).columns();
  op.value_size = call.TensorOf(in.value.tensor).columns();
  if (op.key_size != call.TensorOf(in.query.tensor).columns()) {
    call.Invalid("has queries and keys of unlike sizes");
  }
  op.blind = BlindQuery::kLearnedMean;
  if (FlagArgument(call, "use_causal_mask", 4)) op.reach_ahead = 0;
  attention.value_mask = in.value.mask;
  TensorId query = in.query.tensor;
  if (call.Flag("use_scale", false)) {
    Algebra algebra(call);
    query = algebra.Multiply(query, algebra.OfVariable(call.AddVariable("scale", {})));
  }
  const TensorId output = AddAttention(call, attention, {query, in.key.tensor, in.value.tensor});
  if (!call.ok() || in.query.mask == kAbsent) return {output};
  return {call.AddNode(layer::ApplyMask{}, {output}, call.TensorOf(output).shape, in.query.mask),
          in.query.mask};
}

}  // namespace trainshed::trainer
