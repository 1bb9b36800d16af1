#include "worker/trainer/cpu/blocks.h"

#include <algorithm>
#include <utility>

#include "worker/trainer/backend/activation_math.h"
#include "worker/trainer/cpu/lanes.h"
#include "worker/trainer/cpu/split.h"
#include "worker/trainer/cpu/vectorized.h"

namespace trainshed::trainer::cpu {
namespace {

// Each round interleaves the first half of the rows with the second.
template <int kLanes>
void TransposeSquare(Rows<const float> from, Rows<float> to, int64_t rows, int64_t columns) {
  using L = Lanes<kLanes>;
  typename L::Floats square[kLanes], next[kLanes];
#pragma GCC unroll 16
  for (int i = 0; i < kLanes; ++i)
    L::Load(square[i], from[std::min<int64_t>(i, rows - 1)], columns);
  [&]<int... kIndex>(std::integer_sequence<int, kIndex...>) {
#pragma GCC unroll 4
    for (int round = 1; round < kLanes; round *= 2) {
#pragma GCC unroll 8
      for (int i = 0; i < kLanes / 2; ++i) {
        const auto &low = square[i], &high = square[i + kLanes / 2];
        next[2 * i] = __builtin_shufflevector(low, high, (kIndex / 2 + kIndex % 2 * kLanes)...);
        next[2 * i + 1] =
            __builtin_shufflevector(low, high, ((kLanes + kIndex) / 2 + kIndex % 2 * kLanes)...);
      }
#pragma GCC unroll 16
      for (int i = 0; i < kLanes; ++i) square[i] = next[i];
    }
  }(std::make_integer_sequence<int, kLanes>());
#pragma GCC unroll 16
  for (int i = 0; i < kLanes; ++i) {
    if (i < columns) L::Store(to[i], square[i], rows);
  }
}

}  // namespace

void CopyBlock(Rows<const float> from, Rows<float> to, int64_t rows, int64_t columns) {
  Vectorized([=](auto lanes) {
    for (int64_t r = 0; r < rows; ++r) Lanes<decltype(lanes)::value>::Copy(from[r], to[r], columns);
  });
}

void TransposeBlock(Rows<const float> from, Rows<float> to, int64_t rows, int64_t columns) {
  Vectorized([=](auto lanes) {
    constexpr int kLanes = decltype(lanes)::value;
    for (int64_t r = 0; r < rows; r += kLanes) {
      for (int64_t c = 0; c < columns; c += kLanes) {
        const Rows<const float> in = {from[r] + c, from.stride};
        const Rows<float> out = {to[c] + r, to.stride};
        if (r + kLanes <= rows && c + kLanes <= columns) {
          TransposeSquare<kLanes>(in, out, kLanes, kLanes);
        } else {
          TransposeSquare<kLanes>(in, out, rows - r, columns - c);
        }
      }
    }
  });
}

void FinishBlock(Rows<float> block, int64_t rows, int64_t columns, const float* bias,
                 Activation activation) {
  using enum ActivationKind;
  if (bias == nullptr && activation.kind == kLinear) return;
  Specialize<kLinear, kRelu, kTanh, kSigmoid>(activation.kind, [&](auto kind) {
    Vectorized([=] {
      for (int64_t r = 0; r < rows; ++r) {
        if (bias == nullptr) {  // NOLINT(bugprone-branch-clone): it cannot see into the pragmas.
#pragma omp simd
          for (int64_t c = 0; c < columns; ++c) block[r][c] = Apply({kind}, block[r][c]);
        } else {
#pragma omp simd
          for (int64_t c = 0; c < columns; ++c) block[r][c] = Apply({kind}, block[r][c] + bias[c]);
        }
      }
    });
  });
}

void SumRows(Rows<const float> from, float* sums, int64_t rows, int64_t columns, bool accumulate) {
  Vectorized([=] {
    if (!accumulate) std::fill_n(sums, columns, 0.0f);
    int64_t r = 0;
    for (; r + 4 <= rows; r += 4) {
#pragma omp simd
      for (int64_t c = 0; c < columns; ++c) {
        sums[c] += (from[r][c] + from[r + 1][c]) + (from[r + 2][c] + from[r + 3][c]);
      }
    }
    for (; r < rows; ++r) {
#pragma omp simd
      for (int64_t c = 0; c < columns; ++c) sums[c] += from[r][c];
    }
  });
}

}  // namespace trainshed::trainer::cpu
