// A matrix product on the calling thread, for operands that fit its second-level cache. The right
// operand is first packed into panels of columns, which any number of products may then use.
//
// Under `bfloat16` both operands are rounded, and each word of 4 bytes holds two neighbours along
// the depth. It needs MultipliesBfloat16().
#pragma once

#include <cstdint>

#include "worker/trainer/backend/ops.h"
#include "worker/trainer/cpu/blocks.h"
#include "worker/trainer/cpu/split.h"
#include "worker/trainer/cpu/upcoming.h"
#include "worker/trainer/cpu/vectorized.h"

namespace trainshed::trainer::cpu {

// No panel is wider, so the packed columns from any multiple of this are a packed matrix too.
constexpr int64_t kPanelColumns = 64;
// The width of all panels but the last.
int64_t PanelWidth();
// A product works on so many rows at once, and a multiple of it wastes nothing.
constexpr int64_t kStripRows = 6;

// Element [i, j] is stored[i][j], or stored[j][i] if it is transposed.
struct Operand {
  Rows<const float> stored;
  bool transposed = false;
};

constexpr int64_t DepthWords(int64_t depth, bool bfloat16) {
  return bfloat16 ? DivideUp(depth, 2) : depth;
}

constexpr int64_t RightWords(int64_t depth, int64_t columns, bool bfloat16) {
  return DepthWords(depth, bfloat16) * RoundUp(columns, kLineFloats);
}

// Enough for either form of the operand.
constexpr int64_t LeftWords(int64_t rows, int64_t depth, bool bfloat16) {
  return SpreadStride(rows) * SpreadStride(DepthWords(depth, bfloat16));
}

// Packs b[depth, columns] into RightWords. The panels lie one after another, each with its rows
// together, and the last is only as wide as a whole number of vectors must be.
void PackRight(Operand b, int64_t depth, int64_t columns, bool bfloat16, float* packed);

// Copies a[rows, depth] into LeftWords. A product needs that under `bfloat16`. In float32 it only
// helps a transposed operand whose stored rows are far apart.
Operand PackLeft(Operand a, int64_t rows, int64_t depth, bool bfloat16, float* buffer);

// c[rows, columns] = (or +=) a b, then plus the bias, then through a ReLU. No size is 0.
struct PanelProduct {
  Operand a;
  const float* packed_b = nullptr;
  Rows<float> c;
  int64_t rows = 0, columns = 0, depth = 0;
  bool bfloat16 = false;
  bool accumulate = false;
  const float* bias = nullptr;  // Optional: [columns].
  bool relu = false;
  Upcoming* upcoming = nullptr;   // Optional.
  Rows<const float> addend = {};  // Optional: what `accumulate` adds to, in place of c.
};

void Multiply(const PanelProduct& product);

}  // namespace trainshed::trainer::cpu
