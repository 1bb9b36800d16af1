// Convolution and pooling. A convolution is a product with the unfolded image, which is made a tile
// at a time: no shape of filter lacks an algorithm, and none needs more workspace than a tile.
// Groups are the batches of that product.
#include <optional>

#include "worker/trainer/gpu/launch/lower.h"

namespace trainshed::trainer::gpu {
namespace {

int64_t TapsOf(const Window& w) { return int64_t{w.window_h} * w.window_w * w.channels; }
int64_t InputPixels(const Window& w) { return int64_t{w.height} * w.width; }
int64_t OutputPixels(const Window& w) { return int64_t{w.out_height} * w.out_width; }

bool IsUnpadded(const Axis& axis) {
  return axis.pad == 0 && axis.Input(axis.out_size - 1, axis.taps - 1) < axis.size;
}

// An image that is a stack of long lines, of which each tap reads a whole one, needs no unfolding.
struct Lines {
  Axis axis;
  int64_t length;
};

std::optional<Lines> AsLines(const Window& w) {
  if (!IsUnpadded(Down(w)) || !IsUnpadded(Across(w))) return std::nullopt;
  const Lines lines = w.window_w == w.width ? Lines{Down(w), int64_t{w.width} * w.channels}
                                            : Lines{Across(w), w.channels};
  if ((w.window_w != w.width && w.height != 1) || lines.length < 128) return std::nullopt;
  return lines;
}

// The unfolded image, a tile at a time.
class Tiling {
 public:
  // Tiles have few enough pixels that `extra_columns` more for each would also fit one.
  Tiling(const Window& window, int32_t groups, int64_t images, int64_t extra_columns, Steps& steps)
      : window_(window),
        groups_(groups),
        pixels_(images * OutputPixels(window)),
        taps_(TapsOf(window) / groups) {
    const int64_t room = steps.limits().tile_floats;
    pointwise_ = TapsOf(window) == window.channels && IsUnpadded(Down(window)) &&
                 IsUnpadded(Across(window)) && OutputPixels(window) == InputPixels(window);
    tile_taps_ = pointwise_ ? taps_ : Least(taps_, Greatest(room / 256 / groups, 1));
    const int64_t columns = Greatest(pointwise_ ? 0 : groups * tile_taps_, extra_columns);
    tile_pixels_ = columns == 0 ? pixels_ : Least(pixels_, Greatest(room / columns, 1));
    if (!pointwise_) patches_ = steps.Scratch(tile_pixels_ * groups * tile_taps_);
  }

  // The window is one pixel, so the image is its own unfolding.
  bool pointwise() const { return pointwise_; }
  int64_t tile_pixels() const { return tile_pixels_; }

  template <class Visitor>
  void ForEachTile(const Visitor& visit) const {
    for (int64_t pixel = 0; pixel < pixels_; pixel += tile_pixels_) {
      for (int64_t tap = 0; tap < taps_; tap += tile_taps_) {
        visit(Tile{{pixel, Least(pixel + tile_pixels_, pixels_)},
                   {tap, Least(tap + tile_taps_, taps_)},
                   groups_});
      }
    }
  }

  // Where a tile of `image`, which is x or dx, is or will be unfolded.
  Matrix Patches(const float* image, const Tile& tile) const {
    return {.first = pointwise_ ? image + tile.pixels.first * window_.channels : patches_,
            .row_stride = groups_ * tile.taps.size(),
            .batch_stride = tile.taps.size()};
  }

  // `round` says that the product will be in bfloat16, which saves a pass if it is done here.
  Matrix Unfold(const float* x, const Tile& tile, bool round, Steps& steps) const {
    if (pointwise_) return Patches(x, tile);
    // Shorter lines would outgrow the tile once they were aligned.
    round = round && 2 * tile_taps_ >= kRoundedAlignment;
    steps.Launch(UnfoldKernel{tile.pixels.size() * groups_ * tile.taps.size(), window_, tile, x,
                              patches_, round});
    if (!round) return Patches(x, tile);
    const int64_t pitch = RoundedPitch(tile.taps.size());
    return {
        .first = patches_, .row_stride = groups_ * pitch, .batch_stride = pitch, .rounded = true};
  }

  // Adds the patches to the rows of dx that they were unfolded from.
  void Fold(float* dx, const Tile& tile, Steps& steps) const {
    const auto input_rows = [&](int64_t pixel) {
      const int64_t top = pixel / OutputPixels(window_) * window_.height;
      const Span rows = Down(window_).Inputs(pixel % OutputPixels(window_) / window_.out_width);
      return Span{top + Least(rows.first, window_.height), top + Greatest(rows.end, 0)};
    };
    const Span rows{input_rows(tile.pixels.first).first, input_rows(tile.pixels.end - 1).end};
    const int64_t row = int64_t{window_.width} * window_.channels;
    steps.Launch(FoldKernel{rows.size() * row, rows.first * row, window_, tile, patches_, dx});
  }

 private:
  const Window window_;
  const int32_t groups_;
  const int64_t pixels_;
  const int64_t taps_;  // Of one group.
  bool pointwise_;
  int64_t tile_pixels_, tile_taps_;
  float* patches_ = nullptr;
};

void ConvolveLines(const Convolution& op, const Lines& lines, Steps& steps) {
  const auto& [axis, length] = lines;
  for (int64_t tap = 0; tap < axis.taps; ++tap) {
    steps.Multiply({.a = {.first = steps.At(op.x) + axis.Input(0, tap) * length,
                          .row_stride = axis.stride * length,
                          .batch_stride = axis.size * length},
                    .b = {steps.At(op.kernel) + tap * length * op.filters, op.filters},
                    .c = {.first = steps.At(op.y),
                          .row_stride = op.filters,
                          .batch_stride = axis.out_size * op.filters},
                    .m = axis.out_size,
                    .n = op.filters,
                    .k = length,
                    .accumulate = tap > 0,
                    .batches = op.images,
                    .bfloat16 = op.bfloat16});
  }
}

// Rows of `filters` from `row` on, with a batch for each group's share of them.
template <class Operation>
Matrix ByGroup(const Operation& op, const float* rows, int64_t row) {
  return {.first = rows + row * op.filters,
          .row_stride = op.filters,
          .batch_stride = op.filters / op.groups};
}

Matrix TransposeOf(Matrix matrix) {
  matrix.transposed = true;
  return matrix;
}

template <class Operation>
bool IsDepthwise(const Operation& op) {
  return op.groups > 1 && op.groups == op.window.channels;
}

void ConvolveTiles(const Convolution& op, Steps& steps) {
  const Tiling tiling(op.window, op.groups, op.images, 0, steps);
  const int64_t filters = op.filters / op.groups;
  tiling.ForEachTile([&](const Tile& tile) {
    const bool round = steps.Rounds(op.bfloat16, tile.pixels.size(), filters);
    steps.Multiply({.a = tiling.Unfold(steps.At(op.x), tile, round, steps),
                    .b = ByGroup(op, steps.At(op.kernel), tile.taps.first),
                    .c = ByGroup(op, steps.At(op.y), tile.pixels.first),
                    .m = tile.pixels.size(),
                    .n = filters,
                    .k = tile.taps.size(),
                    .accumulate = tile.taps.first > 0,
                    .batches = op.groups,
                    .bfloat16 = op.bfloat16});
  });
}

Picks PicksOf(const ConvolutionBackward& op, const Steps& steps) {
  return {steps.At(op.dy), steps.At<int32_t>(op.positions), op.picks, op.filters};
}

void ConvolveTilesBackward(const ConvolutionBackward& op, Steps& steps) {
  const bool sparse = op.positions != kNone;
  const Tiling tiling(op.window, op.groups, op.images, sparse ? op.filters : 0, steps);
  const int64_t filters = op.filters / op.groups;
  float* spread = sparse ? steps.Scratch(tiling.tile_pixels() * op.filters) : nullptr;
  float* dx = steps.At(op.dx);
  if (dx != nullptr && !tiling.pointwise() && !op.accumulate_dx) {
    steps.Zero(dx, op.images * InputPixels(op.window) * op.window.channels);
  }
  tiling.ForEachTile([&](const Tile& tile) {
    const int64_t pixels = tile.pixels.size(), taps = tile.taps.size();
    if (sparse && tile.taps.first == 0) {
      steps.Launch(SpreadPicksKernel{pixels * op.filters, tile.pixels.first,
                                     OutputPixels(op.window), PicksOf(op, steps), spread});
    }
    const Matrix dy =
        sparse ? ByGroup(op, spread, 0) : ByGroup(op, steps.At(op.dy), tile.pixels.first);
    if (op.dkernel != kNone) {
      const bool round = steps.Rounds(op.bfloat16, taps, filters);
      steps.Multiply({.a = TransposeOf(tiling.Unfold(steps.At(op.x), tile, round, steps)),
                      .b = dy,
                      .c = ByGroup(op, steps.At(op.dkernel), tile.taps.first),
                      .m = taps,
                      .n = filters,
                      .k = pixels,
                      .accumulate = op.accumulate || tile.pixels.first > 0,
                      .batches = op.groups,
                      .bfloat16 = op.bfloat16});
    }
    if (dx == nullptr) return;
    steps.Multiply({.a = dy,
                    .b = TransposeOf(ByGroup(op, steps.At(op.kernel), tile.taps.first)),
                    .c = tiling.Patches(dx, tile),
                    .m = pixels,
                    .n = taps,
                    .k = filters,
                    .accumulate = tiling.pointwise() && op.accumulate_dx,
                    .batches = op.groups,
                    .bfloat16 = op.bfloat16});
    if (!tiling.pointwise()) tiling.Fold(dx, tile, steps);
  });
}

}  // namespace

void Lower(const Convolution& op, Steps& steps) {
  if (IsDepthwise(op)) return LowerDepthwise(op, steps);
  if (const std::optional<Lines> lines = AsLines(op.window); lines && op.groups == 1) {
    ConvolveLines(op, *lines, steps);
  } else {
    ConvolveTiles(op, steps);
  }
  FinishRows(steps.At(op.y), op.images * OutputPixels(op.window), op.filters, op.filters,
             steps.At(op.bias), op.activation, steps);
}

void Lower(const ConvolutionBackward& op, Steps& steps) {
  if (IsDepthwise(op)) return LowerDepthwise(op, steps);
  if (op.positions == kNone || op.dx != kNone) return ConvolveTilesBackward(op, steps);
  const int64_t taps = TapsOf(op.window);
  steps.Sum(PickedTerm{op.window, PicksOf(op, steps), steps.At(op.x), taps}, op.images * op.picks,
            op.filters * taps,
            {.out = steps.At(op.dkernel), .accumulate = op.accumulate, .transposed_from = taps});
}

void Lower(const Pool& op, Steps& steps) {
  const int64_t outputs = op.images * OutputPixels(op.window) * op.window.channels;
  const Teams teams =
      ColumnTeams(int64_t{op.window.window_h} * op.window.window_w, op.window.channels);
  steps.Launch(PoolKernel{.tasks = PiecesOf(outputs, teams.count()),
                          .outputs = outputs,
                          .teams = teams,
                          .window = op.window,
                          .maximum = op.maximum,
                          .x = steps.At(op.x),
                          .mask = steps.At(op.mask),
                          .y = steps.At(op.y),
                          .positions = steps.At<int32_t>(op.positions)});
}

void Lower(const PoolBackward& op, Steps& steps) {
  const Pool& pool = op.pool;
  const int64_t pixels = InputPixels(pool.window);
  float* mask_sums = nullptr;
  if (pool.mask != kNone) {
    mask_sums = steps.Scratch(pool.images);
    steps.Sum(PlainTerm{.x = steps.At(pool.mask), .row_stride = 1, .column_stride = pixels}, pixels,
              pool.images, {.out = mask_sums});
  }
  steps.Launch(PoolBackwardKernel{.count = pool.images * pixels * pool.window.channels,
                                  .window = pool.window,
                                  .positions = steps.At<int32_t>(pool.positions),
                                  .mask = steps.At(pool.mask),
                                  .mask_sums = mask_sums,
                                  .dy = steps.At(op.dy),
                                  .dx = steps.At(op.dx)});
}

}  // namespace trainshed::trainer::gpu
