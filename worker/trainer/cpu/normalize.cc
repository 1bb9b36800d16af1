// The kernels of layer normalization.

#include <algorithm>
#include <cmath>

#include "worker/trainer/cpu/batch_normalize.h"
#include "worker/trainer/cpu/blocks.h"
#include "worker/trainer/cpu/kernel.h"
#include "worker/trainer/cpu/vectorized.h"

namespace trainshed::trainer::cpu {
namespace {

// Sums over all rows, gathered from one partial sum for each task.
class ColumnTotals {
 public:
  ColumnTotals(int64_t rows, int64_t columns, int64_t width, Builder& builder)
      : rows_(Split::Tasks(rows, columns, std::clamp<int64_t>(rows / 16, 1, 64))),
        width_(width),
        stride_(RoundUp(width, 2 * kLineFloats)),
        partial_(builder.Shared(rows_.count() * stride_)) {}

  // add(row, sums) adds one row's terms to `width` sums. It is vectorized.
  template <typename Add>
  void Sum(const Frame& frame, float* totals, const Add& add) const {
    frame.pool->Run(rows_.count(), [&](int64_t piece, int) {
      float* sums = frame.At(partial_) + piece * stride_;
      std::fill_n(sums, width_, 0.0f);
      Vectorized([=, rows = rows_[piece]] {
        for (int64_t r = rows.begin; r < rows.end; ++r) add(r, sums);
      });
    });
    SumRows({frame.At(partial_), stride_}, totals, rows_.count(), width_, false);
  }

 private:
  Split rows_;
  int64_t width_, stride_;
  Scratch partial_;
};

// Runs `body`, vectorized, on each row.
template <typename Body>
void ForEachRow(const Frame& frame, const Normalize& op, const Body& body) {
  frame.ForEach(Split::Tasks(op.rows, op.columns), [&](Range rows) {
    Vectorized([=] {
      for (int64_t r = rows.begin; r < rows.end; ++r) body(r);
    });
  });
}

// An optional operand, or else `spare` filled with the value that its absence means.
const float* OrFilled(const float* operand, float* spare, int64_t count, float value) {
  if (operand != nullptr) return operand;
  std::fill_n(spare, count, value);
  return spare;
}

void NormalizeLayers(const Frame& frame, const Normalize& op, const float* gamma,
                     const float* beta) {
  const Rows<const float> x = {frame.At(op.x), op.columns};
  const Rows<float> y = {frame.At(op.y), op.columns};
  ForEachRow(frame, op, [=, statistics = frame.At(op.statistics)](int64_t r) {
    float mean = 0, squares = 0;
#pragma omp simd reduction(+ : mean)
    for (int64_t c = 0; c < op.columns; ++c) mean += x[r][c];
    mean /= static_cast<float>(op.columns);
#pragma omp simd reduction(+ : squares)
    for (int64_t c = 0; c < op.columns; ++c) squares += (x[r][c] - mean) * (x[r][c] - mean);
    const float scale = 1 / sqrtf(squares / static_cast<float>(op.columns) + op.epsilon);
#pragma omp simd
    for (int64_t c = 0; c < op.columns; ++c)
      y[r][c] = (x[r][c] - mean) * scale * gamma[c] + beta[c];
    statistics[r] = mean;
    statistics[op.rows + r] = scale;
  });
}

// Writes dx, and `sums`: each column's sum of dy, and then each one's sum of dy * n.
void LayersBackward(const Frame& frame, const NormalizeBackward& op, const ColumnTotals& totals,
                    const float* gamma, float* sums) {
  const int64_t columns = op.normalize.columns;
  const Rows<const float> x = {frame.At(op.normalize.x), columns}, dy = {frame.At(op.dy), columns};
  const Rows<float> dx = {frame.At(op.dx), columns};
  const float* means = frame.At(op.normalize.statistics);
  const float* scales = means + op.normalize.rows;
  totals.Sum(frame, sums, [=](int64_t r, float* partial) {
    const float mean = means[r], scale = scales[r];
    float plain = 0, weighted = 0;
#pragma omp simd reduction(+ : plain, weighted)
    for (int64_t c = 0; c < columns; ++c) {
      const float product = dy[r][c] * (x[r][c] - mean) * scale;
      plain += dy[r][c] * gamma[c];
      weighted += product * gamma[c];
      partial[c] += dy[r][c];
      partial[columns + c] += product;
    }
    if (dx.data == nullptr) return;
    const float share = 1 / static_cast<float>(columns);
#pragma omp simd
    for (int64_t c = 0; c < columns; ++c) {
      const float normal = (x[r][c] - mean) * scale;
      dx[r][c] = (dy[r][c] * gamma[c] - (plain + normal * weighted) * share) * scale;
    }
  });
}

}  // namespace

Kernel Build(const Normalize& op, Builder& builder) {
  if (op.kind != NormKind::kLayer) return BuildByColumns(op, builder);
  const Scratch ones = builder.Shared(op.columns), zeros = builder.Shared(op.columns);
  return [=](const Frame& frame) {
    const float* gamma = OrFilled(frame.At(op.gamma), frame.At(ones), op.columns, 1);
    const float* beta = OrFilled(frame.At(op.beta), frame.At(zeros), op.columns, 0);
    NormalizeLayers(frame, op, gamma, beta);
  };
}

Kernel Build(const NormalizeBackward& op, Builder& builder) {
  if (op.normalize.kind != NormKind::kLayer) return BuildByColumns(op, builder);
  const int64_t columns = op.normalize.columns;
  const ColumnTotals totals(op.normalize.rows, columns, 2 * columns, builder);
  const Scratch ones = builder.Shared(columns), both = builder.Shared(2 * columns);
  return [=](const Frame& frame) {
    const float* gamma = OrFilled(frame.At(op.normalize.gamma), frame.At(ones), columns, 1);
    float* sums = frame.At(both);
    LayersBackward(frame, op, totals, gamma, sums);
    if (op.dbeta != kNone) SumRows({sums, 0}, frame.At(op.dbeta), 1, columns, op.accumulate);
    if (op.dgamma != kNone) {
      SumRows({sums + columns, 0}, frame.At(op.dgamma), 1, columns, op.accumulate);
    }
  };
}

}  // namespace trainshed::trainer::cpu
