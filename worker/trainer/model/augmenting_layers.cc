// Layers that change images at random, and those that add noise.
#include <algorithm>
#include <cmath>
#include <numbers>
#include <optional>
#include <utility>

#include "worker/trainer/model/algebra.h"
#include "worker/trainer/model/layers.h"

namespace trainshed::trainer {
namespace {

struct Interval {
  float low = 0, high = 0;
};

// A pair in either order, or one number that stands for itself and its negative.
Interval ReadInterval(LayerCall& call, std::string_view key, float limit) {
  const std::vector<float> ends = ConstantOf(call.Get(key)).value_or(Constant{}).values;
  const auto too_far = [limit](float end) { return std::abs(end) > limit; };
  if (ends.empty() || ends.size() > 2 || std::ranges::any_of(ends, too_far)) {
    call.RefuseOption(key);
    return {};
  }
  const float other = ends.size() == 1 ? -ends[0] : ends[1];
  return {std::min(ends[0], other), std::max(ends[0], other)};
}

bool ExpectImage(LayerCall& call) {
  call.Choice("data_format", {"channels_last"});
  return call.ExpectRank(3, 3);
}

Value AddWarp(LayerCall& call, layer::Warp warp) {
  if (!ExpectImage(call)) return {};
  const Shape shape = call.input_shape();
  warp.op.height = static_cast<int32_t>(shape[0]);
  warp.op.width = static_cast<int32_t>(shape[1]);
  warp.op.channels = static_cast<int32_t>(shape[2]);
  warp.stream = call.TakeStreams(1);
  if (std::max(shape[0], shape[1]) > 1 << 20) call.Refuse("so large an image");
  return {call.AddNode(warp, {call.input().tensor}, shape)};
}

Value AddMotion(LayerCall& call, layer::Warp warp) {
  // "wrap" is left out: Keras's own backends disagree on what it means.
  constexpr FillMode kFillModes[] = {FillMode::kReflect, FillMode::kConstant, FillMode::kNearest};
  warp.op.bilinear = call.Choice("interpolation", {"bilinear", "nearest"}) == 0;
  warp.op.fill_mode = kFillModes[call.Choice("fill_mode", {"reflect", "constant", "nearest"})];
  warp.op.fill_value = call.Float("fill_value", 0);
  if (call.TensorOf(call.input().tensor).learned) call.Refuse("an input from a trainable layer");
  return AddWarp(call, warp);
}

Value ReadRandomFlip(LayerCall& call) {
  const int mode = call.Choice("mode", {"horizontal_and_vertical", "horizontal", "vertical"});
  return AddWarp(call, {.op = {.flip_rows = mode != 1, .flip_columns = mode != 2}});
}

Value ReadRandomRotation(LayerCall& call) {
  call.Ignore({"value_range"});  // Early versions saved it, and did not use it.
  const Interval turns = ReadInterval(call, "factor", 1);
  constexpr float kTurn = 2 * std::numbers::pi_v<float>;
  return AddMotion(call, {.low = turns.low * kTurn, .high = turns.high * kTurn});
}

Value ReadRandomZoom(LayerCall& call) {
  const bool keep_aspect = call.Get("width_factor").null();
  const Interval down = ReadInterval(call, "height_factor", 1);
  const Interval across = keep_aspect ? down : ReadInterval(call, "width_factor", 1);
  return AddMotion(call, {.op = {.motion = Motion::kZoom,
                                 .lows = {1 + down.low, 1 + across.low},
                                 .highs = {1 + down.high, 1 + across.high},
                                 .keep_aspect = keep_aspect}});
}

Value ReadRandomTranslation(LayerCall& call) {
  if (!ExpectImage(call)) return {};
  const auto height = static_cast<float>(call.input_shape()[0]);
  const auto width = static_cast<float>(call.input_shape()[1]);
  const Interval down = ReadInterval(call, "height_factor", 1);
  const Interval across = ReadInterval(call, "width_factor", 1);
  return AddMotion(call, {.op = {.motion = Motion::kShift,
                                 .lows = {down.low * height, across.low * width},
                                 .highs = {down.high * height, across.high * width}}});
}

// Keras crops only while training, so the layers after it have two shapes, and a graph has one.
Value ReadRandomCrop(LayerCall& call) {
  if (!ExpectImage(call)) return {};
  const Shape shape = call.input_shape();
  if (call.Positive("height") != shape[0] || call.Positive("width") != shape[1]) {
    call.Refuse("a size other than the input's, which Keras gives only while training,");
  }
  call.TakeStreams(1);
  return {call.input().tensor};
}

TensorId OnlyWhileTraining(LayerCall& call, TensorId changed) {
  return call.AddNode(layer::WhileTraining{}, {changed, call.input().tensor}, call.input_shape());
}

Interval ReadValueRange(LayerCall& call) {
  return call.Get("value_range").null() ? Interval{0, 255}
                                        : ReadInterval(call, "value_range", 1e30f);
}

Value ReadRandomBrightness(LayerCall& call) {
  if (!ExpectImage(call)) return {};
  Algebra algebra(call);
  const Interval factor = ReadInterval(call, "factor", 1), range = ReadValueRange(call);
  const float span = range.high - range.low;
  const TensorId shift =
      algebra.Uniform({}, factor.low * span, factor.high * span, call.TakeStreams(1));
  const TensorId y = algebra.Add(call.input().tensor, shift);
  return {OnlyWhileTraining(call, algebra.Clip(y, range.low, range.high))};
}

Value ReadRandomContrast(LayerCall& call) {
  if (!ExpectImage(call)) return {};
  Algebra algebra(call);
  const TensorId x = call.input().tensor;
  Interval factor = ReadInterval(call, "factor", 1e3);
  if (call.Get("factor").number()) factor.low = 0;
  const Interval range = ReadValueRange(call);
  const TensorId gain = algebra.Uniform({}, 1 - factor.low, 1 + factor.high, call.TakeStreams(1));
  const TensorId mean = algebra.Mean(x, {0, 1});
  const TensorId y = algebra.Add(algebra.Multiply(algebra.Add(x, mean, -1), gain), mean);
  return {OnlyWhileTraining(call, algebra.Clip(y, range.low, range.high))};
}

// By Box and Muller's method, from two uniform numbers for each element.
TensorId AddNormalNoise(LayerCall& call, float mean, float deviation) {
  Algebra algebra(call);
  const int64_t count = ElementCount(call.input_shape());
  const TensorId draws = algebra.Uniform({2 * count}, 0, 1, call.TakeStreams(1));
  const TensorId first = algebra.Affine(algebra.Slice(draws, 0, {0, count}), -1, 1);
  const TensorId radius =
      algebra.Sqrt(algebra.Affine(algebra.Map(MapFunction::kLog, {first}), -2, 0));
  const TensorId angle =
      algebra.Affine(algebra.Slice(draws, 0, {count, count}), 2 * std::numbers::pi_v<float>, 0);
  const TensorId normal = algebra.Multiply(radius, algebra.Map(MapFunction::kCos, {angle}));
  return algebra.Reshape(algebra.Affine(normal, deviation, mean), call.input_shape());
}

Value ReadGaussianNoise(LayerCall& call) {
  if (!call.ExpectRank(0, kMaxRank)) return {};
  const TensorId noise = AddNormalNoise(call, 0, call.Float("stddev", 0));
  return {OnlyWhileTraining(call, Algebra(call).Add(call.input().tensor, noise)),
          call.input().mask};
}

Value ReadGaussianDropout(LayerCall& call) {
  if (!call.ExpectRank(0, kMaxRank)) return {};
  const float rate = call.Fraction("rate", 0);
  const TensorId noise = AddNormalNoise(call, 1, std::sqrt(rate / (1 - rate)));
  return {OnlyWhileTraining(call, Algebra(call).Multiply(call.input().tensor, noise)),
          call.input().mask};
}

constexpr LayerReader kAugmentingReaders[] = {
    {"GaussianDropout", ReadGaussianDropout},
    {"GaussianNoise", ReadGaussianNoise},
    {"RandomBrightness", ReadRandomBrightness},
    {"RandomContrast", ReadRandomContrast},
    {"RandomCrop", ReadRandomCrop},
    {"RandomFlip", ReadRandomFlip},
    {"RandomRotation", ReadRandomRotation},
    {"RandomTranslation", ReadRandomTranslation},
    {"RandomZoom", ReadRandomZoom},
};

}  // namespace

std::span<const LayerReader> AugmentingLayers() { return kAugmentingReaders; }

}  // namespace trainshed::trainer
