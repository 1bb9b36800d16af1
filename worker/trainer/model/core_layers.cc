// Dense, embedding, activation and dropout layers.
#include <algorithm>
#include <string>
#include <utility>

#include "absl/strings/str_replace.h"
#include "absl/strings/str_split.h"
#include "worker/trainer/model/algebra.h"
#include "worker/trainer/model/layers.h"

namespace trainshed::trainer {
namespace {

// For a layer that keeps the shape and passes the mask on.
Value AddInPlace(LayerCall& call, Layer layer) {
  if (!call.ExpectRank(0, kMaxRank)) return {};
  return {call.AddNode(std::move(layer), {call.input().tensor}, call.input_shape()),
          call.input().mask};
}

Value ReadDense(LayerCall& call) {
  if (!call.ExpectRank(1, kMaxRank)) return {};
  Shape shape = call.input_shape();
  const int64_t units = call.Positive("units");
  layer::Dense dense{.kernel = call.AddVariable("kernel", {shape.back(), units})};
  if (call.Flag("use_bias", true)) dense.bias = call.AddVariable("bias", {units});
  shape.back() = units;
  return {call.AddActivation(call.AddNode(dense, {call.input().tensor}, shape)), call.input().mask};
}

// Only an equation that a Dense layer could do, such as "abc,cde->abde".
Value ReadEinsumDense(LayerCall& call) {
  if (!call.ExpectRank(1, kMaxRank)) return {};
  const std::vector<std::string> parts = absl::StrSplit(
      absl::StrReplaceAll(call.Get("equation").text().substr(0, 80), {{"->", ","}}), ',');
  const Shape input = call.input_shape();
  size_t summed = 0;
  while (parts.size() == 3 && summed < parts[1].size() &&
         parts[2].find(parts[1][summed]) == std::string::npos) {
    ++summed;
  }
  const std::vector<Json> sizes = call.Get("output_shape").is_list()
                                      ? call.Get("output_shape").items()
                                      : std::vector{call.Get("output_shape")};
  if (parts.size() != 3 || summed > input.size() ||
      !parts[0].ends_with(parts[1].substr(0, summed)) ||
      parts[2] != parts[0].substr(0, parts[0].size() - summed) + parts[1].substr(summed) ||
      parts[1].size() - summed > sizes.size()) {
    call.RefuseOption("equation");
    return {};
  }
  const std::string made = parts[1].substr(summed);
  Shape units, rows(input.begin(), input.end() - static_cast<int>(summed));
  for (const Json& size : std::span(sizes).last(made.size())) {
    units.push_back(size.integer().value_or(0));
  }
  if (parts[0].find_first_of(made) != std::string::npos) call.RefuseOption("equation");
  const auto joined = [](Shape first, const Shape& second) {
    first.insert(first.end(), second.begin(), second.end());
    return first;
  };
  const Shape features(input.end() - static_cast<int>(summed), input.end());
  layer::Dense dense{.kernel = call.AddVariable("kernel", joined(features, units))};
  if (const Json biased = call.Get("bias_axes"); !biased.null()) {
    if (!std::ranges::is_permutation(biased.text(), made)) call.RefuseOption("bias_axes");
    dense.bias = call.AddVariable("bias", units);
  }
  if (!call.ok()) return {};
  Algebra algebra(call);
  const TensorId x = algebra.Reshape(call.input().tensor, joined(rows, {-1}));
  const TensorId y = call.AddNode(dense, {x}, joined(rows, {ElementCount(units)}));
  return {call.AddActivation(algebra.Reshape(y, joined(rows, units)))};
}

Value ReadEmbedding(LayerCall& call) {
  if (!call.ExpectRank(0, kMaxRank)) return {};
  Shape shape = call.input_shape();
  const TensorId x = call.input().tensor;
  const Shape table = {call.Positive("input_dim"), call.Positive("output_dim")};
  const TensorId mask = call.Flag("mask_zero", false) ? call.AddMask(x, shape, 0) : kAbsent;
  shape.push_back(table[1]);
  return {call.AddNode(layer::Embedding{call.AddVariable("embeddings", table)}, {x}, shape), mask};
}

Value ReadCategoryEncoding(LayerCall& call) {
  enum Mode { kMultiHot, kOneHot, kCount };
  const int mode = call.Choice("output_mode", {"multi_hot", "one_hot", "count"});
  if (!call.ExpectRank(0, kMaxRank)) return {};
  const Shape shape = call.input_shape();
  if (mode != kOneHot && shape.size() != 1) call.Refuse("examples that are not vectors");
  Algebra algebra(call);
  const TensorId y = algebra.OneHot(call.input().tensor, call.Positive("num_tokens"));
  const int last = static_cast<int>(shape.size()) - 1;
  if (mode == kOneHot) return {last >= 0 && shape.back() == 1 ? algebra.DropAxes(y, {last}) : y};
  const MapFunction fold = mode == kCount ? MapFunction::kAdd : MapFunction::kMaximum;
  return {algebra.DropAxes(algebra.Fold(fold, y, {0}), {0})};
}

Value ReadMasking(LayerCall& call) {
  if (!call.ExpectRank(1, kMaxRank)) return {};
  const Shape shape = call.input_shape();
  const TensorId x = call.input().tensor;
  const float value = call.Float("mask_value", 0);
  const TensorId mask = call.AddMask(x, Shape(shape.begin(), shape.end() - 1), value);
  // Rows of zeros need no zeroing, but their gradient does.
  if (value == 0 && !call.TensorOf(x).learned) return {x, mask};
  return {call.AddNode(layer::ApplyMask{}, {x}, shape, mask), mask};
}

Value ReadActivation(LayerCall& call) {
  if (!call.ExpectRank(0, kMaxRank)) return {};
  return {call.AddActivation(call.input().tensor), call.input().mask};
}

Value ReadRelu(LayerCall& call) {
  if (!call.ExpectRank(0, kMaxRank)) return {};
  return {Algebra(call).Relu(call.input().tensor), call.input().mask};
}

Value ReadPrelu(LayerCall& call) {
  if (!call.ExpectRank(0, kMaxRank)) return {};
  Algebra algebra(call);
  Shape shape = call.input_shape();
  if (!call.Get("shared_axes").items().empty()) {
    for (const int64_t axis : call.Integers("shared_axes")) {
      if (axis < 1 || axis > std::ssize(shape)) return call.RefuseOption("shared_axes"), Value{};
      shape[axis - 1] = 1;
    }
  }
  const TensorId alpha = algebra.OfVariable(call.AddVariable("alpha", shape));
  return {algebra.Map(MapFunction::kPrelu, {call.input().tensor, alpha}), call.input().mask};
}

Value AddSloped(LayerCall& call, ActivationKind kind, std::string_view key, double otherwise) {
  const float alpha = call.Float(key, otherwise);
  if (alpha < 0) call.RefuseOption(key);
  return AddInPlace(call, layer::Activate{{kind, alpha}});
}

Value ReadSoftmax(LayerCall& call) {
  if (!call.ExpectRank(1, kMaxRank)) return {};
  Algebra algebra(call);
  const TensorId x = call.input().tensor;
  const std::vector<int> axes = algebra.Axes("axis", algebra.RankOf(x), -1);
  const Argument mask = call.ArgumentOf("mask", 1);
  if (mask.json.null() && call.input().mask == kAbsent) return {algebra.Softmax(x, axes)};
  if (!IsTensor(mask.json) || algebra.RankOf(mask.value().tensor) != algebra.RankOf(x)) {
    call.Refuse("a mask with fewer axes than its input");
  }
  const TensorId kept = algebra.Map(MapFunction::kLess, {algebra.Fill(0.5f), mask.value().tensor});
  const TensorId logits = algebra.Map(MapFunction::kSelect, {kept, x, algebra.Fill(-1e9f)});
  const TensorId y = algebra.Multiply(algebra.Softmax(logits, axes), kept);
  // Keras hands this mask on, and what later layers make of its extra axis is not followed here.
  return {y};
}

// Sizes of 1 in `noise` share a factor.
Value AddDropout(LayerCall& call, Shape noise) {
  const layer::Dropout dropout{call.Fraction("rate", 0), std::move(noise), call.TakeStreams(1)};
  return dropout.rate == 0 ? AddInPlace(call, layer::Reshape{}) : AddInPlace(call, dropout);
}

Value ReadDropout(LayerCall& call) {
  Shape noise = call.input_shape();
  if (const Json option = call.Get("noise_shape"); !option.null()) {
    const std::vector<Json> sizes = option.items();
    if (sizes.size() != noise.size() + 1 || sizes[0].integer() == 1)
      call.RefuseOption("noise_shape");
    for (size_t i = 0; i < noise.size() && call.ok(); ++i) {
      const int64_t size = sizes[i + 1].null() ? noise[i] : sizes[i + 1].integer().value_or(0);
      if (size != 1 && size != noise[i]) call.RefuseOption("noise_shape");
      noise[i] = size;
    }
  }
  return AddDropout(call, noise);
}

template <int kRank>
Value ReadSpatialDropout(LayerCall& call) {
  call.Choice("data_format", {"channels_last"});
  if (!call.ExpectRank(kRank, kRank)) return {};
  return AddDropout(call, {call.input_shape().back()});
}

Value ReadActivityRegularization(LayerCall& call) {
  const Value y = AddInPlace(call, layer::Reshape{});
  const ActivityPenalty penalty{y.tensor, call.Float("l1", 0), call.Float("l2", 0)};
  // Some versions also saved the regularizer that these two make.
  if (call.Get("activity_regularizer").null()) {
    call.graph().model.activity_penalties.push_back(penalty);
  }
  return y;
}

constexpr LayerReader kCoreReaders[] = {
    {"Activation", ReadActivation},
    {"ActivityRegularization", ReadActivityRegularization},
    {"CategoryEncoding", ReadCategoryEncoding},
    {"Dense", ReadDense},
    {"Dropout", ReadDropout},
    {"ELU", [](LayerCall& call) { return AddSloped(call, ActivationKind::kElu, "alpha", 1); }},
    {"EinsumDense", ReadEinsumDense},
    {"Embedding", ReadEmbedding},
    {"Identity", [](LayerCall& call) { return AddInPlace(call, layer::Reshape{}); }},
    {"LeakyReLU",
     [](LayerCall& call) {
       return AddSloped(call, ActivationKind::kLeakyRelu, "negative_slope", 0.3);
     }},
    {"Masking", ReadMasking},
    {"PReLU", ReadPrelu},
    {"ReLU", ReadRelu},
    {"Softmax", ReadSoftmax},
    {"SpatialDropout1D", ReadSpatialDropout<2>},
    {"SpatialDropout2D", ReadSpatialDropout<3>},
};

}  // namespace

std::span<const LayerReader> CoreLayers() { return kCoreReaders; }

}  // namespace trainshed::trainer
