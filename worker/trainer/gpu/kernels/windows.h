// Kernels for a window that slides over images: pooling, and what surrounds a convolution's
// products.
#pragma once

#include <cstdint>

#include "worker/trainer/backend/ops.h"
#include "worker/trainer/gpu/kernels/bfloat16.h"
#include "worker/trainer/gpu/kernels/block.h"

namespace trainshed::trainer::gpu {

// From `first` up to, and without, `end`.
struct Span {
  int64_t first, end;

  TRAINSHED_HOST_DEVICE int64_t size() const { return end - first; }
  TRAINSHED_HOST_DEVICE bool Has(int64_t index) const { return index >= first && index < end; }
};

// One direction of a window.
struct Axis {
  int64_t size, out_size, taps, stride, dilation, pad;

  // The input that a tap of an output reads. It may be outside the image.
  TRAINSHED_HOST_DEVICE int64_t Input(int64_t output, int64_t tap) const {
    return output * stride + tap * dilation - pad;
  }
  TRAINSHED_DEVICE bool Inside(int64_t input) const { return input >= 0 && input < size; }
  // What of the image lies between an output's first tap and its last.
  TRAINSHED_HOST_DEVICE Span Inputs(int64_t output) const {
    return {Greatest(Input(output, 0), 0), Least(Input(output, taps - 1) + 1, size)};
  }
  // The outputs whose Inputs hold `input`.
  TRAINSHED_DEVICE Span Outputs(int64_t input) const {
    const int64_t lowest = Greatest(input + pad - (taps - 1) * dilation, 0);
    return {Split(lowest + stride - 1, stride).outer,
            Least(Split(input + pad, stride).outer + 1, out_size)};
  }
};

TRAINSHED_HOST_DEVICE inline Axis Down(const Window& w) {
  return {w.height, w.out_height, w.window_h, w.stride_h, w.dilation_h, w.pad_top};
}
TRAINSHED_HOST_DEVICE inline Axis Across(const Window& w) {
  return {w.width, w.out_width, w.window_w, w.stride_w, w.dilation_w, w.pad_left};
}

// An index into [outer, rows, columns], taken apart.
struct Cell {
  int64_t outer, row, column;
};

TRAINSHED_DEVICE inline Cell CellOf(int64_t index, int64_t rows, int64_t columns) {
  const auto [line, column] = Split(index, columns);
  const auto [outer, row] = Split(line, rows);
  return {outer, row, column};
}

// `pixel` is (image, row, column) of the output, and `tap` is (row, column, channel) of the window.
TRAINSHED_DEVICE inline float TapValue(const Window& w, const float* x, Cell pixel, Cell tap) {
  const int64_t row = Down(w).Input(pixel.row, tap.outer);
  const int64_t column = Across(w).Input(pixel.column, tap.row);
  if (!Down(w).Inside(row) || !Across(w).Inside(column)) return 0;
  return x[((pixel.outer * w.height + row) * w.width + column) * w.channels + tap.column];
}

// A piece of the matrix that has a row for each output pixel of each image, and a column for each
// tap of the window and channel of a group. It is stored as [pixels, groups, taps].
struct Tile {
  Span pixels, taps;
  int32_t groups = 1;
};

struct UnfoldKernel {
  int64_t count;
  Window window;
  Tile tile;
  const float* x;
  float* patches;
  // The patches are then bfloat16, with RoundedPitch(taps) for each group.
  bool rounded = false;

  TRAINSHED_DEVICE void operator()(int64_t index) const {
    const auto [line, tap] = Split(index, tile.taps.size());
    const auto [pixel, group] = tile.groups == 1 ? Place{line, 0} : Split(line, tile.groups);
    const int32_t channels = window.channels / tile.groups;
    const float value =
        TapValue(window, x + group * channels,
                 CellOf(tile.pixels.first + pixel, window.out_height, window.out_width),
                 CellOf(tile.taps.first + tap, window.window_w, channels));
    if (rounded) {
      reinterpret_cast<uint16_t*>(patches)[line * RoundedPitch(tile.taps.size()) + tap] =
          ToBfloat16(value);
    } else {
      patches[index] = value;
    }
  }
};

// Each element of dx from `first` on adds what the tile holds for it, so no two threads collide.
struct FoldKernel {
  int64_t count, first;
  Window window;
  Tile tile;
  const float* patches;
  float* dx;

  TRAINSHED_DEVICE void operator()(int64_t index) const {
    const auto [input_pixel, any_channel] = Split(first + index, window.channels);
    const int32_t channels = window.channels / tile.groups;
    const auto [group, channel] = Split(any_channel, channels);
    const auto [image, row, column] = CellOf(input_pixel, window.height, window.width);
    const Axis down = Down(window), across = Across(window);
    const Span out_rows = down.Outputs(row), out_columns = across.Outputs(column);
    float sum = 0;
    for (int64_t r = out_rows.first; r < out_rows.end; ++r) {
      const auto [i, between_rows] = Split(row - down.Input(r, 0), down.dilation);
      if (between_rows != 0) continue;
      for (int64_t c = out_columns.first; c < out_columns.end; ++c) {
        const auto [j, between_columns] = Split(column - across.Input(c, 0), across.dilation);
        const int64_t pixel = (image * window.out_height + r) * window.out_width + c;
        const int64_t tap = (i * window.window_w + j) * channels + channel;
        if (between_columns != 0 || !tile.pixels.Has(pixel) || !tile.taps.Has(tap)) continue;
        const int64_t line = (pixel - tile.pixels.first) * tile.groups + group;
        sum += patches[line * tile.taps.size() + tap - tile.taps.first];
      }
    }
    dx[first + index] += sum;
  }
};

// The gradient of a max-pooled convolution, as ConvolutionBackward describes it.
struct Picks {
  const float* dy;
  const int32_t* positions;
  int64_t picks, filters;
};

// For a SumKernel over [images * picks, filters * taps]: the gradient of the convolution's kernel.
// Neighbouring columns read neighbouring inputs.
struct PickedTerm {
  Window window;
  Picks picked;
  const float* x;
  int64_t taps;
  int64_t filter = 0;
  Cell tap = {};

  TRAINSHED_DEVICE PickedTerm Column(int64_t column) const {
    const auto [its_filter, its_tap] = Split(column, taps);
    return {window, picked, x, taps, its_filter, CellOf(its_tap, window.window_w, window.channels)};
  }
  TRAINSHED_DEVICE float operator()(int64_t row) const {
    const int64_t at = row * picked.filters + filter;
    const auto [r, c] = Split(picked.positions[at], window.out_width);
    return picked.dy[at] * TapValue(window, x, {Split(row, picked.picks).outer, r, c}, tap);
  }
};

// Writes out the picks' gradient in full, for some output pixels.
struct SpreadPicksKernel {
  int64_t count, first_pixel, image_pixels;
  Picks picked;
  float* dense;

  TRAINSHED_DEVICE void operator()(int64_t index) const {
    const auto [pixel, filter] = Split(index, picked.filters);
    const auto [image, position] = Split(first_pixel + pixel, image_pixels);
    float sum = 0;
    for (int64_t pick = 0; pick < picked.picks; ++pick) {
      const int64_t at = (image * picked.picks + pick) * picked.filters + filter;
      if (picked.positions[at] == position) sum += picked.dy[at];
    }
    dense[index] = sum;
  }
};

// A team for each output, so that a large window is shared out.
struct PoolKernel {
  int64_t tasks, outputs;
  Teams teams;
  Window window;
  bool maximum;
  const float* x;
  const float* mask;
  float* y;
  int32_t* positions;

  TRAINSHED_DEVICE void operator()(const Block& block, int64_t task) const {
    const int64_t output = block.Item(teams, task);
    const auto [pixel, channel] = Split(output, window.channels);
    const auto [image, r, c] = CellOf(pixel, window.out_height, window.out_width);
    const Span rows = Down(window).Inputs(r), columns = Across(window).Inputs(c);
    const int64_t taps = output < outputs && rows.size() > 0 ? rows.size() * columns.size() : 0;
    const int64_t image_start = image * window.height * window.width;
    const int member = block.Member(teams);
    Winner best;
    Pair mean;
    for (int64_t tap = member; tap < taps; tap += teams.size) {
      const auto [i, j] = Split(tap, columns.size());
      const int64_t position = (rows.first + i) * window.width + columns.first + j;
      const float value = x[(image_start + position) * window.channels + channel];
      if (maximum) {
        best = best + Winner{value, static_cast<int32_t>(position)};
      } else if (mask == nullptr || mask[image_start + position] != 0) {
        mean = mean + Pair{value, 1};
      }
    }
    if (maximum) {
      best = block.Sum(teams, best);
    } else {
      mean = block.Sum(teams, mean);
    }
    if (output >= outputs || member != 0) return;
    y[output] = maximum ? best.value : mean.first / mean.second;
    if (positions != nullptr) positions[output] = best.position;
  }
};

struct PoolBackwardKernel {
  int64_t count;
  Window window;
  const int32_t* positions;  // Absent for a mean.
  const float* mask;
  const float* mask_sums;  // By image.
  const float* dy;
  float* dx;

  TRAINSHED_DEVICE void operator()(int64_t index) const {
    const auto [pixel, channel] = Split(index, window.channels);
    const auto [image, row, column] = CellOf(pixel, window.height, window.width);
    const Axis down = Down(window), across = Across(window);
    const Span out_rows = down.Outputs(row), out_columns = across.Outputs(column);
    float sum = 0;
    for (int64_t r = out_rows.first; r < out_rows.end; ++r) {
      for (int64_t c = out_columns.first; c < out_columns.end; ++c) {
        const int64_t at =
            ((image * window.out_height + r) * window.out_width + c) * window.channels + channel;
        if (positions != nullptr) {
          if (positions[at] == row * window.width + column) sum += dy[at];
        } else if (mask != nullptr) {
          if (mask[pixel] != 0) sum += dy[at] / mask_sums[image];
        } else {
          sum += dy[at] / static_cast<float>(down.Inputs(r).size() * across.Inputs(c).size());
        }
      }
    }
    dx[index] = sum;
  }
};

}  // namespace trainshed::trainer::gpu
