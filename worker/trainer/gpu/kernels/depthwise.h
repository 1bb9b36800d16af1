// Convolution with a group for each channel. It has too few sums for a matrix product to pay, so
// these kernels read the image in place. Neighbouring threads have neighbouring channels, and each
// takes a strip of a row, which spreads the cost of taking its index apart.
#pragma once

#include <cstdint>

#include "worker/trainer/backend/activation_math.h"
#include "worker/trainer/backend/ops.h"
#include "worker/trainer/gpu/kernels/block.h"
#include "worker/trainer/gpu/kernels/windows.h"

namespace trainshed::trainer::gpu {

// Places within one image, or within the kernel, fit in 32 bits.
struct Depthwise {
  Window window;
  int32_t filters, multiplier;

  TRAINSHED_DEVICE int32_t ChannelOf(int32_t filter) const {
    return multiplier == 1 ? filter : filter / multiplier;
  }
  TRAINSHED_DEVICE int64_t InputStart(int64_t image) const {
    return image * window.height * window.width * window.channels;
  }
  TRAINSHED_DEVICE int64_t OutputStart(int64_t image) const {
    return image * window.out_height * window.out_width * filters;
  }
};

TRAINSHED_DEVICE inline bool IsBelow(int32_t index, int32_t size) {
  return static_cast<uint32_t>(index) < static_cast<uint32_t>(size);
}

// Some neighbouring pixels of one row. The last strip of a row may be short.
template <int kPixels>
struct Strip {
  static constexpr int kLength = kPixels;

  TRAINSHED_HOST_DEVICE static int64_t Count(int64_t images, int64_t height, int64_t width) {
    return images * height * PiecesOf(width, kPixels);
  }
  TRAINSHED_DEVICE Strip(int64_t index, int32_t height, int32_t width) {
    const Cell cell = CellOf(index, height, PiecesOf(width, kPixels));
    image = cell.outer;
    row = static_cast<int32_t>(cell.row);
    first = static_cast<int32_t>(cell.column) * kPixels;
    length = width - first < kPixels ? width - first : kPixels;
  }

  int64_t image;
  int32_t row, first, length;
};

// A thread keeps a sum for each of its pixels.
using ShortStrip = Strip<4>;

struct DepthwiseKernel {
  int64_t count;
  Depthwise shape;
  const float* x;
  const float* kernel;
  const float* bias;
  Activation activation;
  float* y;

  TRAINSHED_DEVICE void operator()(int64_t index) const {
    const Window& w = shape.window;
    const Place place = Split(index, shape.filters);
    const ShortStrip strip(place.outer, w.out_height, w.out_width);
    const auto filter = static_cast<int32_t>(place.inner);
    const float* image = x + shape.InputStart(strip.image) + shape.ChannelOf(filter);
    float sums[ShortStrip::kLength] = {};
    for (int32_t i = 0; i < w.window_h; ++i) {
      const int32_t row = strip.row * w.stride_h + i * w.dilation_h - w.pad_top;
      if (!IsBelow(row, w.height)) continue;
      for (int32_t j = 0; j < w.window_w; ++j) {
        const float weight = kernel[(i * w.window_w + j) * shape.filters + filter];
        for (int s = 0; s < ShortStrip::kLength; ++s) {
          if (s >= strip.length) continue;
          const int32_t column = (strip.first + s) * w.stride_w + j * w.dilation_w - w.pad_left;
          if (!IsBelow(column, w.width)) continue;
          sums[s] += weight * image[(row * w.width + column) * w.channels];
        }
      }
    }
    float* out = y + shape.OutputStart(strip.image) + filter;
    const float offset = bias != nullptr ? bias[filter] : 0;
    for (int s = 0; s < ShortStrip::kLength; ++s) {
      if (s >= strip.length) continue;
      out[(strip.row * w.out_width + strip.first + s) * shape.filters] =
          Apply(activation, sums[s] + offset);
    }
  }
};

// Each element of dx gathers from the outputs that read it, so no two threads collide.
struct DepthwiseInputGradientKernel {
  int64_t count;
  Depthwise shape;
  const float* kernel;
  const float* dy;
  float* dx;
  bool accumulate;

  // The output that starts `distance` after the first one, or -1 if none does.
  TRAINSHED_DEVICE static int32_t OutputAt(int32_t distance, int32_t stride, int32_t outputs) {
    const int32_t output = stride <= 2 ? distance >> (stride - 1) : distance / stride;
    return IsBelow(output, outputs) && output * stride == distance ? output : -1;
  }

  TRAINSHED_DEVICE void operator()(int64_t index) const {
    const Window& w = shape.window;
    const Place place = Split(index, w.channels);
    const ShortStrip strip(place.outer, w.height, w.width);
    const auto channel = static_cast<int32_t>(place.inner);
    const float* gradients = dy + shape.OutputStart(strip.image);
    float sums[ShortStrip::kLength] = {};
    for (int32_t filter = channel * shape.multiplier; filter < (channel + 1) * shape.multiplier;
         ++filter) {
      for (int32_t i = 0; i < w.window_h; ++i) {
        const int32_t r =
            OutputAt(strip.row + w.pad_top - i * w.dilation_h, w.stride_h, w.out_height);
        if (r < 0) continue;
        for (int32_t j = 0; j < w.window_w; ++j) {
          const float weight = kernel[(i * w.window_w + j) * shape.filters + filter];
          const int32_t distance = strip.first + w.pad_left - j * w.dilation_w;
          for (int s = 0; s < ShortStrip::kLength; ++s) {
            const int32_t c = OutputAt(distance + s, w.stride_w, w.out_width);
            if (c >= 0)
              sums[s] += weight * gradients[(r * w.out_width + c) * shape.filters + filter];
          }
        }
      }
    }
    float* out = dx + shape.InputStart(strip.image) + channel;
    for (int s = 0; s < ShortStrip::kLength; ++s) {
      if (s >= strip.length) continue;
      Store(&out[(strip.row * w.width + strip.first + s) * w.channels], sums[s], accumulate);
    }
  }
};

// Cuts the output's strips into runs, and gives each run its own sums, in the kernel's shape. A
// team has one filter and kTaps of its taps, so that dy is read once for a window of 3 by 3.
struct DepthwiseWeightGradientKernel {
  using LongStrip = Strip<16>;
  static constexpr int kTaps = 9;

  int64_t tasks, tap_tasks, filter_tasks;
  int64_t strips, run;
  Teams teams;
  Depthwise shape;
  const float* x;
  const float* dy;
  float* out;
  bool accumulate;

  TRAINSHED_DEVICE void operator()(const Block& block, int64_t task) const {
    const Window& w = shape.window;
    const Cell cell = CellOf(task, tap_tasks, filter_tasks);
    const int64_t filter = block.Item(teams, cell.column);
    const int32_t taps = w.window_h * w.window_w;
    const int32_t first_tap = static_cast<int32_t>(cell.row) * kTaps;
    float sums[kTaps] = {};
    if (filter < shape.filters) {
      const Span share{cell.outer * run + block.Member(teams),
                       Least(strips, (cell.outer + 1) * run)};
      AddStrips(share, static_cast<int32_t>(filter), first_tap, sums);
    }
    const bool writes = filter < shape.filters && block.Member(teams) == 0;
    TRAINSHED_UNROLL
    for (int t = 0; t < kTaps; ++t) {
      // The whole block takes the same way here.
      if (first_tap + t >= taps) continue;
      const float sum = block.Sum(teams, sums[t]);
      const int64_t at = (cell.outer * taps + first_tap + t) * shape.filters + filter;
      if (writes) Store(&out[at], sum, accumulate);
    }
  }

  TRAINSHED_DEVICE void AddStrips(Span share, int32_t filter, int32_t first_tap,
                                  float (&sums)[kTaps]) const {
    const Window& w = shape.window;
    const int32_t last_tap = w.window_h * w.window_w - 1;
    int32_t down[kTaps], across[kTaps];
    TRAINSHED_UNROLL
    for (int t = 0; t < kTaps; ++t) {
      // Sums past the last tap are dropped.
      const int32_t tap = first_tap + t < last_tap ? first_tap + t : last_tap;
      down[t] = tap / w.window_w * w.dilation_h - w.pad_top;
      across[t] = tap % w.window_w * w.dilation_w - w.pad_left;
    }
    for (int64_t index = share.first; index < share.end; index += teams.size) {
      const LongStrip strip(index, w.out_height, w.out_width);
      const float* image = x + shape.InputStart(strip.image) + shape.ChannelOf(filter);
      const float* gradients = dy + shape.OutputStart(strip.image) + filter;
      for (int32_t c = strip.first; c < strip.first + strip.length; ++c) {
        const float gradient = gradients[(strip.row * w.out_width + c) * shape.filters];
        TRAINSHED_UNROLL
        for (int t = 0; t < kTaps; ++t) {
          const int32_t row = strip.row * w.stride_h + down[t], column = c * w.stride_w + across[t];
          if (!IsBelow(row, w.height) || !IsBelow(column, w.width)) continue;
          sums[t] += gradient * image[(row * w.width + column) * w.channels];
        }
      }
    }
  }
};

}  // namespace trainshed::trainer::gpu
