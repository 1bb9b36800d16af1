// The kernels of Map, Resample and ToIndices.
#pragma once

#include <cmath>
#include <cstdint>

#include "worker/trainer/backend/map_math.h"
#include "worker/trainer/gpu/kernels/block.h"

namespace trainshed::trainer::gpu {

// A Map, placed in memory, with its folded axes moved to the end.
struct PlacedMap {
  struct Cursor {
    int64_t out = 0, a = 0, b = 0, c = 0;
  };

  Map op;
  int32_t kept_axes;
  float* out;
  const float* a;
  const float* b;
  const float* c;

  // Moves to the place that `index` counts to, through the axes from `first` up to `end`.
  TRAINSHED_DEVICE Cursor Move(Cursor cursor, int64_t index, int first, int end) const {
    for (int axis = end - 1; axis >= first; --axis) {
      const auto [rest, position] = Split(index, op.extents[axis]);
      index = rest;
      cursor.out += position * op.out.strides[axis];
      cursor.a += position * op.a.strides[axis];
      cursor.b += position * op.b.strides[axis];
      cursor.c += position * op.c.strides[axis];
    }
    return cursor;
  }

  TRAINSHED_DEVICE float ValueAt(Cursor at) const {
    const float x = a != nullptr ? a[at.a] : 0, y = b != nullptr ? b[at.b] : 0;
    const float z = c != nullptr ? c[at.c] : 0;
    if (op.gradient == MapGradient::kNo) return Mapped(op.function, x, y, z);
    return MappedGradient(op.function, op.gradient == MapGradient::kAlongA, x, y, z);
  }
};

struct MapKernel {
  int64_t count;
  PlacedMap map;

  TRAINSHED_DEVICE void operator()(int64_t index) const {
    const PlacedMap::Cursor at = map.Move({}, index, 0, map.kept_axes);
    Store(map.out + at.out, map.op.scale * map.ValueAt(at), map.op.accumulate);
  }
};

// Gives each element of the output to a team.
struct MapFoldKernel {
  struct Total {
    MapFunction fold;
    float value;

    TRAINSHED_DEVICE Total operator+(Total other) const {
      return {fold, Mapped(fold, value, other.value, 0)};
    }
  };

  int64_t tasks, outputs, terms;
  Teams teams;
  PlacedMap map;

  TRAINSHED_DEVICE void operator()(const Block& block, int64_t task) const {
    const int64_t output = block.Item(teams, task);
    const int member = block.Member(teams);
    const PlacedMap::Cursor at = map.Move({}, output, 0, map.kept_axes);
    Total total{map.op.fold, NeutralOf(map.op.fold)};
    for (int64_t term = member; output < outputs && term < terms; term += teams.size) {
      total =
          total + Total{total.fold, map.ValueAt(map.Move(at, term, map.kept_axes, map.op.rank))};
    }
    total = block.Sum(teams, total);
    if (output < outputs && member == 0) {
      Store(map.out + at.out, map.op.scale * total.value, map.op.accumulate);
    }
  }
};

struct ResampleKernel {
  struct Tally {
    const float* line;
    int64_t inner;
    float sum;

    TRAINSHED_HOST_DEVICE void operator()(int32_t position, float weight) {
      sum += weight * line[position * inner];
    }
  };

  int64_t count;
  Resample op;
  const float* from;
  float* to;

  TRAINSHED_DEVICE void operator()(int64_t index) const {
    const auto [line, column] = Split(index, op.inner);
    const auto [outer, sample] = Split(line, op.backward ? op.size : op.new_size);
    Tally tally{from + outer * (op.backward ? op.new_size : op.size) * op.inner + column, op.inner,
                0};
    ForEachTap(op, static_cast<int32_t>(sample), tally);
    to[index] = tally.sum;
  }
};

struct ToIndicesKernel {
  int64_t count;
  int32_t rows;
  const float* x;
  int32_t* indices;
  float* faults;

  TRAINSHED_DEVICE void operator()(int64_t index) const {
    const int32_t row = RowNamedBy(x[index], rows);
    indices[index] = row < 0 ? 0 : row;
    faults[index] = row < 0 ? NAN : 0;
  }
};

}  // namespace trainshed::trainer::gpu
