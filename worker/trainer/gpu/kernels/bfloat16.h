// Rounding to bfloat16, for the operands of a matrix product.
#pragma once

#include <cstdint>

#include "worker/trainer/gpu/kernels/block.h"

namespace trainshed::trainer::gpu {

// Each row of a rounded matrix starts on 16 bytes, as the libraries' fastest kernels need.
constexpr int64_t kRoundedAlignment = 8;

TRAINSHED_HOST_DEVICE inline int64_t RoundedPitch(int64_t columns) {
  return PiecesOf(columns, kRoundedAlignment) * kRoundedAlignment;
}

// To the nearest, with ties to even. It needs no instruction that an older GPU lacks.
TRAINSHED_DEVICE inline uint16_t ToBfloat16(float value) {
  uint32_t bits = 0;
  __builtin_memcpy(&bits, &value, sizeof bits);
  // The carry could turn a NaN into a number.
  if (__builtin_isnan(value)) return 0x7fc0;
  return static_cast<uint16_t>((bits + 0x7fff + (bits >> 16 & 1)) >> 16);
}

// Copies [batches, rows, columns] to [batches, rows, RoundedPitch(columns)], a Quad to a thread.
struct RoundKernel {
  struct alignas(8) Quad {
    uint16_t values[4];
  };

  int64_t count;
  int64_t rows, columns, row_stride, batch_stride;
  const float* from;
  Quad* to;

  bool operator==(const RoundKernel&) const = default;

  TRAINSHED_DEVICE void operator()(int64_t index) const {
    const auto [line, quad] = Split(index, RoundedPitch(columns) / 4);
    const auto [batch, row] = Split(line, rows);
    const float* values = from + batch * batch_stride + row * row_stride;
    Quad rounded{};
    for (int i = 0; i < 4; ++i) {
      if (4 * quad + i < columns) rounded.values[i] = ToBfloat16(values[4 * quad + i]);
    }
    to[index] = rounded;
  }
};

}  // namespace trainshed::trainer::gpu
