#include "worker/trainer/cpu/thin_product.h"

#include <algorithm>

#include "worker/trainer/cpu/blocks.h"
#include "worker/trainer/cpu/vectorized.h"

namespace trainshed::trainer::cpu {
namespace {

// The next two work out some columns of one row of c.

void DotEach(const Gemm& op, const float* a, Rows<const float> b, float* c, Range columns) {
  for (int64_t j = columns.begin; j < columns.end; ++j) {
    float sum = 0;
#pragma omp simd reduction(+ : sum)
    for (int64_t p = 0; p < op.k; ++p) sum += a[p] * b[j][p];
    c[j] = op.accumulate ? c[j] + sum : sum;
  }
}

void AddScaledRows(const Gemm& op, const float* a, Rows<const float> b, float* c, Range columns) {
  for (int64_t p = 0; p < op.k; ++p) {
    const float factor = a[op.transpose_a ? p * op.lda : p];
    // NOLINTNEXTLINE(bugprone-branch-clone): it cannot see into the pragmas.
    if (p == 0 && !op.accumulate) {
#pragma omp simd
      for (int64_t j = columns.begin; j < columns.end; ++j) c[j] = factor * b[p][j];
    } else {
#pragma omp simd
      for (int64_t j = columns.begin; j < columns.end; ++j) c[j] += factor * b[p][j];
    }
  }
}

}  // namespace

bool IsThin(const Gemm& op) {
  const bool vectorizes = (op.transpose_b ? op.k : op.n) >= kLineFloats;
  return op.m * op.n * op.k <= 512 || (vectorizes && (op.m == 1 || op.k == 1));
}

Kernel BuildThin(const Gemm& op) {
  const Split split = Split::Evenly(op.n, 8 * kTaskFloats / (op.m * op.k), 4 * kLineFloats);
  return [op, split](const Frame& frame) {
    const Rows<float> c = {frame.At(op.c), op.ldc};
    const Rows<const float> a = {frame.At(op.a), op.transpose_a ? 1 : op.lda};
    frame.ForEach(split, [&](Range columns) {
      Vectorized([=, b = Rows<const float>{frame.At(op.b), op.ldb}] {
        for (int64_t i = 0; i < op.m; ++i) {
          if (op.transpose_b) {
            DotEach(op, a[i], b, c[i], columns);
          } else {
            AddScaledRows(op, a[i], b, c[i], columns);
          }
        }
      });
      FinishBlock({c.data + columns.begin, c.stride}, op.m, columns.size(),
                  op.bias == kNone ? nullptr : frame.At(op.bias) + columns.begin, op.activation);
    });
  };
}

}  // namespace trainshed::trainer::cpu
