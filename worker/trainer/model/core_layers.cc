// Dense, embedding, activation, normalization, dropout and reshaping layers.
#include <algorithm>

#include "absl/strings/str_cat.h"
#include "worker/trainer/model/layers.h"

namespace trainshed::trainer {
namespace {

// For a layer that keeps the shape and passes the mask on.
Value AddInPlace(LayerCall& call, Layer layer, TensorId heeded_mask = kAbsent) {
  if (!call.ExpectRank(0, kMaxRank)) return {};
  return {call.AddNode(std::move(layer), {call.input().tensor}, call.input_shape(), heeded_mask),
          call.input().mask};
}

// How many axes the option "axis" names, which must be the last ones.
int64_t LastAxes(LayerCall& call, int64_t most) {
  const Json option = call.Get("axis");
  if (option.null()) return 1;
  const std::vector<Json> axes = option.is_list() ? option.items() : std::vector{option};
  const int64_t rank = std::ssize(call.input_shape()), count = std::ssize(axes);
  bool last = count >= 1 && count <= std::min(most, rank);
  for (int64_t i = 0; i < count; ++i) {
    last &= axes[i].integer() == i - count || axes[i].integer() == rank + 1 + i - count;
  }
  if (!last) call.RefuseOption("axis");
  return last ? count : 1;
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

Value ReadEmbedding(LayerCall& call) {
  if (!call.ExpectRank(0, kMaxRank)) return {};
  Shape shape = call.input_shape();
  const TensorId x = call.input().tensor;
  const Shape table = {call.Positive("input_dim"), call.Positive("output_dim")};
  const TensorId mask = call.Flag("mask_zero", false) ? call.AddMask(x, shape, 0) : kAbsent;
  shape.push_back(table[1]);
  return {call.AddNode(layer::Embedding{call.AddVariable("embeddings", table)}, {x}, shape), mask};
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
  const float slope = call.Float("negative_slope", 0);
  const float ceiling = call.Float("max_value", -1);
  if (slope < 0) call.RefuseOption("negative_slope");
  if (call.Float("threshold", 0) != 0) call.RefuseOption("threshold");
  if (ceiling != -1 && (ceiling != 6 || slope != 0)) call.RefuseOption("max_value");
  if (ceiling == 6) return AddInPlace(call, layer::Activate{{ActivationKind::kRelu6}});
  const ActivationKind kind = slope == 0 ? ActivationKind::kRelu : ActivationKind::kLeakyRelu;
  return AddInPlace(call, layer::Activate{{kind, slope}});
}

Value AddSloped(LayerCall& call, ActivationKind kind, std::string_view key, double otherwise) {
  const float alpha = call.Float(key, otherwise);
  if (alpha < 0) call.RefuseOption(key);
  return AddInPlace(call, layer::Activate{{kind, alpha}});
}

Value ReadSoftmax(LayerCall& call) {
  if (!call.ExpectRank(1, kMaxRank)) return {};
  LastAxes(call, 1);
  if (call.input().mask != kAbsent) call.Refuse("a mask");
  return AddInPlace(call, layer::Softmax{});
}

Value AddDropout(LayerCall& call, bool whole_channels) {
  const layer::Dropout dropout{call.Fraction("rate", 0), whole_channels, call.TakeStreams(1)};
  return dropout.rate == 0 ? AddInPlace(call, layer::Reshape{}) : AddInPlace(call, dropout);
}

template <int kRank>
Value ReadSpatialDropout(LayerCall& call) {
  call.ExpectRank(kRank, kRank);
  call.Choice("data_format", {"channels_last"});
  return AddDropout(call, /*whole_channels=*/true);
}

Value ReadRescaling(LayerCall& call) {
  return AddInPlace(call, layer::Sum{{call.Float("scale", 1)}, call.Float("offset", 0)});
}

layer::Normalize ReadScaleAndCenter(LayerCall& call, const Shape& shape) {
  layer::Normalize normalize{.columns = ElementCount(shape),
                             .epsilon = call.Float("epsilon", 1e-3)};
  if (call.Flag("scale", true)) normalize.gamma = call.AddVariable("gamma", shape);
  if (call.Flag("center", true)) normalize.beta = call.AddVariable("beta", shape);
  return normalize;
}

Value ReadBatchNormalization(LayerCall& call) {
  if (!call.ExpectRank(1, kMaxRank)) return {};
  LastAxes(call, 1);
  call.RefuseIfSet("renorm");
  // The first two matter only with renorm, and the last only across devices.
  call.Ignore({"renorm_clipping", "renorm_momentum", "synchronized"});
  const Shape channels = {call.input_shape().back()};
  layer::Normalize normalize = ReadScaleAndCenter(call, channels);
  normalize.kind = call.trainable() ? NormKind::kBatch : NormKind::kFrozen;
  normalize.momentum = call.Float("momentum", 0.99);
  normalize.mean = call.AddVariable("moving_mean", channels, /*learned=*/false);
  normalize.variance = call.AddVariable("moving_variance", channels, /*learned=*/false);
  return AddInPlace(call, normalize, call.input().mask);
}

Value ReadLayerNormalization(LayerCall& call) {
  if (!call.ExpectRank(1, kMaxRank)) return {};
  call.RefuseIfSet("rms_scaling");
  const Shape shape = call.input_shape();
  const Shape normalized(shape.end() - LastAxes(call, kMaxRank), shape.end());
  return AddInPlace(call, ReadScaleAndCenter(call, normalized));
}

Value ReadFlatten(LayerCall& call) {
  if (!call.ExpectRank(0, kMaxRank)) return {};
  call.Choice("data_format", {"channels_last"});
  return {
      call.AddNode(layer::Reshape{}, {call.input().tensor}, {ElementCount(call.input_shape())})};
}

Value ReadReshape(LayerCall& call) {
  if (!call.ExpectRank(0, kMaxRank)) return {};
  const Json target = call.Get("target_shape");
  Shape shape;
  int64_t left = ElementCount(call.input_shape());
  for (const Json& item : target.items()) {
    const int64_t size = shape.emplace_back(item.integer().value_or(0));
    if (size != -1) left = size > 0 && left % size == 0 ? left / size : 0;
  }
  const auto open = std::ranges::count(shape, -1);
  if (left == 0 || open > 1 || (open == 0 && left != 1)) {
    call.Invalid(
        absl::StrCat("cannot turn ", FormatShape(call.input_shape()), " into ", target.Describe()));
  }
  std::ranges::replace(shape, -1, left);
  return {call.AddNode(layer::Reshape{}, {call.input().tensor}, shape)};
}

constexpr LayerReader kCoreReaders[] = {
    {"Activation", ReadActivation},
    {"BatchNormalization", ReadBatchNormalization},
    {"Dense", ReadDense},
    {"Dropout", [](LayerCall& call) { return AddDropout(call, /*whole_channels=*/false); }},
    {"ELU", [](LayerCall& call) { return AddSloped(call, ActivationKind::kElu, "alpha", 1); }},
    {"Embedding", ReadEmbedding},
    {"Flatten", ReadFlatten},
    {"Identity", [](LayerCall& call) { return AddInPlace(call, layer::Reshape{}); }},
    {"LayerNormalization", ReadLayerNormalization},
    {"LeakyReLU",
     [](LayerCall& call) {
       return AddSloped(call, ActivationKind::kLeakyRelu, "negative_slope", 0.3);
     }},
    {"Masking", ReadMasking},
    {"ReLU", ReadRelu},
    {"Rescaling", ReadRescaling},
    {"Reshape", ReadReshape},
    {"Softmax", ReadSoftmax},
    {"SpatialDropout1D", ReadSpatialDropout<2>},
    {"SpatialDropout2D", ReadSpatialDropout<3>},
};

}  // namespace

std::span<const LayerReader> CoreLayers() { return kCoreReaders; }

}  // namespace trainshed::trainer
