// Moves tiles of images to and from the 36 points of Winograd's algorithm.
#pragma once

#include <algorithm>
#include <cstdint>

#include "worker/trainer/backend/ops.h"
#include "worker/trainer/cpu/split.h"
#include "worker/trainer/cpu/winograd_transforms.h"

namespace trainshed::trainer::cpu::winograd {

// The tiles of a batch of images, counted through them all.
struct Tiling {
  explicit Tiling(const Window& w)
      : down(DivideUp(w.out_height, kTile)), across(DivideUp(w.out_width, kTile)) {}
  int64_t per_image() const { return down * across; }

  int64_t down, across;
};

// Images as the tiles see them, from `top` and `left` outside their corner.
template <typename T>
struct TiledImages {
  // Sets where each pixel of a tile's square is, or null outside the image.
  template <int kSize>
  void Find(int64_t tile, T* (&pixels)[kSize][kSize]) const {
    const int64_t image = tile / tiling.per_image();
    const int64_t row = tile / tiling.across % tiling.down * kTile - top;
    const int64_t column = tile % tiling.across * kTile - left;
    for (int64_t i = row; i < row + kSize; ++i) {
      for (int64_t j = column; j < column + kSize; ++j) {
        const bool inside = i >= 0 && i < height && j >= 0 && j < width;
        pixels[i - row][j - column] =
            inside ? data + ((image * height + i) * width + j) * channels : nullptr;
      }
    }
  }

  T* data;
  Tiling tiling;
  int64_t height, width, channels, top = 0, left = 0;
};

inline TiledImages<const float> InputsOf(const float* x, const Window& w) {
  return {x, Tiling(w), w.height, w.width, w.channels, w.pad_top, w.pad_left};
}

// For each point, a matrix of [rows, columns]: either in panels, or in rows with a gap.
struct PointMatrices {
  PointMatrices(int64_t most_rows, int64_t most_columns)
      : point_stride(SpreadStride(most_rows * SpreadStride(most_columns))),
        row_stride(SpreadStride(most_columns)) {}

  int64_t floats() const { return kPoints * point_stride; }

  int64_t point_stride, row_stride;
};

// Where element [row, column] of a matrix of [rows, columns] lies, once it is packed.
template <int kLanes>
int64_t PlaceInPanels(int64_t width, int64_t rows, int64_t columns, int64_t row, int64_t column) {
  const int64_t first = column & -width;
  return first * rows + row * std::min(width, RoundUp(columns - first, kLanes)) + column - first;
}

// Each takes some channels of some tiles to the points: a convolution's inputs as rows, and its
// outputs' gradient as panels.
void TransformInputs(const TiledImages<const float>& images, Range tiles, Range channels,
                     const PointMatrices& matrices, float* out);
void TransformSlopes(const TiledImages<const float>& images, Range tiles, Range channels,
                     const PointMatrices& matrices, float* out);

// What becomes of the sums as they are written.
struct Finish {
  const float* bias;
  bool relu, accumulate;
};

// Takes some filters of some tiles back from the points.
void WriteTiles(const float* sums, const PointMatrices& matrices, Range tiles, Range filters,
                const TiledImages<float>& images, Finish finish);

}  // namespace trainshed::trainer::cpu::winograd
