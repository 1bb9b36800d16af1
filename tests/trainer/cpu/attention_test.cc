#include <gtest/gtest.h>

#include <cmath>
#include <numeric>

#include "tests/trainer/cpu/rig.h"

namespace trainshed::trainer {
namespace {

struct AttentionValues {
  Values output, dquery, dkey, dvalue;
};

// Straight from the definition, with all of a query's scores at once. `factors` are the dropout's.
AttentionValues Attend(const AttentionBackward& back, const Rig& rig, const Values& factors) {
  const Attention& op = back.attention;
  const Values query = rig.Read(op.query), key = rig.Read(op.key), value = rig.Read(op.value);
  const Values doutput = rig.Read(back.doutput), pair_mask = rig.Read(op.pair_mask.at);
  const Values query_mask = rig.Read(op.query_mask), key_mask = rig.Read(op.key_masks[1]);
  AttentionValues out = {Values(doutput.size()), Values(query.size()), Values(key.size()),
                         Values(value.size())};
  const auto shows = [](const Values& mask, int64_t at) { return mask.empty() || mask[at] != 0; };
  for (int64_t row = 0; row < op.sequences * op.queries * op.heads; ++row) {
    const int64_t h = row % op.heads, q = row / op.heads % op.queries;
    const int64_t s = row / op.heads / op.queries, pairs = ((s * op.heads + h) * op.queries + q);
    const auto key_row = [&](int64_t k) {
      return (s * op.keys + k) * op.key_heads + h / (op.heads / op.key_heads);
    };
    const auto dot = [&](const Values& a, const Values& b, int64_t k, int64_t size) {
      const auto first = a.begin() + row * size;
      return std::inner_product(first, first + size, b.begin() + key_row(k) * size, 0.0);
    };
    const auto kept = [&](int64_t k) { return factors.empty() ? 1 : factors[pairs * op.keys + k]; };
    Values p(op.keys), dp(op.keys);
    for (int64_t k = 0; k < op.keys; ++k) {
      if (k >= q - op.reach_back && k <= q + op.reach_ahead &&
          shows(query_mask, s * op.queries + q) && shows(key_mask, s * op.keys + k) &&
          shows(pair_mask, pairs * op.keys + k)) {
        p[k] = std::exp(op.scale * dot(query, key, k, op.key_size));
      }
      dp[k] = kept(k) * dot(doutput, value, k, op.value_size);
    }
    const double total = std::accumulate(p.begin(), p.end(), 0.0);
    if (total == 0 && op.blind == BlindQuery::kZeros) continue;
    for (double& each : p) each = total == 0 ? 1 / static_cast<double>(op.keys) : each / total;
    const double slope = total == 0 && op.blind == BlindQuery::kMean ? 0 : op.scale;
    const double mean = std::inner_product(p.begin(), p.end(), dp.begin(), 0.0);
    for (int64_t k = 0; k < op.keys; ++k) {
      for (int64_t c = 0, n = op.value_size; c < n; ++c) {
        out.output[row * n + c] += p[k] * kept(k) * value[key_row(k) * n + c];
        out.dvalue[key_row(k) * n + c] += p[k] * kept(k) * doutput[row * n + c];
      }
      for (int64_t c = 0, n = op.key_size; c < n; ++c) {
        out.dquery[row * n + c] += slope * p[k] * (dp[k] - mean) * key[key_row(k) * n + c];
        out.dkey[key_row(k) * n + c] += slope * p[k] * (dp[k] - mean) * query[row * n + c];
      }
    }
  }
  return out;
}

// The bits of `options` turn on causality, a window, the masks of the inputs, a mask of pairs and
// dropout.
void CheckAttention(int options, int64_t queries, int64_t keys, bool bfloat16 = false) {
  Rig rig;
  Attention op = {.sequences = 2,
                  .queries = queries,
                  .keys = keys,
                  .heads = 2,
                  .key_heads = 1 + options % 5 % 2,
                  .key_size = options % 7 < 3 ? 5 : 16,
                  .value_size = options % 7 < 5 ? 3 : 67,
                  .scale = 0.7f,
                  .reach_back = options & 2 ? 3 : queries,
                  .reach_ahead = options & 1 ? 0 : keys,
                  .blind = static_cast<BlindQuery>(options % 3),
                  .dropout = options & 16 ? 0.25f : 0,
                  .stream = 3,
                  .frames = 1 + options % 11 % 2,
                  .bfloat16 = bfloat16};
  const int64_t query_rows = op.sequences * queries * op.heads;
  const int64_t key_rows = op.sequences * keys * op.key_heads, pairs = query_rows * keys;
  op.query = rig.Random(query_rows * op.key_size);
  op.key = rig.Random(key_rows * op.key_size);
  op.value = rig.Random(key_rows * op.value_size);
  op.output = rig.Output(query_rows * op.value_size);
  op.statistics = rig.Output(2 * query_rows);
  if (options & 4) op.query_mask = rig.Mask(op.sequences * queries);
  if (options & 4) op.key_masks[1] = rig.Mask(op.sequences * keys);
  if (options & 8) op.pair_mask = {rig.Mask(pairs), {pairs / op.sequences, queries * keys, keys}};
  const AttentionBackward back = {
      op, rig.Random(query_rows * op.value_size), rig.Output(query_rows * op.key_size),
      rig.Output(key_rows * op.key_size), rig.Output(key_rows * op.value_size)};
  const int64_t examples = op.sequences / op.frames;
  const Draw draw = {rig.Output(pairs), examples, pairs / examples, op.stream, op.dropout};
  rig.Run({Op(op), Op(back), Op(draw)});

  const AttentionValues wanted = Attend(back, rig, op.dropout > 0 ? rig.Read(draw.out) : Values{});
  const double tolerance = bfloat16 ? 2e-2 : 2e-5;
  rig.ExpectNear(op.output, wanted.output, tolerance);
  rig.ExpectNear(back.dquery, wanted.dquery, tolerance);
  rig.ExpectNear(back.dkey, wanted.dkey, tolerance);
  rig.ExpectNear(back.dvalue, wanted.dvalue, tolerance);
}

TEST(AttentionTest, OutputsAndGradientsMatchTheDefinition) {
  for (int options = 0; options < 32; ++options) {
    SCOPED_TRACE(options);
    CheckAttention(options, 1 + options % 9 * 3, 1 + options % 13 * 2);
  }
}

TEST(AttentionTest, TheSoftmaxRunsOverSeveralBlocks) {
  for (const int options : {0, 1, 2, 3, 5, 7, 8, 21, 31}) {
    SCOPED_TRACE(options);
    CheckAttention(options, options % 4 == 2 ? 300 : 141, options % 4 == 2 ? 130 : 267);
  }
}

TEST(AttentionTest, Bfloat16StaysClose) {
  CheckAttention(0, 7, 9, /*bfloat16=*/true);
  CheckAttention(20, 141, 131, /*bfloat16=*/true);
}

}  // namespace
}  // namespace trainshed::trainer
