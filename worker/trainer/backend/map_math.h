// The functions of a Map with their slopes, and the weights of a Resample.
#pragma once

#include <cmath>
#include <cstdint>

#include "worker/trainer/backend/ops.h"
#include "worker/trainer/backend/optimizer_math.h"

namespace trainshed::trainer {

// All but the comparisons let a NaN through.
TRAINSHED_HOST_DEVICE inline float Mapped(MapFunction function, float a, float b, float c) {
  switch (function) {
    case MapFunction::kCopy:
      return a;
    case MapFunction::kAdd:
      return a + b;
    case MapFunction::kSubtract:
      return a - b;
    case MapFunction::kMultiply:
      return a * b;
    case MapFunction::kSelect:
      return a != 0 ? b : c;
    case MapFunction::kDivide:
      return a / b;
    case MapFunction::kPower:
      return powf(a, b);
    case MapFunction::kMaximum:
      return a >= b || __builtin_isnan(a) ? a : b;
    case MapFunction::kMinimum:
      return a <= b || __builtin_isnan(a) ? a : b;
    case MapFunction::kPrelu:
      return a < 0 ? a * b : a;
    case MapFunction::kSqrt:
      return sqrtf(a);
    case MapFunction::kLog:
      return logf(a);
    case MapFunction::kLog1p:
      return log1pf(a);
    case MapFunction::kAbs:
      return fabsf(a);
    case MapFunction::kSin:
      return sinf(a);
    case MapFunction::kCos:
      return cosf(a);
    case MapFunction::kEqual:
      return a == b ? 1.0f : 0.0f;
    case MapFunction::kNotEqual:
      return a != b ? 1.0f : 0.0f;
    case MapFunction::kLess:
      return a < b ? 1.0f : 0.0f;
    case MapFunction::kLessEqual:
      return a <= b ? 1.0f : 0.0f;
    case MapFunction::kSign:
      return SignOf(a);
    case MapFunction::kFloor:
      return floorf(a);
    case MapFunction::kTruncate:
      return truncf(a);
  }
  return a;
}

// dy times the slope along a, or else along b, for the functions from kDivide to kCos. A tie goes
// to a, as on TensorFlow.
TRAINSHED_HOST_DEVICE inline float MappedGradient(MapFunction function, bool along_a, float a,
                                                  float b, float dy) {
  switch (function) {
    case MapFunction::kDivide:
      return dy * (along_a ? 1 : -a / b) / b;
    case MapFunction::kPower:
      if (along_a) return b == 0 ? 0 : dy * b * powf(a, b - 1);
      return a > 0 ? dy * powf(a, b) * logf(a) : 0;
    case MapFunction::kMaximum:
      return (a >= b) == along_a ? dy : 0;
    case MapFunction::kMinimum:
      return (a <= b) == along_a ? dy : 0;
    case MapFunction::kPrelu:
      if (along_a) return a < 0 ? dy * b : (a > 0 ? dy : 0);
      return a < 0 ? dy * a : 0;
    case MapFunction::kSqrt:
      return dy * 0.5f / sqrtf(a);
    case MapFunction::kLog:
      return dy / a;
    case MapFunction::kLog1p:
      return dy / (1 + a);
    case MapFunction::kAbs:
      return dy * SignOf(a);
    case MapFunction::kSin:
      return dy * cosf(a);
    case MapFunction::kCos:
      return -dy * sinf(a);
    default:
      return 0;
  }
}

// What a fold starts from.
TRAINSHED_HOST_DEVICE inline float NeutralOf(MapFunction fold) {
  if (fold == MapFunction::kAdd) return 0;
  return fold == MapFunction::kMaximum ? -INFINITY : INFINITY;
}

// A new sample is (1 - share) of the old one at `first`, and `share` of the next.
struct Taps {
  int32_t first;
  float share;
};

// Samples lie at the centers of their cells, and the outermost ones extend to the edges.
TRAINSHED_HOST_DEVICE inline Taps TapsOf(const Resample& op, int32_t sample) {
  const int64_t center = (2 * int64_t{sample} + 1) * op.size, unit = 2 * int64_t{op.new_size};
  if (!op.linear) return {static_cast<int32_t>(center / unit), 0};
  const int64_t place = center < op.new_size ? 0 : center - op.new_size;
  const auto first = static_cast<int32_t>(place / unit);
  if (first >= op.size - 1) return {op.size - 1, 0};
  return {first, static_cast<float>(place % unit) / static_cast<float>(unit)};
}

// Calls visit(position, weight) for each term of the result at `sample`.
template <typename Visit>
TRAINSHED_HOST_DEVICE void ForEachTap(const Resample& op, int32_t sample, Visit&& visit) {
  if (!op.backward) {
    const Taps taps = TapsOf(op, sample);
    visit(taps.first, 1 - taps.share);
    if (taps.share > 0) visit(taps.first + 1, taps.share);
    return;
  }
  const int64_t least = (int64_t{sample} - 1) * op.new_size / op.size - 1;
  for (auto i = static_cast<int32_t>(least < 0 ? 0 : least); i < op.new_size; ++i) {
    const Taps taps = TapsOf(op, i);
    if (taps.first > sample) break;
    if (taps.first == sample) visit(i, 1 - taps.share);
    if (taps.first + 1 == sample && taps.share > 0) visit(i, taps.share);
  }
}

// The row of a table that `x` names as in NumPy, or -1 if there is none.
TRAINSHED_HOST_DEVICE inline int32_t RowNamedBy(float x, int32_t rows) {
  if (!(x > -static_cast<float>(rows) - 1 && x < static_cast<float>(rows))) return -1;
  const auto row = static_cast<int32_t>(x);
  return row < 0 ? row + rows : row;
}

}  // namespace trainshed::trainer
