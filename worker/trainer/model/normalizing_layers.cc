// Layers that normalize and rescale.
#include <algorithm>
#include <optional>

#include "worker/trainer/model/algebra.h"
#include "worker/trainer/model/layers.h"

namespace trainshed::trainer {
namespace {

std::vector<int> SortedAxes(LayerCall& call) {
  std::vector<int> axes =
      Algebra(call).Axes("axis", static_cast<int>(call.input_shape().size()), -1);
  std::ranges::sort(axes);
  return axes;
}

Shape SizesAlong(const Shape& shape, const std::vector<int>& axes) {
  Shape sizes;
  for (const int axis : axes) sizes.push_back(shape[axis]);
  return sizes;
}

// Gives `x`, which lies along the last few of `axes`, a size of 1 along the input's other axes.
TensorId LayAlong(LayerCall& call, TensorId x, const std::vector<int>& axes) {
  const Shape sizes = call.TensorOf(x).shape;
  if (sizes.size() > axes.size()) call.Refuse("statistics with more axes than it keeps");
  if (!call.ok()) return kAbsent;
  Shape shape(call.input_shape().size(), 1);
  for (size_t back = 1; back <= sizes.size(); ++back) {
    shape[axes[axes.size() - back]] = sizes[sizes.size() - back];
  }
  return Algebra(call).Reshape(x, shape);
}

TensorId ConstantOption(LayerCall& call, std::string_view key) {
  const std::optional<Constant> constant = ConstantOf(call.Get(key));
  if (constant && constant->shape.size() <= call.input_shape().size()) {
    return Algebra(call).Of(*constant);
  }
  call.RefuseOption(key);
  return kAbsent;
}

layer::Normalize ReadScaleAndCenter(LayerCall& call, const Shape& shape) {
  layer::Normalize normalize{.columns = ElementCount(shape),
                             .epsilon = call.Float("epsilon", 1e-3)};
  if (call.Flag("scale", true)) normalize.gamma = call.AddVariable("gamma", shape);
  if (call.Flag("center", true)) normalize.beta = call.AddVariable("beta", shape);
  return normalize;
}

Value AddNormalize(LayerCall& call, const layer::Normalize& normalize, const std::vector<int>& axes,
                   TensorId heeded_mask) {
  Algebra algebra(call);
  const TensorId x = algebra.MoveLast(call.input().tensor, axes);
  const TensorId y = call.AddNode(normalize, {x}, algebra.ShapeOf(x), heeded_mask);
  return {algebra.MoveBack(y, axes), call.input().mask};
}

Value ReadBatchNormalization(LayerCall& call) {
  if (!call.ExpectRank(1, kMaxRank)) return {};
  const Shape shape = call.input_shape();
  const int axis = Algebra(call).Axis("axis", static_cast<int>(shape.size()), -1);
  if (axis + 1 < std::ssize(shape) && call.input().mask != kAbsent) call.Refuse("a mask");
  call.RefuseIfSet("renorm");
  // The first two matter only with renorm, and the last only across devices.
  call.Ignore({"renorm_clipping", "renorm_momentum", "synchronized"});
  const Shape channels = {shape[axis]};
  layer::Normalize normalize = ReadScaleAndCenter(call, channels);
  normalize.kind = call.trainable() ? NormKind::kBatch : NormKind::kFrozen;
  normalize.momentum = call.Float("momentum", 0.99);
  normalize.mean = call.AddVariable("moving_mean", channels, /*learned=*/false);
  normalize.variance = call.AddVariable("moving_variance", channels, /*learned=*/false);
  return AddNormalize(call, normalize, {axis}, call.input().mask);
}

Value ReadLayerNormalization(LayerCall& call) {
  if (!call.ExpectRank(1, kMaxRank)) return {};
  call.RefuseIfSet("rms_scaling");
  const std::vector<int> axes = SortedAxes(call);
  return AddNormalize(call, ReadScaleAndCenter(call, SizesAlong(call.input_shape(), axes)), axes,
                      kAbsent);
}

Value ReadGroupNormalization(LayerCall& call) {
  if (!call.ExpectRank(1, kMaxRank)) return {};
  Algebra algebra(call);
  const Shape shape = call.input_shape();
  const int64_t channels = shape.back();
  if (algebra.Axis("axis", static_cast<int>(shape.size()), -1) + 1 != std::ssize(shape)) {
    call.RefuseOption("axis");
  }
  const int64_t groups = call.Get("groups").integer() == -1 ? channels : call.Positive("groups");
  if (channels % groups != 0) call.RefuseOption("groups");
  const layer::Normalize options = ReadScaleAndCenter(call, {channels});

  // Folding the pixels first, and scaling by whole rows of channels, keeps the runs long.
  const TensorId x = algebra.Reshape(call.input().tensor, {-1, channels});
  const auto group_means = [&](TensorId values) {
    const TensorId grouped = algebra.Reshape(algebra.Mean(values, {0}), {groups, -1});
    const TensorId means = algebra.Repeat(algebra.Mean(grouped, {1}), {1, channels / groups}, true);
    return algebra.Reshape(means, {channels});
  };
  const TensorId centered = algebra.Add(x, group_means(x), -1);
  const TensorId variance = group_means(algebra.Multiply(centered, centered));
  const TensorId deviation = algebra.Sqrt(algebra.Affine(variance, 1, options.epsilon));
  const TensorId gamma =
      options.gamma == kAbsent ? algebra.Fill(1) : algebra.OfVariable(options.gamma);
  TensorId y = algebra.Multiply(centered, algebra.Divide(gamma, deviation));
  if (options.beta != kAbsent) y = algebra.Add(y, algebra.OfVariable(options.beta));
  return {algebra.Reshape(y, shape), call.input().mask};
}

Value ReadUnitNormalization(LayerCall& call) {
  if (!call.ExpectRank(1, kMaxRank)) return {};
  return {Algebra(call).UnitNorm(call.input().tensor, SortedAxes(call), 1e-12f), call.input().mask};
}

Value ReadRmsNormalization(LayerCall& call) {
  if (!call.ExpectRank(1, kMaxRank)) return {};
  Algebra algebra(call);
  const TensorId x = call.input().tensor;
  const std::vector<int> axes = SortedAxes(call);
  const VariableId scale = call.AddVariable("scale", SizesAlong(call.input_shape(), axes));
  const TensorId square =
      algebra.Affine(algebra.MeanSquare(x, axes), 1, call.Float("epsilon", 1e-6));
  const TensorId unit = algebra.Divide(x, algebra.Sqrt(square));
  return {algebra.Multiply(unit, algebra.OfVariable(scale))};
}

// The file also holds a count of what was adapted to, which is left as it is.
Value ReadNormalization(LayerCall& call) {
  if (!call.ExpectRank(0, kMaxRank)) return {};
  Algebra algebra(call);
  const bool keeps_none = call.Get("axis").items().empty() && !call.Get("axis").number();
  const std::vector<int> axes = keeps_none ? std::vector<int>{} : SortedAxes(call);
  const bool adapted = call.Get("mean").null();
  const auto statistic = [&](std::string_view name) {
    if (!adapted) return LayAlong(call, ConstantOption(call, name), axes);
    const Shape sizes = SizesAlong(call.input_shape(), axes);
    return LayAlong(call, algebra.OfVariable(call.AddVariable(name, sizes, false)), axes);
  };
  const TensorId mean = statistic("mean");
  const TensorId root = algebra.Sqrt(statistic("variance"));
  const TensorId deviation = algebra.Map(MapFunction::kMaximum, {root, algebra.Fill(1e-7f)});
  const TensorId x = call.input().tensor;
  return {call.Flag("invert", false) ? algebra.Add(algebra.Multiply(x, deviation), mean)
                                     : algebra.Divide(algebra.Add(x, mean, -1), deviation),
          call.input().mask};
}

Value ReadRescaling(LayerCall& call) {
  if (!call.ExpectRank(0, kMaxRank)) return {};
  Algebra algebra(call);
  TensorId y = call.input().tensor;
  const auto is_array = [&](std::string_view key) {
    return call.Get(key).is_list() || call.Get(key).is_object();
  };
  if (is_array("scale")) y = algebra.Multiply(y, ConstantOption(call, "scale"));
  y = algebra.Affine(y, is_array("scale") ? 1 : call.Float("scale", 1),
                     is_array("offset") ? 0 : call.Float("offset", 0));
  if (is_array("offset")) y = algebra.Add(y, ConstantOption(call, "offset"));
  return {y, call.input().mask};
}

constexpr LayerReader kNormalizingReaders[] = {
    {"BatchNormalization", ReadBatchNormalization}, {"GroupNormalization", ReadGroupNormalization},
    {"LayerNormalization", ReadLayerNormalization}, {"Normalization", ReadNormalization},
    {"RMSNormalization", ReadRmsNormalization},     {"Rescaling", ReadRescaling},
    {"UnitNormalization", ReadUnitNormalization},
};

}  // namespace

std::span<const LayerReader> NormalizingLayers() { return kNormalizingReaders; }

}  // namespace trainshed::trainer
