// What a kernel is, and how the threads of a block work together.
//
// A kernel is a struct of plain data, of one of two kinds. The first has a `count`, and its
// operator()(index) is called for each index below it. The second is cooperative: it has `tasks`,
// and its operator()(block, task) is called for each by all the threads of one block.
//
// Nothing here depends on the size of a warp, and there are no atomics: the order of every sum
// follows from the operands' shapes alone, so results repeat bit for bit.
#pragma once

#include <cstdint>

#include "worker/trainer/backend/ops.h"

#if defined(__CUDACC__) || defined(__HIPCC__)
#define TRAINSHED_DEVICE __device__
#else
#define TRAINSHED_DEVICE
#endif

// Before a loop over a thread's own array, which stays in registers only if the loop is unrolled.
#if defined(__CUDA_ARCH__) || defined(__HIP_DEVICE_COMPILE__)
#define TRAINSHED_UNROLL _Pragma("unroll")
#else
#define TRAINSHED_UNROLL
#endif

namespace trainshed::trainer::gpu {

constexpr int kBlockThreads = 256;

template <class Kernel>
concept Cooperative = requires(Kernel kernel) { kernel.tasks; };

TRAINSHED_HOST_DEVICE inline int64_t Least(int64_t a, int64_t b) { return a < b ? a : b; }
TRAINSHED_HOST_DEVICE inline int64_t Greatest(int64_t a, int64_t b) { return a < b ? b : a; }
TRAINSHED_HOST_DEVICE inline int64_t PiecesOf(int64_t all, int64_t piece) {
  return (all + piece - 1) / piece;
}

struct Place {
  int64_t outer, inner;
};

// An index as (index / size, index % size). A GPU divides far faster in 32 bits.
TRAINSHED_DEVICE inline Place Split(int64_t index, int64_t size) {
  const int64_t outer = (index | size) >> 32 == 0
                            ? static_cast<uint32_t>(index) / static_cast<uint32_t>(size)
                            : index / size;
  return {outer, index - outer * size};
}

TRAINSHED_DEVICE inline void Store(float* to, float value, bool accumulate) {
  *to = accumulate ? *to + value : value;
}

// How a block divides into teams, each of which works on one item. Sizes are powers of two.
struct Teams {
  int size = 1;
  // Between the threads of one team. With 1, neighbouring threads share an item, which suits a row.
  // With count(), they have neighbouring items, which suits a column.
  int spacing = 1;

  TRAINSHED_HOST_DEVICE int count() const { return kBlockThreads / size; }
};

// Teams for rows of `length`.
inline Teams RowTeams(int64_t length) {
  int size = 1;
  while (size < kBlockThreads && int64_t{size} * 4 < length) size *= 2;
  return {.size = size, .spacing = 1};
}

// Teams for `columns` columns of `length`.
inline Teams ColumnTeams(int64_t length, int64_t columns) {
  int size = 1;
  // A block keeps 32 columns if there are that many, so that its reads stay contiguous.
  while (size < kBlockThreads && int64_t{size} * 16 < length &&
         kBlockThreads / (2 * size) >= Least(columns, 32)) {
    size *= 2;
  }
  return {.size = size, .spacing = kBlockThreads / size};
}

struct SharedMemory {
  alignas(16) unsigned char bytes[kBlockThreads * 16];
};

// One thread's view of its block. A plug-in defines the functions that are only declared here.
class Block {
 public:
  TRAINSHED_DEVICE explicit Block(SharedMemory& shared) : shared_(shared) {}

  TRAINSHED_DEVICE int thread() const;
  TRAINSHED_DEVICE int Member(Teams teams) const {
    return (thread() / teams.spacing) & (teams.size - 1);
  }
  // The item of this thread's team. In the last task it may be past the end.
  TRAINSHED_DEVICE int64_t Item(Teams teams, int64_t task) const {
    const int team = teams.spacing == 1 ? thread() / teams.size : thread() & (teams.spacing - 1);
    return task * teams.count() + team;
  }

  // Gives each member the sum of the whole team's values. It holds barriers, so every thread of the
  // block must call it, even one whose item is past the end.
  template <class Value>
  TRAINSHED_DEVICE Value Sum(Teams teams, Value value) const {
    static_assert(sizeof(Value) * kBlockThreads <= sizeof(SharedMemory));
    if (teams.size == 1) return value;
    Value* mine = reinterpret_cast<Value*>(shared_.bytes) + thread();
    const int member = Member(teams);
    *mine = value;
    Sync();
    for (int half = teams.size / 2; half > 0; half /= 2) {
      if (member < half) *mine = *mine + mine[half * teams.spacing];
      Sync();
    }
    value = mine[-member * teams.spacing];
    // Or a thread that hurries on to the next reduction would overwrite the result.
    Sync();
    return value;
  }

 private:
  TRAINSHED_DEVICE void Sync() const;

  SharedMemory& shared_;
};

// Two sums for the price of one reduction.
struct Pair {
  float first = 0, second = 0;

  TRAINSHED_DEVICE Pair operator+(Pair other) const {
    return {first + other.first, second + other.second};
  }
};

// The first greatest of some values. A NaN beats any number, so that the loss reports it.
struct Winner {
  static constexpr int32_t kNobody = 0x7fffffff;

  float value = 0;
  int32_t position = kNobody;

  // Adding gives the better of the two, in whichever order they come.
  TRAINSHED_DEVICE Winner operator+(Winner other) const {
    if (position == kNobody) return other;
    if (other.position == kNobody) return *this;
    const bool is_nan = __builtin_isnan(value);
    const bool other_is_nan = __builtin_isnan(other.value);
    if (is_nan != other_is_nan) return is_nan ? *this : other;
    if (is_nan || value == other.value) return position < other.position ? *this : other;
    return value > other.value ? *this : other;
  }
};

// One thread's share of a row: the columns from `first`, in steps of `step`, below `end`.
struct RowShare {
  TRAINSHED_DEVICE RowShare(const Block& block, Teams teams, int64_t task, int64_t rows,
                            int64_t columns)
      : row(block.Item(teams, task)),
        start(row * columns),
        first(block.Member(teams)),
        step(teams.size),
        end(row < rows ? columns : 0) {}

  // True for one thread of each row that exists.
  TRAINSHED_DEVICE bool leads() const { return first == 0 && end > 0; }

  int64_t row, start, first, step, end;
};

TRAINSHED_DEVICE inline Winner RowWinner(const Block& block, Teams teams, const RowShare& share,
                                         const float* values) {
  Winner best;
  for (int64_t c = share.first; c < share.end; c += share.step) {
    best = best + Winner{values[share.start + c], static_cast<int32_t>(c)};
  }
  return block.Sum(teams, best);
}

}  // namespace trainshed::trainer::gpu
