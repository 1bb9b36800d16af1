// Rounds floats to bfloat16, two to a word. All of it needs MultipliesBfloat16().
#pragma once

#include <cstdint>

#include "worker/trainer/cpu/blocks.h"

namespace trainshed::trainer::cpu {

// to[r][c] holds from[r][2 c] and from[r][2 c + 1]. An odd last column is paired with zero.
void PairColumns(Rows<const float> from, Rows<float> to, int64_t rows, int64_t columns);

// to[r][c] holds from[2 r][c] and from[2 r + 1][c]. An odd last row is paired with zeros, and zeros
// fill each row up to a multiple of kLineFloats.
void PairRows(Rows<const float> from, Rows<float> to, int64_t rows, int64_t columns);

}  // namespace trainshed::trainer::cpu
