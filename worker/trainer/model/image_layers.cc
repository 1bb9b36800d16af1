// Layers that slide a window over images or sequences.
#include <algorithm>

#include "absl/strings/str_cat.h"
#include "worker/trainer/model/layers.h"

namespace trainshed::trainer {
namespace {

enum class Padding { kValid, kSame, kCausal };

// A window's reach along one axis.
struct Axis {
  int32_t size = 1, window = 1, stride = 1, dilation = 1;
  int32_t out = 1, pad = 0;
};

// `windows` and the others have one entry for each axis of the input but the last.
Window Slide(LayerCall& call, Padding padding, const std::vector<int32_t>& windows,
             const std::vector<int32_t>& strides, const std::vector<int32_t>& dilations) {
  const Shape shape = call.input_shape();
  Axis axes[2];
  for (size_t i = 0; i < windows.size(); ++i) {
    Axis& axis = axes[2 - windows.size() + i];
    axis = {static_cast<int32_t>(shape[i]), windows[i], strides[i], dilations[i]};
    const int64_t reach = int64_t{axis.window - 1} * axis.dilation + 1;
    if (reach + axis.size + axis.stride > int64_t{1} << 30) {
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
  const auto& [down, across] = axes;
  // clang-format off
  return {.height = down.size, .width = across.size, .channels = static_cast<int32_t>(shape.back()),
          .out_height = down.out, .out_width = across.out,
          .window_h = down.window, .window_w = across.window,
          .stride_h = down.stride, .stride_w = across.stride,
          .dilation_h = down.dilation, .dilation_w = across.dilation,
          .pad_top = down.pad, .pad_left = across.pad};
  // clang-format on
}

Shape OutputShape(int axes, const Window& window, int64_t channels) {
  if (axes == 1) return {window.out_width, channels};
  return {window.out_height, window.out_width, channels};
}

bool ExpectImages(LayerCall& call, int axes) {
  call.Choice("data_format", {"channels_last"});
  return call.ExpectRank(axes + 1, axes + 1);
}

template <int kAxes>
Value ReadConvolution(LayerCall& call) {
  if (!ExpectImages(call, kAxes)) return {};
  if (call.Number("groups", 1) != 1) call.RefuseOption("groups");
  const int32_t filters = call.Positive("filters");
  const std::vector<int32_t> windows = call.Positives("kernel_size", kAxes, 0);
  const std::vector<int32_t> strides = call.Positives("strides", kAxes, 1);
  const std::vector<int32_t> dilations = call.Positives("dilation_rate", kAxes, 1);
  const auto padding = static_cast<Padding>(call.Choice("padding", {"valid", "same", "causal"}));
  if (padding == Padding::kCausal && kAxes != 1) call.RefuseOption("padding");

  layer::Convolution convolution{.window = Slide(call, padding, windows, strides, dilations)};
  Shape kernel(windows.begin(), windows.end());
  kernel.insert(kernel.end(), {convolution.window.channels, filters});
  convolution.kernel = call.AddVariable("kernel", kernel);
  if (call.Flag("use_bias", true)) convolution.bias = call.AddVariable("bias", {filters});
  return {call.AddActivation(call.AddNode(convolution, {call.input().tensor},
                                          OutputShape(kAxes, convolution.window, filters)))};
}

template <int kAxes, bool kMaximum>
Value ReadPooling(LayerCall& call) {
  if (!ExpectImages(call, kAxes)) return {};
  const std::vector<int32_t> windows = call.Positives("pool_size", kAxes, 2);
  const std::vector<int32_t> strides =
      call.Get("strides").null() ? windows : call.Positives("strides", kAxes, 0);
  const auto padding = static_cast<Padding>(call.Choice("padding", {"valid", "same"}));
  const Window window = Slide(call, padding, windows, strides, std::vector<int32_t>(kAxes, 1));
  return {call.AddNode(layer::Pool{window, kMaximum}, {call.input().tensor},
                       OutputShape(kAxes, window, window.channels))};
}

template <int kAxes, bool kMaximum>
Value ReadGlobalPooling(LayerCall& call) {
  if (!ExpectImages(call, kAxes)) return {};
  std::vector<int32_t> whole(kAxes);
  for (int i = 0; i < kAxes; ++i) whole[i] = static_cast<int32_t>(call.input_shape()[i]);
  const Window window = Slide(call, Padding::kValid, whole, whole, std::vector<int32_t>(kAxes, 1));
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
    {"Conv2D", ReadConvolution<2>},
    {"GlobalAveragePooling1D", ReadGlobalPooling<1, false>},
    {"GlobalAveragePooling2D", ReadGlobalPooling<2, false>},
    {"GlobalMaxPooling1D", ReadGlobalPooling<1, true>},
    {"GlobalMaxPooling2D", ReadGlobalPooling<2, true>},
    {"MaxPooling1D", ReadPooling<1, true>},
    {"MaxPooling2D", ReadPooling<2, true>},
};

}  // namespace

std::span<const LayerReader> ImageLayers() { return kImageReaders; }

}  // namespace trainshed::trainer
