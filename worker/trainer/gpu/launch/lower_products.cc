// Matrix products, and what follows them.
#include "worker/trainer/gpu/launch/lower.h"

namespace trainshed::trainer::gpu {

void FinishRows(float* y, int64_t rows, int64_t columns, int64_t stride, const float* bias,
                Activation activation, Steps& steps) {
  if (bias == nullptr && activation.kind == ActivationKind::kLinear) return;
  steps.Launch(ActivateKernel{.count = rows * columns,
                              .columns = columns,
                              .stride = stride,
                              .x = y,
                              .bias = bias,
                              .y = y,
                              .activation = activation});
}

void Lower(const Gemm& op, Steps& steps) {
  steps.Multiply({.a = {steps.At(op.a), op.lda, op.transpose_a},
                  .b = {steps.At(op.b), op.ldb, op.transpose_b},
                  .c = {steps.At(op.c), op.ldc},
                  .m = op.m,
                  .n = op.n,
                  .k = op.k,
                  .accumulate = op.accumulate,
                  .bfloat16 = op.bfloat16});
  FinishRows(steps.At(op.c), op.m, op.n, op.ldc, steps.At(op.bias), op.activation, steps);
}

void Lower(const ColumnSum& op, Steps& steps) {
  steps.Sum(PlainTerm{.x = steps.At(op.x), .row_stride = op.columns}, op.rows, op.columns,
            {.out = steps.At(op.out), .accumulate = op.accumulate});
}

}  // namespace trainshed::trainer::gpu
