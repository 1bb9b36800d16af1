#include "worker/trainer/cpu/panel_product.h"

#include <algorithm>

#include "worker/trainer/cpu/bfloat16.h"
#include "worker/trainer/cpu/lanes.h"

namespace trainshed::trainer::cpu {
namespace {

// The sums of a strip of a panel fill three quarters of the registers.
constexpr int PanelVectors(int lanes) { return lanes == 16 ? 4 : 2; }

using WideFloats = Vectors<16>::Floats;

[[gnu::target("avx512f")]] inline void AddPairProducts(WideFloats& sums, const WideFloats& left,
                                                       const WideFloats& right) {
  asm("vdpbf16ps %2, %1, %0" : "+v"(sums) : "v"(left), "v"(right));
}

// One strip of rows from `row`, times the panel of kVectors that starts at `column`.
template <int kLanes, int64_t kRows, int kVectors, bool kPairs>
void MultiplyStrip(const PanelProduct& p, int64_t words, int64_t row, int64_t column) {
  using L = Lanes<kLanes>;
  using Floats = typename L::Floats;
  const int64_t rows = std::min(kRows, p.rows - row);
  const int64_t down = p.a.transposed ? 1 : p.a.stored.stride;
  const int64_t along = p.a.transposed ? p.a.stored.stride : 1;
  // A short strip repeats its last row.
  const float* a[kRows];
#pragma GCC unroll 6
  for (int64_t i = 0; i < kRows; ++i) {
    a[i] = p.a.stored.data + (row + std::min(i, rows - 1)) * down;
    const float* c = p.c[std::min(row + kRows + i, p.rows - 1)] + column;
#pragma GCC unroll 4
    for (int j = 0; j < kVectors; ++j) __builtin_prefetch(c + j * kLanes, 1);
  }

  Floats sums[kRows][kVectors] = {};
  const float* b = p.packed_b + column * words;
  for (int64_t k = 0, at = 0; k < words;) {
    auto [next, pace, steps] =
        p.upcoming == nullptr ? Upcoming::Stretch{b, 0, words} : p.upcoming->Next(words - k, b);
    for (k += steps; steps > 0; --steps, next += pace) {
      __builtin_prefetch(next, 0, 2);
      Floats right[kVectors], left;
#pragma GCC unroll 4
      for (int j = 0; j < kVectors; ++j) right[j] = L::At(b + j * kLanes);
#pragma GCC unroll 6
      for (int i = 0; i < kRows; ++i) {
        L::Fill(left, a[i] + at);
#pragma GCC unroll 4
        for (int j = 0; j < kVectors; ++j) {
          if constexpr (kPairs) {
            AddPairProducts(sums[i][j], left, right[j]);
          } else {
            sums[i][j] += left * right[j];
          }
        }
      }
      at += along;
      b += kVectors * kLanes;
    }
  }

  // Only a panel's last vector can be short.
  const int64_t last = p.columns - column - int64_t{kVectors - 1} * kLanes;
  const auto for_each_sum = [&](const auto& body) {
#pragma GCC unroll 6
    for (int i = 0; i < kRows; ++i) {
      if (i == rows) break;
#pragma GCC unroll 4
      for (int j = 0; j < kVectors; ++j) {
        body(sums[i][j], row + i, column + int64_t{j} * kLanes, j + 1 < kVectors ? kLanes : last);
      }
    }
  };
  const auto add = [&](Rows<const float> terms) {
    for_each_sum([&](Floats& sum, int64_t r, int64_t c, int64_t count) {
      Floats term;
      L::Load(term, terms[r] + c, count);
      sum += term;
    });
  };
  if (p.accumulate)
    add(p.addend.data != nullptr ? p.addend : Rows<const float>{p.c.data, p.c.stride});
  if (p.bias != nullptr) add({p.bias, 0});
  if (p.relu) {
    for_each_sum([](Floats& sum, int64_t, int64_t, int64_t) { L::ZeroBelow(sum, sum, Floats{}); });
  }
  for_each_sum(
      [&](Floats& sum, int64_t r, int64_t c, int64_t count) { L::Store(p.c[r] + c, sum, count); });
}

template <int kLanes, int64_t kRows, bool kPairs>
void MultiplyRows(const PanelProduct& p, int64_t row) {
  constexpr int kMost = PanelVectors(kLanes);
  const int64_t words = DepthWords(p.depth, kPairs);
  for (int64_t column = 0; column < p.columns; column += int64_t{kMost} * kLanes) {
    const auto vectors = std::min<int64_t>(DivideUp(p.columns - column, kLanes), kMost);
    Specialize<1, 2, 3, 4>(static_cast<int>(vectors), [&](auto count) {
      if constexpr (count <= kMost) {
        MultiplyStrip<kLanes, kRows, decltype(count)::value, kPairs>(p, words, row, column);
      }
    });
  }
}

template <int kLanes, bool kPairs>
void MultiplyStrips(const PanelProduct& p) {
  int64_t row = 0;
  for (; row + 2 < p.rows; row += kStripRows) MultiplyRows<kLanes, kStripRows, kPairs>(p, row);
  if (row < p.rows) MultiplyRows<kLanes, 2, kPairs>(p, row);
}

// For a transposed operand, whose depth runs along the stored rows.
void PackTransposedPanel(Rows<const float> from, int64_t depth, int64_t columns, bool bfloat16,
                         Rows<float> panel) {
  if (columns < panel.stride)
    std::fill_n(panel.data, DepthWords(depth, bfloat16) * panel.stride, 0);
  if (!bfloat16) return TransposeBlock(from, panel, columns, depth);
  constexpr int64_t kWords = 256;
  alignas(64) float pairs[kLineFloats * kWords];
  for (int64_t c = 0; c < columns; c += kLineFloats) {
    for (int64_t k = 0; k < depth; k += 2 * kWords) {
      const int64_t rows = std::min(kLineFloats, columns - c),
                    run = std::min(2 * kWords, depth - k);
      PairColumns({from[c] + k, from.stride}, {pairs, kWords}, rows, run);
      TransposeBlock({pairs, kWords}, {panel[k / 2] + c, panel.stride}, rows, DivideUp(run, 2));
    }
  }
}

}  // namespace

int64_t PanelWidth() { return int64_t{VectorLanes()} * PanelVectors(VectorLanes()); }

void PackRight(Operand b, int64_t depth, int64_t columns, bool bfloat16, float* packed) {
  const int64_t lanes = VectorLanes(), words = DepthWords(depth, bfloat16);
  const Split panels = {columns, PanelWidth()};
  // A few rows at a time go to all the panels, so that memory is read in order.
  const Split runs = {depth, b.transposed ? depth : 8};
  for (int64_t run = 0; run < runs.count(); ++run) {
    const Range rows = runs[run];
    for (int64_t i = 0; i < panels.count(); ++i) {
      const int64_t first = panels[i].begin, count = panels[i].size();
      Rows<float> panel = {packed + first * words, RoundUp(count, lanes)};
      if (b.transposed) {
        PackTransposedPanel({b.stored[first], b.stored.stride}, depth, count, bfloat16, panel);
        continue;
      }
      panel.data = panel[DepthWords(rows.begin, bfloat16)];
      const Rows<const float> from = {b.stored[rows.begin] + first, b.stored.stride};
      if (bfloat16) {
        PairRows(from, panel, rows.size(), count);
        continue;
      }
      Vectorized([=](auto width) {
        for (int64_t r = 0; r < rows.size(); ++r) {
          Lanes<decltype(width)::value>::CopyPadded(from[r], panel[r], count);
        }
      });
    }
  }
}

Operand PackLeft(Operand a, int64_t rows, int64_t depth, bool bfloat16, float* buffer) {
  const Rows<float> to = {buffer, SpreadStride(a.transposed ? rows : DepthWords(depth, bfloat16))};
  if (a.transposed) {
    (bfloat16 ? PairRows : CopyBlock)(a.stored, to, depth, rows);
  } else {
    (bfloat16 ? PairColumns : CopyBlock)(a.stored, to, rows, depth);
  }
  return {{to.data, to.stride}, a.transposed};
}

void Multiply(const PanelProduct& product) {
  if (product.upcoming != nullptr) {
    product.upcoming->SpreadOver(DivideUp(product.rows, kStripRows) *
                                 DivideUp(product.columns, PanelWidth()) *
                                 DepthWords(product.depth, product.bfloat16));
  }
  if (product.bfloat16) {
    return internal::OnAvx512([product] { MultiplyStrips<16, true>(product); });
  }
  Vectorized([product](auto lanes) { MultiplyStrips<decltype(lanes)::value, false>(product); });
}

}  // namespace trainshed::trainer::cpu
