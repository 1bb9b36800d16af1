// Layers that slide a window over images or sequences.
#include <algorithm>
#include <optional>
#include <vector>

#include "absl/strings/str_cat.h"
#include "worker/trainer/model/algebra.h"
#include "worker/trainer/model/layers.h"

namespace trainshed::trainer {
namespace {

enum class Padding { kValid, kSame, kCausal };

// A window's reach along one axis.
struct Axis {
  int32_t size = 1, window = 1, stride = 1, dilation = 1;
  int32_t out = 1, pad = 0;
};

constexpr int64_t kLongestAxis = int64_t{1} << 30;

Window WindowOf(const Axis& down, const Axis& across, int32_t channels) {
  // clang-format off
  return {.height = down.size, .width = across.size, .channels = channels,
          .out_height = down.out, .out_width = across.out,
          .window_h = down.window, .window_w = across.window,
          .stride_h = down.stride, .stride_w = across.stride,
          .dilation_h = down.dilation, .dilation_w = across.dilation,
          .pad_top = down.pad, .pad_left = across.pad};
  // clang-format on
}

// `windows` and the others have one entry for each axis of `shape` but the last.
Window Slide(LayerCall& call, const Shape& shape, Padding padding,
             const std::vector<int32_t>& windows, const std::vector<int32_t>& strides,
             const std::vector<int32_t>& dilations) {
  Axis axes[2];
  for (size_t i = 0; i < windows.size(); ++i) {
    Axis& axis = axes[2 - windows.size() + i];
    axis = {static_cast<int32_t>(shape[i]), windows[i], strides[i], dilations[i]};
    const int64_t reach = int64_t{axis.window - 1} * axis.dilation + 1;
    if (reach + axis.size + axis.stride > kLongestAxis) {
      call.Refuse("so large a window");
    } else if (padding != Padding::kValid) {
      axis.out = (axis.size - 1) / axis.stride + 1;
      const int64_t spill = std::max<int64_t>(0, (axis.out - 1) * axis.stride + reach - axis.size);
      axis.pad = static_cast<int32_t>(padding == Padding::kCausal ? reach - 1 : spill / 2);
    } else if (reach <= axis.size) {
      axis.out = static_cast<int32_t>((axis.size - reach) / axis.stride + 1);
    } else {
      call.Invalid(absl::StrCat("has a window larger than its input, ", FormatShape(shape)));
    }
  }
  return WindowOf(axes[0], axes[1], static_cast<int32_t>(shape.back()));
}

Shape OutputShape(int axes, const Window& window, int64_t channels) {
  if (axes == 1) return {window.out_width, channels};
  return {window.out_height, window.out_width, channels};
}

bool ExpectImages(LayerCall& call, int axes) {
  call.Choice("data_format", {"channels_last"});
  return call.ExpectRank(axes + 1, axes + 1);
}

// The options that every kind of convolution has.
struct Filter {
  Padding padding = Padding::kValid;
  std::vector<int32_t> sizes, strides, dilations;

  Shape KernelShape(int64_t rows, int64_t columns) const {
    Shape shape(sizes.begin(), sizes.end());
    shape.insert(shape.end(), {rows, columns});
    return shape;
  }
};

Filter ReadFilter(LayerCall& call, int axes) {
  Filter filter{static_cast<Padding>(call.Choice("padding", {"valid", "same", "causal"})),
                call.Positives("kernel_size", axes, 0), call.Positives("strides", axes, 1),
                call.Positives("dilation_rate", axes, 1)};
  if (filter.padding == Padding::kCausal && call.class_name() != "Conv1D")
    call.RefuseOption("padding");
  return filter;
}

Window Slide(LayerCall& call, const Filter& filter) {
  return Slide(call, call.input_shape(), filter.padding, filter.sizes, filter.strides,
               filter.dilations);
}

// Ends a layer with `convolution`, its bias and its activation.
template <class Convolution>
Value AddBiased(LayerCall& call, Convolution convolution, TensorId x, const Shape& shape) {
  if (call.Flag("use_bias", true)) convolution.bias = call.AddVariable("bias", {shape.back()});
  return {call.AddActivation(call.AddNode(convolution, {x}, shape))};
}

template <int kAxes>
Value ReadConvolution(LayerCall& call) {
  if (!ExpectImages(call, kAxes)) return {};
  const int32_t filters = call.Positive("filters");
  const int32_t groups = call.Positives("groups", 1, 1)[0];
  const Filter filter = ReadFilter(call, kAxes);
  const Window window = Slide(call, filter);
  if (window.channels % groups != 0 || filters % groups != 0) {
    call.Invalid(absl::StrCat("cannot divide ", window.channels, " channels and ", filters,
                              " filters into ", groups, " groups"));
  }
  const VariableId kernel =
      call.AddVariable("kernel", filter.KernelShape(window.channels / groups, filters));
  return AddBiased(call, layer::Convolution{.window = window, .kernel = kernel, .groups = groups},
                   call.input().tensor, OutputShape(kAxes, window, filters));
}

// Keras's depthwise kernel, [..., channels, multiplier], is in the same order as that of a
// convolution with a group for each channel, [..., 1, channels * multiplier].
template <int kAxes, bool kSeparable>
Value ReadDepthwise(LayerCall& call) {
  if (!ExpectImages(call, kAxes)) return {};
  const int64_t multiplier = call.Positives("depth_multiplier", 1, 1)[0];
  const Filter filter = ReadFilter(call, kAxes);
  const Window window = Slide(call, filter);
  const layer::Convolution depthwise{
      .window = window,
      .kernel =
          call.AddVariable("depthwise_kernel", filter.KernelShape(window.channels, multiplier)),
      .groups = window.channels};
  const Shape shape = OutputShape(kAxes, window, window.channels * multiplier);
  if (!kSeparable) return AddBiased(call, depthwise, call.input().tensor, shape);

  const TensorId x = call.AddNode(depthwise, {call.input().tensor}, shape);
  if (!call.ok()) return {};
  const int32_t filters = call.Positive("filters");
  const std::vector<int32_t> ones(kAxes, 1);
  const layer::Convolution pointwise{
      .window = Slide(call, shape, Padding::kValid, ones, ones, ones),
      .kernel = call.AddVariable("pointwise_kernel",
                                 Filter{.sizes = ones}.KernelShape(shape.back(), filters))};
  return AddBiased(call, pointwise, x, OutputShape(kAxes, window, filters));
}

// The axis of the convolution whose gradient a transposed one is. Given `out`, the size of the
// layer's input, it sets `size`, that of the layer's output, and the padding.
Axis Transpose(LayerCall& call, Axis axis, Padding padding, std::optional<int64_t> extra) {
  const int64_t reach = int64_t{axis.window - 1} * axis.dilation + 1;
  const int64_t last_start = int64_t{axis.out - 1} * axis.stride;
  int64_t size = last_start;
  if (padding == Padding::kValid) {
    size += extra ? reach + *extra : std::max<int64_t>(reach, axis.stride);
  } else {
    size += extra ? reach % 2 + *extra : axis.stride;
  }
  if (std::max(reach, size) > kLongestAxis || reach + size + axis.stride > kLongestAxis) {
    call.Refuse("so large a window");
    return axis;
  }
  axis.size = static_cast<int32_t>(size);
  axis.pad = static_cast<int32_t>(std::max<int64_t>(0, last_start + reach - size) / 2);
  return axis;
}

std::optional<int64_t> ReadOutputPadding(LayerCall& call, int axes, int axis, int32_t stride) {
  const Json value = call.Get("output_padding");
  if (value.null()) return std::nullopt;
  const std::vector<Json> items = value.is_list() ? value.items() : std::vector(axes, value);
  const int64_t extra = std::ssize(items) == axes ? items[axis].integer().value_or(-1) : -1;
  if (extra >= 0 && extra < stride) return extra;
  call.Invalid(absl::StrCat("has an output_padding of ", value.Describe(),
                            ", which must be from 0 to below its strides"));
  return std::nullopt;
}

template <int kAxes>
Value ReadTransposedConvolution(LayerCall& call) {
  if (!ExpectImages(call, kAxes)) return {};
  const int32_t filters = call.Positive("filters");
  const Filter filter = ReadFilter(call, kAxes);
  const Shape input = call.input_shape();
  Axis axes[2];
  Shape shape(kAxes + 1, filters);
  for (int i = 0; i < kAxes; ++i) {
    Axis& axis = axes[2 - kAxes + i];
    axis = {1, filter.sizes[i], filter.strides[i], filter.dilations[i],
            static_cast<int32_t>(input[i])};
    axis = Transpose(call, axis, filter.padding, ReadOutputPadding(call, kAxes, i, axis.stride));
    shape[i] = axis.size;
  }
  const layer::TransposedConvolution transposed{
      .window = WindowOf(axes[0], axes[1], filters),
      .kernel = call.AddVariable("kernel", filter.KernelShape(filters, input.back()))};
  return AddBiased(call, transposed, call.input().tensor, shape);
}

template <int kAxes, bool kMaximum>
Value ReadPooling(LayerCall& call) {
  if (!ExpectImages(call, kAxes)) return {};
  const std::vector<int32_t> windows = call.Positives("pool_size", kAxes, 2);
  const std::vector<int32_t> strides =
      call.Get("strides").null() ? windows : call.Positives("strides", kAxes, 0);
  const auto padding = static_cast<Padding>(call.Choice("padding", {"valid", "same"}));
  const Window window =
      Slide(call, call.input_shape(), padding, windows, strides, std::vector<int32_t>(kAxes, 1));
  return {call.AddNode(layer::Pool{window, kMaximum}, {call.input().tensor},
                       OutputShape(kAxes, window, window.channels))};
}

// Models use channels_first to pool over the last axes of any tensor.
Value PoolLastAxes(LayerCall& call, int count, bool maximum) {
  if (!call.ExpectRank(count + 1, count + 1)) return {};
  Algebra algebra(call);
  const std::vector<int> axes = count == 1 ? std::vector{1} : std::vector{1, 2};
  const TensorId x = call.input().tensor;
  const TensorId y = maximum ? algebra.Fold(MapFunction::kMaximum, x, axes) : algebra.Mean(x, axes);
  return {call.Flag("keepdims", false) ? y : algebra.DropAxes(y, axes)};
}

template <int kAxes, bool kMaximum>
Value ReadGlobalPooling(LayerCall& call) {
  if (call.Get("data_format").text() == "channels_first" && call.input().mask == kAbsent) {
    return PoolLastAxes(call, kAxes, kMaximum);
  }
  if (!ExpectImages(call, kAxes)) return {};
  std::vector<int32_t> whole(kAxes);
  for (int i = 0; i < kAxes; ++i) whole[i] = static_cast<int32_t>(call.input_shape()[i]);
  const Window window = Slide(call, call.input_shape(), Padding::kValid, whole, whole,
                              std::vector<int32_t>(kAxes, 1));
  const Shape shape = call.Flag("keepdims", false) ? OutputShape(kAxes, window, window.channels)
                                                   : Shape{window.channels};
  // In Keras only this one of the pools heeds a mask.
  const TensorId mask = kAxes == 1 && !kMaximum ? call.input().mask : kAbsent;
  return {call.AddNode(layer::Pool{window, kMaximum}, {call.input().tensor}, shape, mask)};
}

constexpr LayerReader kImageReaders[] = {
    {"AveragePooling1D", ReadPooling<1, false>},
    {"AveragePooling2D", ReadPooling<2, false>},
    {"Conv1D", ReadConvolution<1>},
    {"Conv1DTranspose", ReadTransposedConvolution<1>},
    {"Conv2D", ReadConvolution<2>},
    {"Conv2DTranspose", ReadTransposedConvolution<2>},
    {"DepthwiseConv1D", ReadDepthwise<1, false>},
    {"DepthwiseConv2D", ReadDepthwise<2, false>},
    {"GlobalAveragePooling1D", ReadGlobalPooling<1, false>},
    {"GlobalAveragePooling2D", ReadGlobalPooling<2, false>},
    {"GlobalMaxPooling1D", ReadGlobalPooling<1, true>},
    {"GlobalMaxPooling2D", ReadGlobalPooling<2, true>},
    {"MaxPooling1D", ReadPooling<1, true>},
    {"MaxPooling2D", ReadPooling<2, true>},
    {"SeparableConv1D", ReadDepthwise<1, true>},
    {"SeparableConv2D", ReadDepthwise<2, true>},
};

}  // namespace

std::span<const LayerReader> ImageLayers() { return kImageReaders; }

}  // namespace trainshed::trainer
