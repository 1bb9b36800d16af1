// One element of a flipped, rotated, zoomed or shifted image.
#pragma once

#include <cmath>

#include "worker/trainer/backend/ops.h"

namespace trainshed::trainer {

// The pixel that stands in for `index` on an axis of `size`, or -1 for the fill value.
TRAINSHED_HOST_DEVICE inline int FoldIndex(FillMode mode, int index, int size) {
  if (index >= 0 && index < size) return index;
  if (mode == FillMode::kConstant) return -1;
  if (mode == FillMode::kNearest) return index < 0 ? 0 : size - 1;
  const int period = 2 * size;
  const int folded = (index % period + period) % period;
  return folded < size ? folded : period - 1 - folded;
}

TRAINSHED_HOST_DEVICE inline float PixelAt(const Warp& op, const float* image, int row, int column,
                                           int channel) {
  row = FoldIndex(op.fill_mode, row, op.height);
  column = FoldIndex(op.fill_mode, column, op.width);
  if (row < 0 || column < 0) return op.fill_value;
  return image[(int64_t{row} * op.width + column) * op.channels + channel];
}

// What all the pixels of one image share. With x and y measured from the center, a pixel comes from
// column xx * x + xy * y + right, and row yx * x + yy * y + down.
struct Turn {
  bool flip;
  float xx, xy, yx, yy;
  float right = 0, down = 0;
};

TRAINSHED_HOST_DEVICE inline Turn TurnOf(float draw) {
  return {draw <= 0.5f, cosf(draw), -sinf(draw), sinf(draw), cosf(draw)};
}

TRAINSHED_HOST_DEVICE inline Turn TurnOf(const Warp& op, const float* draws, int64_t image) {
  if (op.motion == Motion::kRotate) return TurnOf(draws[image]);
  const float y = op.lows[0] + draws[2 * image] * (op.highs[0] - op.lows[0]);
  const float x =
      op.keep_aspect ? y : op.lows[1] + draws[2 * image + 1] * (op.highs[1] - op.lows[1]);
  return op.motion == Motion::kZoom ? Turn{false, x, 0, 0, y} : Turn{false, 1, 0, 0, 1, -x, -y};
}

TRAINSHED_HOST_DEVICE inline float Warped(const Warp& op, const float* image, Turn turn, int row,
                                          int column, int channel) {
  if (op.flip_rows || op.flip_columns) {
    return PixelAt(op, image, turn.flip && op.flip_rows ? op.height - 1 - row : row,
                   turn.flip && op.flip_columns ? op.width - 1 - column : column, channel);
  }
  const float center_x = 0.5f * static_cast<float>(op.width - 1);
  const float center_y = 0.5f * static_cast<float>(op.height - 1);
  const float right = static_cast<float>(column) - center_x;
  const float down = static_cast<float>(row) - center_y;
  const float x = center_x + turn.right + turn.xx * right + turn.xy * down;
  const float y = center_y + turn.down + turn.yx * right + turn.yy * down;
  if (!op.bilinear) {
    return PixelAt(op, image, static_cast<int>(roundf(y)), static_cast<int>(roundf(x)), channel);
  }
  const int left = static_cast<int>(floorf(x));
  const int top = static_cast<int>(floorf(y));
  const float across = x - static_cast<float>(left);
  const float below = y - static_cast<float>(top);
  const float upper = (1 - across) * PixelAt(op, image, top, left, channel) +
                      across * PixelAt(op, image, top, left + 1, channel);
  const float lower = (1 - across) * PixelAt(op, image, top + 1, left, channel) +
                      across * PixelAt(op, image, top + 1, left + 1, channel);
  return (1 - below) * upper + below * lower;
}

}  // namespace trainshed::trainer
