// Memory that the next product will need. A product fetches a few bytes of it into the second cache
// at each step of its innermost loop, so that the wait for memory passes while the core multiplies.
#pragma once

#include <algorithm>
#include <cstdint>

#include "worker/trainer/cpu/blocks.h"
#include "worker/trainer/cpu/split.h"

namespace trainshed::trainer::cpu {

class Upcoming {
 public:
  // At step i of `steps`, first + i * pace is fetched.
  struct Stretch {
    const float* first;
    int64_t pace, steps;
  };

  // At most three times. A null block is ignored.
  void Add(Rows<const float> block, int64_t rows, int64_t columns) {
    if (block.data == nullptr) return;
    // Rows that nearly touch are one long row.
    if (block.stride <= columns + kLineFloats) {
      columns += (rows - 1) * block.stride;
      rows = 1;
    }
    blocks_[count_++] = {block, rows, columns};
    floats_ += rows * columns;
  }

  // Sets a pace that is a power of two, and no more than memory can keep up with.
  void SpreadOver(int64_t steps) {
    while ((steps << pace_bits_) < floats_ && (1 << pace_bits_) < kLineFloats) ++pace_bits_;
  }

  // For up to `most` steps. Once all is fetched, it points to `harmless`.
  Stretch Next(int64_t most, const float* harmless) {
    if (count_ == 0) return {harmless, 0, most};
    Pending& block = blocks_[count_ - 1];
    const int64_t left = ((block.columns - column_ - 1) >> pace_bits_) + 1;
    const Stretch stretch = {block.rest.data + column_, 1 << pace_bits_, std::min(most, left)};
    column_ += stretch.steps << pace_bits_;
    if (left <= most) {
      column_ = 0;
      block.rest.data += block.rest.stride;
      if (--block.rows == 0) --count_;
    }
    return stretch;
  }

 private:
  struct Pending {
    Rows<const float> rest;
    int64_t rows, columns;
  };

  Pending blocks_[3] = {};
  int count_ = 0, pace_bits_ = 0;
  int64_t floats_ = 0;
  int64_t column_ = 0;  // The next one, in the last block's first row.
};

}  // namespace trainshed::trainer::cpu
