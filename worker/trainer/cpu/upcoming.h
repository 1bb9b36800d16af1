// Memory that the next product will need. A product fetches it into the second cache a few lines at
// a time, so that the wait for memory passes while the core multiplies.
#pragma once

#include <algorithm>
#include <cstdint>
#include <utility>

#include "worker/trainer/cpu/blocks.h"
#include "worker/trainer/cpu/split.h"

namespace trainshed::trainer::cpu {

class Upcoming {
 public:
  // A product calls FetchSome once for so many words of a strip's depth.
  static constexpr int64_t kStepWords = 64;

  // At most three times. A null block is ignored.
  void Add(Rows<const float> block, int64_t rows, int64_t columns) {
    if (block.data == nullptr) return;
    if (block.stride <= columns) columns += (std::exchange(rows, 1) - 1) * block.stride;
    blocks_[count_++] = {block, rows, DivideUp(columns, kLineFloats)};
    lines_ += rows * DivideUp(columns, kLineFloats);
  }

  // More lines at once than the memory can deliver would stall the product.
  void SpreadOver(int64_t steps) { at_once_ = std::min(DivideUp(lines_, steps), kStepWords / 2); }

  void FetchSome() {
    for (int64_t left = at_once_; left > 0 && count_ > 0;) {
      Pending& block = blocks_[count_ - 1];
      const int64_t end = std::min(line_ + left, block.row_lines);
      for (int64_t i = line_; i < end; ++i)
        __builtin_prefetch(block.rest.data + i * kLineFloats, 0, 2);
      left -= end - line_;
      line_ = end;
      if (end < block.row_lines) return;
      line_ = 0;
      block.rest.data += block.rest.stride;
      if (--block.rows == 0) --count_;
    }
  }

 private:
  struct Pending {
    Rows<const float> rest;
    int64_t rows, row_lines;
  };

  Pending blocks_[3] = {};
  int count_ = 0;
  int64_t lines_ = 0, at_once_ = 0;
  int64_t line_ = 0;  // The next one, in the last block's first row.
};

}  // namespace trainshed::trainer::cpu
