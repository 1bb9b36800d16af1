// The sizes that follow from a Window.
#pragma once

#include <cstdint>

#include "worker/trainer/backend/ops.h"

namespace trainshed::trainer::cpu {

inline int64_t InputPixels(const Window& w) { return int64_t{w.height} * w.width; }
inline int64_t OutputPixels(const Window& w) { return int64_t{w.out_height} * w.out_width; }

// From the first tap to the last, padding included.
inline int RowsRead(const Window& w) {
  return (w.out_height - 1) * w.stride_h + (w.window_h - 1) * w.dilation_h + 1;
}
inline int ColumnsRead(const Window& w) {
  return (w.out_width - 1) * w.stride_w + (w.window_w - 1) * w.dilation_w + 1;
}

// The window of the convolution that turns dy into dx, with the kernel's taps in reverse. It needs
// dy's pixels spread out by the stride. Its padding may be negative.
inline Window Mirrored(const Window& w, int32_t filters) {
  return {.height = w.out_height,
          .width = w.out_width,
          .channels = filters,
          .out_height = w.height,
          .out_width = w.width,
          .window_h = w.window_h,
          .window_w = w.window_w,
          .dilation_h = w.dilation_h,
          .dilation_w = w.dilation_w,
          .pad_top = (w.window_h - 1) * w.dilation_h - w.pad_top,
          .pad_left = (w.window_w - 1) * w.dilation_w - w.pad_left};
}

// The same convolution, in the form that runs best. One whose window is as wide as the image slides
// along a sequence, each of whose pixels is a row of the image.
inline Window Simplified(const Window& w) {
  if (w.out_width != 1 || w.window_w != w.width || w.pad_left != 0 || ColumnsRead(w) != w.width) {
    return w;
  }
  return {.width = w.height,
          .channels = w.width * w.channels,
          .out_width = w.out_height,
          .window_w = w.window_h,
          .stride_w = w.stride_h,
          .dilation_w = w.dilation_h,
          .pad_left = w.pad_top};
}

}  // namespace trainshed::trainer::cpu
