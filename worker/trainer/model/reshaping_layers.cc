// Layers that reshape, pad, crop and resize. None passes a mask on.
#include <utility>

#include "worker/trainer/model/algebra.h"
#include "worker/trainer/model/layers.h"

namespace trainshed::trainer {
namespace {

// Even to the same shape it makes a new tensor, in which a loss no longer sees a softmax.
Value AddReshape(LayerCall& call, Shape shape) {
  const TensorId x = call.input().tensor, y = Algebra(call).Reshape(x, std::move(shape));
  return {y != x ? y : call.AddNode(layer::Reshape{}, {x}, call.input_shape())};
}

Value ReadFlatten(LayerCall& call) {
  if (!call.ExpectRank(0, kMaxRank)) return {};
  call.Choice("data_format", {"channels_last"});
  return AddReshape(call, {-1});
}

Value ReadReshape(LayerCall& call) {
  if (!call.ExpectRank(0, kMaxRank)) return {};
  return AddReshape(call, call.Integers("target_shape"));
}

Value ReadPermute(LayerCall& call) {
  if (!call.ExpectRank(1, kMaxRank)) return {};
  Algebra algebra(call);
  const TensorId x = call.input().tensor;
  return {algebra.Transpose(x, algebra.Axes("dims", algebra.RankOf(x)))};
}

Value ReadRepeatVector(LayerCall& call) {
  if (!call.ExpectRank(1, 1)) return {};
  Algebra algebra(call);
  const TensorId row = algebra.Reshape(call.input().tensor, {1, -1});
  return {algebra.Repeat(row, {call.Positive("n"), 1}, /*each_element=*/true)};
}

bool ExpectSpatialAxes(LayerCall& call, int axes) {
  call.Choice("data_format", {"channels_last"});
  return call.ExpectRank(axes + 1, axes + 1);
}

// How much an option adds or removes before and after each axis, of which the channels are last.
std::pair<Shape, Shape> ReadMargins(LayerCall& call, std::string_view key, int axes) {
  const Json option = call.Get(key);
  const auto halves = [](Json json) {
    return json.is_list() ? json.items() : std::vector(2, json);
  };
  const std::vector<Json> pairs = axes == 1 ? std::vector{option} : halves(option);
  Shape before(axes + 1), after(axes + 1);
  for (int i = 0; i < axes; ++i) {
    const std::vector<Json> pair =
        std::ssize(pairs) == axes ? halves(pairs[i]) : std::vector<Json>{};
    before[i] = pair.size() == 2 ? pair[0].integer().value_or(-1) : -1;
    after[i] = pair.size() == 2 ? pair[1].integer().value_or(-1) : -1;
    if (before[i] < 0 || after[i] < 0) call.RefuseOption(key);
  }
  return {before, after};
}

template <int kAxes>
Value ReadZeroPadding(LayerCall& call) {
  if (!ExpectSpatialAxes(call, kAxes)) return {};
  const auto [before, after] = ReadMargins(call, "padding", kAxes);
  return {Algebra(call).Pad(call.input().tensor, before, after)};
}

template <int kAxes>
Value ReadCropping(LayerCall& call) {
  if (!ExpectSpatialAxes(call, kAxes)) return {};
  const auto [before, after] = ReadMargins(call, "cropping", kAxes);
  std::vector<Run> runs(kAxes);
  for (int i = 0; i < kAxes; ++i) {
    runs[i] = {before[i], call.input_shape()[i] - before[i] - after[i]};
  }
  return {Algebra(call).Slice(call.input().tensor, runs)};
}

template <int kAxes>
Value ReadUpSampling(LayerCall& call) {
  if (!ExpectSpatialAxes(call, kAxes)) return {};
  const std::vector<int32_t> factors = call.Positives("size", kAxes, 2);
  if (kAxes == 2 && call.Choice("interpolation", {"nearest", "bilinear"}) == 1) {
    const Shape shape = call.input_shape();
    return {Algebra(call).Resample(call.input().tensor, shape[0] * factors.front(),
                                   shape[1] * factors.back(), /*linear=*/true)};
  }
  Shape times(factors.begin(), factors.end());
  times.push_back(1);
  return {Algebra(call).Repeat(call.input().tensor, times, /*each_element=*/true)};
}

Value ReadResizing(LayerCall& call) {
  if (!call.ExpectRank(3, 3)) return {};
  const int64_t height = call.Positive("height"), width = call.Positive("width");
  return {Algebra(call).Resize(call.input().tensor, height, width)};
}

Value ReadCenterCrop(LayerCall& call) {
  if (!ExpectSpatialAxes(call, 2)) return {};
  Algebra algebra(call);
  const TensorId x = call.input().tensor;
  const Shape shape = call.input_shape();
  const int64_t height = call.Positive("height"), width = call.Positive("width");
  if (height > shape[0] || width > shape[1]) {
    return {algebra.Resample(algebra.CropToAspect(x, height, width), height, width, true)};
  }
  return {algebra.Slice(x, {{(shape[0] - height) / 2, height}, {(shape[1] - width) / 2, width}})};
}

constexpr LayerReader kReshapingReaders[] = {
    {"CenterCrop", ReadCenterCrop},
    {"Cropping1D", ReadCropping<1>},
    {"Cropping2D", ReadCropping<2>},
    {"Flatten", ReadFlatten},
    {"Permute", ReadPermute},
    {"RepeatVector", ReadRepeatVector},
    {"Reshape", ReadReshape},
    {"Resizing", ReadResizing},
    {"UpSampling1D", ReadUpSampling<1>},
    {"UpSampling2D", ReadUpSampling<2>},
    {"ZeroPadding1D", ReadZeroPadding<1>},
    {"ZeroPadding2D", ReadZeroPadding<2>},
};

}  // namespace

std::span<const LayerReader> ReshapingLayers() { return kReshapingReaders; }

}  // namespace trainshed::trainer
