#include <gtest/gtest.h>

#include <array>
#include <cmath>

#include "tests/trainer/cpu/rig.h"
#include "worker/trainer/cpu/panel_product.h"

namespace trainshed::trainer {
namespace {

void CheckGemm(Gemm op, int64_t gap, bool by_library = false) {
  SCOPED_TRACE(testing::Message() << op.m << " x " << op.n << " x " << op.k << ", transposes "
                                  << op.transpose_a << op.transpose_b << ", gap " << gap);
  Rig rig;
  rig.prefer_library = by_library;
  op.lda = (op.transpose_a ? op.m : op.k) + gap;
  op.ldb = (op.transpose_b ? op.k : op.n) + gap;
  op.ldc = op.n + gap;
  op.a = rig.Random((op.transpose_a ? op.k : op.m) * op.lda, -0.2, 0.2);
  op.b = rig.Random((op.transpose_b ? op.n : op.k) * op.ldb);
  if (op.bfloat16) {
    op.a = rig.Factors((op.transpose_a ? op.k : op.m) * op.lda, true);
    op.b = rig.Factors((op.transpose_b ? op.n : op.k) * op.ldb, true);
  }
  op.c = gap == 0 && !op.accumulate ? rig.Output(op.m * op.ldc) : rig.Random(op.m * op.ldc);
  const bool squashed = op.activation.kind == ActivationKind::kTanh;
  if (squashed) op.bias = rig.Random(op.n);
  const Values a = rig.Read(op.a), b = rig.Read(op.b), bias = rig.Read(op.bias);
  Values c = rig.Read(op.c);
  for (int64_t i = 0; i < op.m; ++i) {
    for (int64_t j = 0; j < op.n; ++j) {
      double sum = op.accumulate ? c[i * op.ldc + j] : 0;
      for (int64_t p = 0; p < op.k; ++p) {
        sum += a[op.transpose_a ? p * op.lda + i : i * op.lda + p] *
               b[op.transpose_b ? j * op.ldb + p : p * op.ldb + j];
      }
      c[i * op.ldc + j] = squashed ? std::tanh(sum + bias[j]) : sum;
    }
  }
  rig.Run({Op(op)});
  rig.ExpectNear(op.c, c);
}

TEST(GemmTest, MatchesTheDefinition) {
  const std::array<int64_t, 3> shapes[] = {
      {1, 1, 1},      {1, 64, 64},    {64, 64, 1},   {70, 1, 33},    {1, 3, 400},
      {90, 5, 1},     {7, 19, 23},    {531, 21, 9},  {101, 128, 65}, {37, 300, 50},
      {13, 20, 1001}, {67, 131, 700}, {900, 70, 31}, {20, 30, 9001}};
  for (const auto& [m, n, k] : shapes) {
    for (const int64_t gap : {0, 3}) {
      CheckGemm({.m = m, .n = n, .k = k, .activation = {ActivationKind::kTanh}}, gap);
      CheckGemm({.m = m, .n = n, .k = k, .transpose_a = true, .accumulate = gap == 0}, gap);
      CheckGemm({.m = m, .n = n, .k = k, .transpose_b = true, .accumulate = gap != 0}, gap);
      for (const bool by_library : {false, true}) {
        CheckGemm({.m = m, .n = n, .k = k, .activation = {ActivationKind::kTanh}, .bfloat16 = true},
                  gap, by_library);
        CheckGemm({.m = m,
                   .n = n,
                   .k = k,
                   .transpose_a = gap == 0,
                   .transpose_b = gap != 0,
                   .accumulate = true,
                   .bfloat16 = true},
                  gap, by_library);
      }
    }
  }
}

TEST(GemmTest, RoundsToTheNearestBfloat16WhereTheCpuHasIt) {
  Rig rig;
  const double factor = 1 + 0x1p-8 + 0x1p-10, rounded = 1 + 0x1p-7;
  Gemm op = {rig.Floats(Values(256, factor)),
             rig.Floats(Values(256, 1)),
             rig.Output(256),
             kNone,
             16,
             16,
             16,
             16,
             16,
             16};
  op.bfloat16 = true;
  rig.Run({Op(op)});
  EXPECT_EQ(rig.Read(op.c), Values(256, 16 * (cpu::MultipliesBfloat16() ? rounded : factor)));
}

TEST(GemmTest, TreatsDenormalNumbersAsZeroButLeavesTheCallerAlone) {
  Rig rig;
  const Gemm op = {rig.Floats({1e-40}), rig.Floats({1e30}), rig.Output(1), kNone, 1, 1, 1, 1, 1, 1};
  rig.Run({Op(op)});
  EXPECT_EQ(rig.Read(op.c), Values{0});
  EXPECT_GT(rig.Read(op.a)[0], 0);
}

TEST(ColumnSumTest, MatchesTheDefinition) {
  for (const int64_t rows : {1, 7, 5003}) {
    Rig rig;
    const ColumnSum op = {rig.Random(rows * 19), rig.Random(19), rows, 19, rows != 7};
    const Values x = rig.Read(op.x);
    Values sums = op.accumulate ? rig.Read(op.out) : Values(19);
    for (size_t i = 0; i < x.size(); ++i) sums[i % 19] += x[i];
    rig.Run({Op(op)});
    rig.ExpectNear(op.out, sums);
  }
}

}  // namespace
}  // namespace trainshed::trainer
