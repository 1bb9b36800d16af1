// The kernel of Map. It works on tiles of the last two axes, which fit the fastest cache. An
// operand whose tile is not one run in memory is first gathered into one, so that each function
// needs only one loop, however its operands are strided.

#include <algorithm>
#include <array>
#include <vector>

#include "worker/trainer/backend/map_math.h"
#include "worker/trainer/cpu/kernel.h"
#include "worker/trainer/cpu/vectorized.h"

namespace trainshed::trainer::cpu {
namespace {

constexpr int64_t kMapTileFloats = 1024;

// For out, a, b and c.
using MapOffsets = std::array<int64_t, 4>;

struct MapTile {
  MapOffsets at = {};
  int64_t rows = 1, columns = 1;
};

// A loop over an outer axis, or over the tiles along one of the last two.
struct MapLoop {
  Split split;
  int64_t count = 1;
  MapOffsets strides = {};
  int64_t MapTile::* side = nullptr;
};

struct MapPlan {
  explicit MapPlan(const Map& map);

  Map op;
  std::vector<MapLoop> kept, folded;  // The innermost first.
  int64_t kept_tiles = 1, folded_tiles = 1;
  MapTile whole;
  MapOffsets down = {}, across = {};
  bool folds = false;
};

MapPlan::MapPlan(const Map& map) : op(map) {
  const int last = op.rank - 1;
  whole.columns = Split::Evenly(op.extents[last], kMapTileFloats, kLineFloats).size;
  if (whole.columns == op.extents[last]) {
    whole.rows = Split::Evenly(op.extents[last - 1], kMapTileFloats / whole.columns).size;
  }
  for (int axis = last; axis >= 0; --axis) {
    MapLoop loop{.strides = {op.out.strides[axis], op.a.strides[axis], op.b.strides[axis],
                             op.c.strides[axis]}};
    if (axis == last) across = loop.strides, loop.side = &MapTile::columns;
    if (axis == last - 1) down = loop.strides, loop.side = &MapTile::rows;
    loop.split = {op.extents[axis], loop.side == nullptr ? 1 : whole.*loop.side};
    loop.count = loop.split.count();
    const bool fold = loop.strides[0] == 0 && op.extents[axis] > 1;
    folds |= fold;
    (fold ? folded_tiles : kept_tiles) *= loop.count;
    if (loop.count > 1) (fold ? folded : kept).push_back(loop);
  }
}

MapTile MoveTile(MapTile tile, const std::vector<MapLoop>& loops, int64_t index) {
  for (const MapLoop& loop : loops) {
    const Range range = loop.split[index % loop.count];
    index /= loop.count;
    for (int k = 0; k < 4; ++k) tile.at[k] += range.begin * loop.strides[k];
    if (loop.side != nullptr) tile.*loop.side = range.size();
  }
  return tile;
}

bool IsOneRun(const MapTile& tile, int64_t down, int64_t across) {
  return (tile.columns == 1 || across == 1) && (tile.rows == 1 || down == tile.columns);
}

// Gives the tiles of an input as runs. A tile that repeats, as in broadcasting, is gathered once.
class TileReader {
 public:
  const float* Read(const float* first, const MapTile& tile, int64_t down, int64_t across) {
    if (IsOneRun(tile, down, across)) return first;
    if (first == first_ && tile.rows <= rows_ && tile.columns == columns_) return run_;
    first_ = first, rows_ = tile.rows, columns_ = tile.columns;
    for (int64_t r = 0; r < tile.rows; ++r) {
      const float* from = first + r * down;
      float* to = run_ + r * tile.columns;
      if (across == 1) {
#pragma omp simd
        for (int64_t c = 0; c < tile.columns; ++c) to[c] = from[c];
      } else if (across == 0) {
        std::fill_n(to, tile.columns, *from);
      } else {
        for (int64_t c = 0; c < tile.columns; ++c) to[c] = from[c * across];
      }
    }
    return run_;
  }

 private:
  alignas(64) float run_[kMapTileFloats];
  const float* first_ = nullptr;
  int64_t rows_ = 0, columns_ = 0;
};

void MapRun(const Map& op, const float* a, const float* b, const float* c, float* out,
            int64_t count) {
  using enum MapFunction;
  if (op.gradient != MapGradient::kNo) {
    const bool along_a = op.gradient == MapGradient::kAlongA;
    Specialize<kDivide, kPower, kMaximum, kMinimum, kPrelu, kSqrt, kLog, kLog1p, kAbs, kSin, kCos>(
        op.function, [=](auto function) {
#pragma omp simd
          for (int64_t i = 0; i < count; ++i) {
            out[i] = MappedGradient(function, along_a, a[i], b[i], c[i]);
          }
        });
    return;
  }
  Specialize<kCopy, kAdd, kSubtract, kMultiply, kSelect, kDivide, kPower, kMaximum, kMinimum,
             kPrelu, kSqrt, kLog, kLog1p, kAbs, kSin, kCos, kEqual, kNotEqual, kLess, kLessEqual,
             kSign, kFloor, kTruncate>(op.function, [=](auto function) {
#pragma omp simd
    for (int64_t i = 0; i < count; ++i) out[i] = Mapped(function, a[i], b[i], c[i]);
  });
}

void FoldRun(MapFunction fold, const float* values, float* totals, int64_t count) {
  using enum MapFunction;
  Specialize<kAdd, kMaximum, kMinimum>(fold, [=](auto function) {
#pragma omp simd
    for (int64_t i = 0; i < count; ++i) totals[i] = Mapped(function, totals[i], values[i], 0);
  });
}

// Folds a tile along those of its own axes that the output lacks.
void FoldTile(const MapPlan& plan, MapTile& tile, float* totals) {
  const MapFunction fold = plan.op.fold;
  while (plan.down[0] == 0 && tile.rows > 1) {
    const int64_t half = tile.rows / 2;
    tile.rows -= half;
    FoldRun(fold, totals + tile.rows * tile.columns, totals, half * tile.columns);
  }
  if (plan.across[0] != 0) return;
  for (int64_t r = 0; r < tile.rows; ++r) {
    const float* row = totals + r * tile.columns;
    float total = NeutralOf(fold);
    if (fold == MapFunction::kAdd) {
#pragma omp simd reduction(+ : total)
      for (int64_t c = 0; c < tile.columns; ++c) total += row[c];
    } else {
      for (int64_t c = 0; c < tile.columns; ++c) {
        total = fold == MapFunction::kMaximum ? Mapped(MapFunction::kMaximum, total, row[c], 0)
                                              : Mapped(MapFunction::kMinimum, total, row[c], 0);
      }
    }
    totals[r] = total;
  }
  tile.columns = 1;
}

void WriteTile(const MapPlan& plan, MapTile tile, const float* values, float* out) {
  int64_t across = plan.across[0];
  if (IsOneRun(tile, plan.down[0], across))
    tile = {.columns = tile.rows * tile.columns}, across = 1;
  const float scale = plan.op.scale;
  for (int64_t r = 0; r < tile.rows; ++r, values += tile.columns) {
    float* to = out + r * plan.down[0];
    if (across != 1) {
      for (int64_t c = 0; c < tile.columns; ++c) {
        to[c * across] = scale * values[c] + (plan.op.accumulate ? to[c * across] : 0);
      }
      continue;
    }
    Specialize<false, true>(plan.op.accumulate, [=](auto accumulate) {
#pragma omp simd
      for (int64_t c = 0; c < tile.columns; ++c)
        to[c] = scale * values[c] + (accumulate ? to[c] : 0);
    });
  }
}

void MapTiles(const MapPlan& plan, const Frame& frame, Range tiles) {
  alignas(64) static constexpr float kZeros[kMapTileFloats] = {};
  const Map& op = plan.op;
  const float* inputs[] = {frame.At(op.a.at), frame.At(op.b.at), frame.At(op.c.at)};
  TileReader readers[3];
  alignas(64) float values[kMapTileFloats], totals[kMapTileFloats];
  for (int64_t index = tiles.begin; index < tiles.end; ++index) {
    MapTile target = MoveTile(plan.whole, plan.kept, index);
    float* out = frame.At(op.out.at) + target.at[0];
    const bool direct = !plan.folds && !op.accumulate && op.scale == 1 &&
                        IsOneRun(target, plan.down[0], plan.across[0]);
    const float* result = direct ? out : values;
    if (plan.folds) std::fill_n(totals, target.rows * target.columns, NeutralOf(op.fold));
    for (int64_t part = 0; part < plan.folded_tiles; ++part) {
      const MapTile tile = MoveTile(target, plan.folded, part);
      const float* runs[3];
      for (int k = 0; k < 3; ++k) {
        runs[k] = inputs[k] == nullptr ? kZeros
                                       : readers[k].Read(inputs[k] + tile.at[k + 1], tile,
                                                         plan.down[k + 1], plan.across[k + 1]);
      }
      if (op.function == MapFunction::kCopy && !direct) {
        result = runs[0];
      } else {
        MapRun(op, runs[0], runs[1], runs[2], direct ? out : values, tile.rows * tile.columns);
      }
      if (plan.folds) FoldRun(op.fold, result, totals, tile.rows * tile.columns);
    }
    if (plan.folds) FoldTile(plan, target, totals);
    if (!direct) WriteTile(plan, target, plan.folds ? totals : result, out);
  }
}

}  // namespace

Kernel Build(const Map& op, Builder&) {
  return [plan = MapPlan(op)](const Frame& frame) {
    const int64_t floats = plan.folded_tiles * plan.whole.rows * plan.whole.columns;
    frame.ForEach(Split::Tasks(plan.kept_tiles, floats + 64),
                  [&](Range tiles) { Vectorized([&] { MapTiles(plan, frame, tiles); }); });
  };
}

}  // namespace trainshed::trainer::cpu
