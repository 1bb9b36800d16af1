#include <gtest/gtest.h>

#include <cmath>

#include "tests/trainer/cpu/rig.h"
#include "worker/trainer/backend/activation_math.h"

namespace trainshed::trainer {
namespace {

constexpr int64_t kRows = 2001, kColumns = 21, kSize = kRows * kColumns;

void Check(NormKind kind, bool masked, bool scaled, Activation activation = {}, bool adds = false) {
  SCOPED_TRACE(testing::Message() << static_cast<int>(kind) << masked << scaled
                                  << static_cast<int>(activation.kind) << adds);
  Rig rig;
  const bool layer = kind == NormKind::kLayer;
  const int64_t groups = layer ? kRows : kColumns;
  const Normalize op = {.kind = kind,
                        .x = rig.Random(kSize, 4, 6),
                        .y = rig.Output(kSize),
                        .gamma = scaled ? rig.Random(kColumns) : kNone,
                        .beta = scaled ? rig.Random(kColumns) : kNone,
                        .moving_mean = rig.Random(groups),
                        .moving_variance = rig.Random(groups, 1, 2),
                        .statistics = rig.Output(2 * groups),
                        .mask = masked ? rig.Mask(kRows) : kNone,
                        .rows = kRows,
                        .columns = kColumns,
                        .epsilon = 0.01f,
                        .momentum = 0.75f,
                        .activation = activation,
                        .residual = adds ? rig.Random(kSize) : kNone};
  NormalizeBackward back = {
      op, rig.Random(kSize), rig.Output(kSize), rig.Random(kColumns), rig.Random(kColumns), scaled};
  back.normalize.residual = kNone;
  if (!adds) back.normalize.y = kNone;
  if (!adds && !layer && scaled) back.dx = back.dy;
  const Values x = rig.Read(op.x), residual = adds ? rig.Read(op.residual) : Values(kSize);
  Values dy = rig.Read(back.dy), y(kSize);
  const Values gamma = scaled ? rig.Read(op.gamma) : Values(kColumns, 1);
  const Values beta = scaled ? rig.Read(op.beta) : Values(kColumns);
  const Values mask = masked ? rig.Read(op.mask) : Values(kRows, kind != NormKind::kFrozen);
  const auto group = [&](int64_t i) { return layer ? i / kColumns : i % kColumns; };
  const auto sum = [&](const auto& term) {
    Values sums(groups);
    for (int64_t i = 0; i < kSize; ++i) sums[group(i)] += term(i);
    return sums;
  };

  const Values counts = sum([&](int64_t i) { return mask[i / kColumns]; });
  const auto share = [&](int64_t i) { return mask[i / kColumns] / (counts[group(i)] + 1e-9); };
  Values moving_mean = rig.Read(op.moving_mean), moving_variance = rig.Read(op.moving_variance);
  Values mean = moving_mean, variance = moving_variance;
  if (kind != NormKind::kFrozen) {
    mean = sum([&](int64_t i) { return x[i] * share(i); });
    variance = sum([&](int64_t i) { return std::pow(x[i] - mean[group(i)], 2) * share(i); });
  }
  for (int64_t g = 0; kind == NormKind::kBatch && g < groups; ++g) {
    moving_mean[g] += 0.25 * (mean[g] - moving_mean[g]);
    moving_variance[g] += 0.25 * (variance[g] - moving_variance[g]);
  }
  const auto scale = [&](int64_t i) { return 1 / std::sqrt(variance[group(i)] + op.epsilon); };
  const auto normal = [&](int64_t i) { return (x[i] - mean[group(i)]) * scale(i); };
  for (int64_t i = 0; i < kSize; ++i) {
    const auto input =
        static_cast<float>(normal(i) * gamma[i % kColumns] + beta[i % kColumns] + residual[i]);
    y[i] = Apply(activation, input);
    dy[i] *= Slope(activation, SlopeNeedsInput(activation) ? input : Apply(activation, input));
  }
  const auto slope = [&](int64_t i) { return dy[i] * gamma[i % kColumns]; };
  const Values plain = sum(slope), weighted = sum([&](int64_t i) { return slope(i) * normal(i); });
  Values dx(kSize);
  Values dgamma = back.accumulate ? rig.Read(back.dgamma) : Values(kColumns);
  Values dbeta = back.accumulate ? rig.Read(back.dbeta) : Values(kColumns);
  for (int64_t i = 0; i < kSize; ++i) {
    dx[i] = (slope(i) - share(i) * (plain[group(i)] + normal(i) * weighted[group(i)])) * scale(i);
    dgamma[i % kColumns] += dy[i] * normal(i);
    dbeta[i % kColumns] += dy[i];
  }

  rig.Run({Op(op), Op(back)});
  rig.ExpectNear(op.y, y);
  rig.ExpectNear(op.moving_mean, moving_mean);
  rig.ExpectNear(op.moving_variance, moving_variance);
  rig.ExpectNear(back.dx, dx);
  if (adds) rig.ExpectNear(back.dy, dy);
  rig.ExpectNear(back.dgamma, dgamma);
  rig.ExpectNear(back.dbeta, dbeta);
}

TEST(NormalizeTest, OutputsAndGradientsMatchTheDefinition) {
  for (const bool scaled : {false, true}) {
    Check(NormKind::kLayer, false, scaled);
    Check(NormKind::kFrozen, false, scaled);
    Check(NormKind::kBatch, false, scaled);
    Check(NormKind::kBatch, true, scaled);
  }
}

TEST(NormalizeTest, AppliesTheResidualAndTheActivation) {
  using enum ActivationKind;
  for (const NormKind kind : {NormKind::kBatch, NormKind::kFrozen}) {
    for (const ActivationKind activation : {kLinear, kRelu, kRelu6, kLeakyRelu, kSilu, kHardSilu}) {
      Check(kind, activation == kSilu && kind == NormKind::kBatch, true, {activation, 0.2f});
      if (activation <= kRelu) Check(kind, false, true, {activation}, /*adds=*/true);
    }
  }
}

TEST(NormalizeTest, ALargeMeanCostsTheVarianceNoDigits) {
  Rig rig;
  Values x(100'000);
  for (size_t i = 0; i < x.size(); ++i) x[i] = i % 2 == 0 ? 4095.5 : 4096.5;
  const Normalize op = {.kind = NormKind::kBatch,
                        .x = rig.Floats(x),
                        .y = rig.Output(100'000),
                        .statistics = rig.Output(2),
                        .rows = 100'000,
                        .columns = 1};
  rig.Run({Op(op)});
  EXPECT_EQ(rig.Read(op.statistics), (Values{4096, 2}));
}

}  // namespace
}  // namespace trainshed::trainer
