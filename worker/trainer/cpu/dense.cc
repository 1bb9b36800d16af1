// The kernels of a dense layer.

#include <algorithm>

#include "worker/trainer/cpu/blocked_product.h"
#include "worker/trainer/cpu/blocks.h"
#include "worker/trainer/cpu/kernel.h"
#include "worker/trainer/cpu/thin_product.h"

namespace trainshed::trainer::cpu {

Kernel Build(const Gemm& op, Builder& builder) {
  if (IsThin(op)) return BuildThin(op);
  const BlockedProduct product({.m = op.m,
                                .n = op.n,
                                .k = op.k,
                                .transpose_a = op.transpose_a,
                                .transpose_b = op.transpose_b,
                                .accumulate = op.accumulate,
                                .bfloat16 = op.bfloat16},
                               builder);
  return [op, product](const Frame& frame) {
    const Stored<const float> a = {{frame.At(op.a), op.lda}}, b = {{frame.At(op.b), op.ldb}};
    product.Run(frame, {a, b, frame.At(op.bias), op.activation}, {{frame.At(op.c), op.ldc}});
  };
}

Kernel Build(const ColumnSum& op, Builder& builder) {
  const Split rows = Split::Tasks(op.rows, op.columns, std::clamp<int64_t>(op.rows / 16, 1, 32));
  if (rows.count() == 1) {
    return [op](const Frame& frame) {
      SumRows({frame.At(op.x), op.columns}, frame.At(op.out), op.rows, op.columns, op.accumulate);
    };
  }
  const int64_t stride = RoundUp(op.columns, 2 * kLineFloats);
  const Scratch partial = builder.Shared(rows.count() * stride);
  return [=](const Frame& frame) {
    float* sums = frame.At(partial);
    frame.pool->Run(rows.count(), [&](int64_t piece, int) {
      SumRows({frame.At(op.x) + rows[piece].begin * op.columns, op.columns}, sums + piece * stride,
              rows[piece].size(), op.columns, false);
    });
    SumRows({sums, stride}, frame.At(op.out), rows.count(), op.columns, op.accumulate);
  };
}

}  // namespace trainshed::trainer::cpu
