// The arithmetic of one element is shared by all backends, and is tested against Keras. These tests
// are of the loops around it, at sizes that need several tasks and end within a vector.

#include <gtest/gtest.h>

#include <algorithm>
#include <cmath>
#include <cstring>
#include <numeric>
#include <set>

#include "tests/trainer/cpu/rig.h"
#include "worker/trainer/backend/optimizer_math.h"
#include "worker/trainer/backend/random_math.h"
#include "worker/trainer/backend/score_math.h"
#include "worker/trainer/backend/warp_math.h"

namespace trainshed::trainer {
namespace {

constexpr int64_t kCount = 40'003;

std::vector<float> Narrow(const Values& values) { return {values.begin(), values.end()}; }
Values Widen(const std::vector<float>& values) { return {values.begin(), values.end()}; }

template <typename T>
Offset Store(Rig& rig, const T& value) {
  std::vector<int32_t> words(sizeof value / 4);
  std::memcpy(words.data(), &value, sizeof value);
  return rig.Integers(words);
}

std::vector<int32_t> Indices(Rig& rig, int64_t count, int limit) {
  std::vector<int32_t> indices(count);
  for (int32_t& index : indices) index = static_cast<int32_t>(rig.random() % limit);
  return indices;
}

TEST(ActivateTest, AppliesEveryKindAndItsSlope) {
  for (int kind = 0; kind <= static_cast<int>(ActivationKind::kHardSilu); ++kind) {
    SCOPED_TRACE(kind);
    Rig rig;
    const Activation activation = {static_cast<ActivationKind>(kind), 0.3f};
    const Activate op = {rig.Random(kCount, -7, 7), rig.Output(kCount), kCount, activation};
    const Offset dy = rig.Random(kCount);
    const ActivateBackward back = {SlopeNeedsInput(activation) ? op.x : op.y, dy, dy, kCount,
                                   activation};
    Values y = rig.Read(op.x), dx = rig.Read(dy);
    rig.Run({Op(op), Op(back)});
    const std::vector<float> values = Narrow(rig.Read(back.value));
    for (int64_t i = 0; i < kCount; ++i) {
      y[i] = Apply(activation, static_cast<float>(y[i]));
      dx[i] *= Slope(activation, values[i]);
    }
    rig.ExpectNear(op.y, y, 2e-6);
    rig.ExpectNear(dy, dx, 2e-6);
  }
}

TEST(SoftmaxTest, OutputAndGradientMatchTheDefinition) {
  Rig rig;
  const Softmax op = {rig.Random(1000 * 37, 195, 200), rig.Output(1000 * 37), 1000, 37};
  const SoftmaxBackward back = {op.y, rig.Random(1000 * 37), rig.Output(1000 * 37), 1000, 37};
  Values y = rig.Read(op.x), dx = rig.Read(back.dy), totals(1000), means(1000);
  for (size_t i = 0; i < y.size(); ++i) totals[i / 37] += y[i] = std::exp(y[i]);
  for (size_t i = 0; i < y.size(); ++i) means[i / 37] += (y[i] /= totals[i / 37]) * dx[i];
  for (size_t i = 0; i < y.size(); ++i) dx[i] = y[i] * (dx[i] - means[i / 37]);
  rig.Run({Op(op), Op(back)});
  rig.ExpectNear(op.y, y, 1e-6);
  rig.ExpectNear(back.dx, dx, 1e-6);
}

TEST(BlendTest, TakesEachInputAbsentConstantOrVarying) {
  for (int options = 0; options < 18; ++options) {
    SCOPED_TRACE(options);
    Rig rig;
    const int64_t last = options % 4 == 0 ? kCount : 37, first = options % 4 == 0 ? 1 : 300;
    const int64_t size = first * 3 * (last + 1);
    const auto input = [&](int kind, int64_t middle) {
      return kind == 0 ? View{} : View{rig.Random(size), {3 * last, middle, kind - 1}};
    };
    const Blend op = {{rig.Random(size), {3 * (last + 1), last + 1, 1}},
                      input(options % 3, last),
                      input(options / 3 % 3, 0),
                      {first, 3, last},
                      0.5f,
                      2,
                      options >= 9};
    const Values a = rig.Read(op.a.at), b = rig.Read(op.b.at);
    Values out = rig.Read(op.out.at);
    for (int64_t n = 0; n < first * 3 * last; ++n) {
      const auto at = [&](const View& view) {
        return n / last / 3 * view.strides[0] + n / last % 3 * view.strides[1] +
               n % last * view.strides[2];
      };
      const double value = 0.5 * (a.empty() ? 1 : a[at(op.a)]) * (b.empty() ? 1 : b[at(op.b)]) + 2;
      out[at(op.out)] = value + (op.accumulate ? out[at(op.out)] : 0);
    }
    rig.Run({Op(op)});
    rig.ExpectNear(op.out.at, out);
  }
}

TEST(MakeMaskTest, MasksRowsThatHoldOnlyTheValue) {
  Rig rig;
  const MakeMask floats = {rig.Floats({2, 2, 2, 0, 1, 2}), rig.Output(3), 3, 2, 2};
  const MakeMask indices = {rig.Integers({7, 0, 1}), rig.Output(3), 3, 1, 0, true};
  rig.Run({Op(floats), Op(indices)});
  EXPECT_EQ(rig.Read(floats.mask), (Values{0, 1, 1}));
  EXPECT_EQ(rig.Read(indices.mask), (Values{1, 0, 1}));
}

TEST(DrawTest, FollowsTheStep) {
  Rig rig;
  rig.step = {.seed = 5, .iteration = 6, .first_example = 7};
  const Draw op = {rig.Output(40 * 1001), 40, 1001, 3, 0.25f};
  Values drawn;
  for (uint32_t i = 0; i < 40 * 1001; ++i) {
    drawn.push_back(Drawn(op, DrawKey(op, rig.step, i / 1001), i % 1001));
  }
  rig.Run({Op(op)});
  rig.ExpectNear(op.out, drawn, 0);
}

TEST(WarpTest, FlipsAndRotates) {
  for (int options = 0; options < 12; ++options) {
    SCOPED_TRACE(options);
    Rig rig;
    const int channels = options % 3 + 1, size = 19 * 21 * channels;
    const Warp op = {rig.Random(20 * size),
                     rig.Output(20 * size),
                     rig.Random(20, -1, 2),
                     20,
                     19,
                     21,
                     channels,
                     options == 8 || options > 9,
                     options > 8,
                     options < 4,
                     static_cast<FillMode>(options % 4),
                     9};
    const std::vector<float> x = Narrow(rig.Read(op.x)), draws = Narrow(rig.Read(op.draws));
    Values y;
    for (int i = 0; i < 20 * size; ++i) {
      y.push_back(Warped(op, &x[i - i % size], TurnOf(draws[i / size]), i / channels / 21 % 19,
                         i / channels % 21, i % channels));
    }
    rig.Run({Op(op)});
    rig.ExpectNear(op.y, y);
  }
}

TEST(CollectTest, PlacesAMicroBatchInItsBatch) {
  Rig rig;
  rig.step.first_example = 1;
  const Collect op = {rig.Integers({1, 2, 3, 4}), rig.Integers(std::vector(9, 0)), 2, 2, 3};
  rig.Run({Op(op)});
  EXPECT_EQ(rig.ReadIntegers(op.to), (std::vector{0, 0, 0, 1, 2, 0, 3, 4, 0}));
}

TEST(EmbeddingTest, GathersRowsAndSumsTheirGradients) {
  constexpr int64_t kRows = 900, kColumns = 37, kLookups = 2000;
  Rig rig;
  const std::vector<int32_t> indices = Indices(rig, kLookups, kRows);
  const Gather gather = {rig.Random(kRows * kColumns), rig.Integers(indices),
                         rig.Output(kLookups * kColumns), kLookups, kColumns};
  const Scatter dense = {rig.Random(kLookups * kColumns),
                         gather.indices,
                         rig.Floats(Values(kRows * kColumns, 1)),
                         kNone,
                         kLookups,
                         kColumns};
  Scatter compact = dense;
  compact.out = rig.Output(kLookups * kColumns);
  compact.distinct = rig.Output(kLookups);
  const Values table = rig.Read(gather.table), dy = rig.Read(dense.dy);
  Values rows, sums = rig.Read(dense.out);
  for (size_t i = 0; i < dy.size(); ++i) {
    rows.push_back(table[indices[i / kColumns] * kColumns + i % kColumns]);
    sums[indices[i / kColumns] * kColumns + i % kColumns] += dy[i];
  }
  rig.Run({Op(gather), Op(dense), Op(compact)});
  rig.ExpectNear(gather.out, rows, 0);
  rig.ExpectNear(dense.out, sums);

  std::set<int32_t> unseen(indices.begin(), indices.end());
  Values expected;
  for (const int32_t index : rig.ReadIntegers(compact.distinct)) {
    ASSERT_TRUE(index == -1 || unseen.erase(index) == 1) << index;
    for (int64_t c = 0; c < kColumns; ++c) {
      expected.push_back(index < 0 ? 0 : sums[index * kColumns + c] - 1);
    }
  }
  EXPECT_TRUE(unseen.empty());
  rig.ExpectNear(compact.out, expected);
}

// The Team of score_math.h, as plain loops.
struct PlainTeam {
  int64_t columns;

  void ForEach(const auto& body) const {
    for (int64_t c = 0; c < columns; ++c) body(c);
  }
  float Sum(const auto& term) const {
    double sum = 0;
    ForEach([&](int64_t c) { sum += term(c); });
    return static_cast<float>(sum);
  }
  int64_t FirstGreatest(const float* row) const {
    return std::max_element(row, row + columns) - row;
  }
  float Greatest(const float* row) const { return row[FirstGreatest(row)]; }
  static void Put(float* row, int64_t column, float value) { row[column] = value; }
};

void CheckScore(ScoreRule rule, int64_t columns, bool trains) {
  SCOPED_TRACE(testing::Message() << static_cast<int>(rule.kind) << " " << columns << rule.labels
                                  << rule.from_logits << rule.clipped << rule.clips_first
                                  << trains);
  constexpr int64_t kRows = 120;
  const int64_t size = kRows * columns;
  Rig rig;
  // The logits are far enough apart for many probabilities to be clipped.
  Score op = {
      .rule = rule,
      .prediction = rule.from_logits ? rig.Random(size, -12, 12) : rig.Random(size, 0.1, 0.9),
      .target = rule.labels ? rig.Integers(Indices(rig, kRows, 3)) : rig.Mask(size),
      .mask = rig.Mask(kRows),
      .weights = rig.Random(kRows / 2, 0.5, 2),
      .tally = Store(rig, Tally{1, 2}),
      .accuracy = rule.labels ? Store(rig, Tally{}) : kNone,
      .rows = kRows,
      .columns = columns,
      .rows_per_weight = 2,
      .factor = 0.5f,
      .ignores = rule.labels,
      .ignored_label = 1};
  if (trains) op.gradient = rule.labels ? op.prediction : rig.Output(size);
  const std::vector<float> prediction = Narrow(rig.Read(op.prediction));
  const std::vector<float> mask = Narrow(rig.Read(op.mask)), weights = Narrow(rig.Read(op.weights));
  const std::vector<int32_t> target = rig.ReadIntegers(op.target);
  std::vector<float> gradient(size);
  const ScoreOperands operands = {prediction.data(), reinterpret_cast<const float*>(target.data()),
                                  mask.data(), weights.data(), gradient.data()};
  Tally expected = {1, 2}, hits;
  for (int64_t index = 0; index < kRows; ++index) {
    const ScoredRow row = RowOf(op, operands, index);
    if (row.masked) continue;
    hits = {hits.sum + Accuracy(rule, row, PlainTeam{columns}), hits.weight + 1};
    if (row.ignored) continue;
    expected.sum += row.weight * ScoreRow(rule, row, PlainTeam{columns});
    expected.weight += 1;
  }
  rig.Run({Op(op)});
  for (const auto& [at, wanted] : {std::pair(op.tally, expected), {op.accuracy, hits}}) {
    if (at == kNone) continue;
    Tally tally;
    std::memcpy(static_cast<void*>(&tally), rig.ReadIntegers(at).data(), sizeof tally);
    EXPECT_NEAR(tally.sum, wanted.sum, 1e-6 * std::abs(wanted.sum));
    EXPECT_EQ(tally.weight, wanted.weight);
  }
  if (trains) rig.ExpectNear(op.gradient, Widen(gradient));
}

TEST(ScoreTest, SumsEveryKindOverTheUnmaskedRows) {
  using enum ScoreKind;
  for (const int64_t columns : {3, 301}) {
    for (const bool trains : {false, true}) {
      for (int kind = 0; kind <= static_cast<int>(trains ? kCrossentropy : kTopK); ++kind) {
        CheckScore({.kind = static_cast<ScoreKind>(kind), .smoothing = 0.1f, .parameter = 0.5f},
                   columns, trains);
      }
      for (const bool clipped : {false, true}) {
        for (const ScoreKind kind : {kBinaryCrossentropy, kCrossentropy}) {
          CheckScore({.kind = kind, .from_logits = true, .clipped = clipped}, columns, trains);
        }
        for (const bool first : {false, true}) {
          CheckScore({kCrossentropy, /*labels=*/true, /*from_logits=*/true, clipped, first},
                     columns, trains);
        }
      }
    }
  }
}

void CheckUpdate(const OptimizerRule& rule, const std::vector<int>& slots, bool sparse) {
  SCOPED_TRACE(testing::Message() << static_cast<int>(rule.kind) << slots.size() << sparse);
  Rig rig;
  rig.step = {.learning_rate = 0.1f, .step_size = 0.2f, .gradient_step = 0.3f, .square_scale = 2};
  const LossTotals totals = {.gradient_scale = 0.5f};
  Update op = {.rule = rule,
               .weights = rig.Random(kCount),
               .totals = Store(rig, totals),
               .sum_squares = rig.Output(1),
               .rows = sparse ? 600 : 1,
               .columns = sparse ? 37 : kCount};
  op.rule.mean_rate = op.rule.square_rate = op.rule.weight_decay = 0.1f;
  op.rule.clip_norm = 20;
  op.gradients = rig.Random(op.rows * op.columns);
  std::vector<int32_t> indices(op.rows);
  for (int32_t r = 0; sparse && r < op.rows; ++r) indices[r] = r % 3 == 0 ? -1 : r * 7 % 1000;
  if (sparse) op.indices = rig.Integers(indices);
  std::vector<float> weights = Narrow(rig.Read(op.weights)), state[3];
  for (std::vector<float>& slot : state) slot.resize(kCount);
  for (const int slot : slots) {
    state[slot] = Narrow(rig.Read(op.slots[slot] = rig.Random(kCount, 0.4, 0.6)));
  }
  const std::vector<float> gradients = Narrow(rig.Read(op.gradients));
  const auto squares = static_cast<float>(
      std::inner_product(gradients.begin(), gradients.end(), gradients.begin(), 0.0));
  for (int64_t i = 0; i < std::ssize(gradients); ++i) {
    const int64_t at = indices[i / op.columns] * op.columns + i % op.columns;
    if (at < 0) continue;
    UpdateWeight(op.rule, rig.step, gradients[i] * GradientFactor(op.rule, totals, &squares),
                 &weights[at], &state[0][at], &state[1][at], &state[2][at]);
  }
  rig.Run({Op(SumSquares{op.gradients, op.sum_squares, std::ssize(gradients)}), Op(op)});
  rig.ExpectNear(op.sum_squares, {squares});
  rig.ExpectNear(op.weights, Widen(weights), 1e-6);
  for (const int slot : slots) rig.ExpectNear(op.slots[slot], Widen(state[slot]), 1e-6);
}

TEST(UpdateTest, AppliesEveryRuleToAllRowsOrSome) {
  using enum OptimizerKind;
  for (const bool sparse : {false, true}) {
    CheckUpdate({.kind = kSgd, .clip_value = 0.1f}, {}, sparse);
    CheckUpdate({.kind = kSgd, .momentum = 0.9f, .nesterov = true}, {0}, sparse);
    CheckUpdate({.kind = kAdam}, {0, 1}, sparse);
    CheckUpdate({.kind = kAdam, .amsgrad = true}, {0, 1, 2}, sparse);
    CheckUpdate({.kind = kRmsprop}, {0}, sparse);
    CheckUpdate({.kind = kRmsprop, .momentum = 0.9f}, {0, 1}, sparse);
    CheckUpdate({.kind = kRmsprop, .centered = true}, {0, 2}, sparse);
    CheckUpdate({.kind = kRmsprop, .momentum = 0.9f, .centered = true}, {0, 1, 2}, sparse);
    CheckUpdate({.kind = kAdagrad}, {0}, sparse);
    CheckUpdate({.kind = kLion}, {0}, sparse);
    for (const OptimizerKind kind : {kNadam, kAdamax, kAdadelta}) {
      CheckUpdate({.kind = kind}, {0, 1}, sparse);
    }
  }
}

}  // namespace
}  // namespace trainshed::trainer
