#include "worker/trainer/cpu/batch_normalize.h"

#include <algorithm>
#include <cmath>
#include <numeric>
#include <utility>

#include "absl/log/check.h"
#include "worker/trainer/backend/activation_math.h"
#include "worker/trainer/cpu/blocks.h"
#include "worker/trainer/cpu/vectorized.h"

namespace trainshed::trainer::cpu {
namespace {

// Cuts the rows into pieces for the threads, and those into runs of a few rows. A loop over one run
// is long and of whole vectors however few the columns, since each table of a number for each
// column is repeated to a run's width.
class ColumnPass {
 public:
  ColumnPass(const Normalize& op, int tables, int sums, Builder& builder)
      : columns_(op.columns),
        run_rows_(op.mask != kNone ? 1 : RunRows(op)),
        stride_(SpreadStride(width())),
        pieces_(Split::Evenly(
            op.rows, std::max({DivideUp(op.rows, 32), 2 * kTaskFloats / columns_, int64_t{16}}),
            run_rows_)),
        sums_stride_(sums * stride_),
        tables_(builder.Shared(tables * stride_)),
        sums_(builder.Shared(pieces_.count() * sums_stride_)) {}

  int64_t width() const { return run_rows_ * columns_; }
  const Split& pieces() const { return pieces_; }
  Rows<float> Tables(const Frame& frame) const { return {frame.At(tables_), stride_}; }
  Rows<float> Sums(const Frame& frame, int64_t piece) const {
    return {frame.At(sums_) + piece * sums_stride_, stride_};
  }

  // Repeats the first row's numbers through a run.
  void Repeat(float* table) const {
    for (int64_t i = columns_; i < width(); i += columns_) std::copy_n(table, columns_, table + i);
  }
  // Adds a run's sums into those of its first row.
  void Gather(float* sums) const {
    SumRows({sums + columns_, columns_}, sums, run_rows_ - 1, columns_, /*accumulate=*/true);
  }

  // Calls body(first row, first float, floats) for each run of the piece, vectorized.
  template <typename Body>
  void ForEachRun(int64_t piece, const Body& body) const {
    Vectorized([=, rows = pieces_[piece], step = run_rows_, columns = columns_] {
      for (int64_t r = rows.begin; r < rows.end; r += step) {
        body(r, r * columns, std::min(step, rows.end - r) * columns);
      }
    });
  }

 private:
  static int64_t RunRows(const Normalize& op) {
    if (op.columns >= 256) return 1;
    const int64_t multiple = kLineFloats / std::gcd(op.columns, kLineFloats);
    return std::min(op.rows, RoundUp(DivideUp(256, op.columns), multiple));
  }

  int64_t columns_, run_rows_, stride_;
  Split pieces_;
  int64_t sums_stride_;
  Scratch tables_, sums_;
};

// The tables. The activation's input is (x - mean) * gain + offset.
enum Table { kMean, kGain, kOffset, kSlopeMean, kSlopeTrend };

void FillTables(const Frame& frame, const Normalize& op, const ColumnPass& pass) {
  const Rows<float> tables = pass.Tables(frame);
  const float *gamma = frame.At(op.gamma), *beta = frame.At(op.beta);
  const float* statistics = frame.At(op.statistics);
  for (int64_t c = 0; c < op.columns; ++c) {
    tables[kMean][c] = statistics[c];
    tables[kGain][c] = statistics[op.columns + c] * (gamma == nullptr ? 1 : gamma[c]);
    tables[kOffset][c] = beta == nullptr ? 0 : beta[c];
  }
  for (const Table table : {kMean, kGain, kOffset}) pass.Repeat(tables[table]);
}

int64_t CountedRows(const float* mask, Range rows) {
  return rows.size() - (mask == nullptr ? 0 : std::count(mask + rows.begin, mask + rows.end, 0.0f));
}

double BatchDivisor(const float* mask, int64_t rows) {
  return static_cast<double>(CountedRows(mask, {0, rows})) + (mask == nullptr ? 0 : 1e-7);
}

// Leaves three sums: a guess at the piece's means, and the sums of the differences from that and of
// their squares. With the guess, one pass loses no digits to a large mean.
void MeasurePiece(const Frame& frame, const Normalize& op, const ColumnPass& pass, int64_t piece) {
  const Rows<float> sums = pass.Sums(frame, piece);
  std::fill_n(sums.data, 3 * sums.stride, 0.0f);
  const float *x = frame.At(op.x), *mask = frame.At(op.mask);
  const Range rows = pass.pieces()[piece];
  float taken = 0;
  for (int64_t r = rows.begin; r < rows.end && taken < 8; ++r) {
    if (mask != nullptr && mask[r] == 0) continue;
    SumRows({x + r * op.columns, 0}, sums[0], 1, op.columns, /*accumulate=*/true);
    ++taken;
  }
  for (int64_t c = 0; c < op.columns; ++c) sums[0][c] /= std::max(taken, 1.0f);
  pass.Repeat(sums[0]);
  pass.ForEachRun(piece, [=](int64_t row, int64_t first, int64_t count) {
    if (mask != nullptr && mask[row] == 0) return;
#pragma omp simd
    for (int64_t i = 0; i < count; ++i) {
      const float difference = x[first + i] - sums[0][i];
      sums[1][i] += difference;
      sums[2][i] += difference * difference;
    }
  });
  pass.Gather(sums[1]);
  pass.Gather(sums[2]);
}

// Writes the means and variances. `totals` has room for two doubles for each column.
void MeasureBatch(const Frame& frame, const Normalize& op, const ColumnPass& pass, double* totals) {
  const int64_t pieces = pass.pieces().count(), columns = op.columns;
  frame.pool->Run(pieces, [&](int64_t piece, int) { MeasurePiece(frame, op, pass, piece); });
  const float* mask = frame.At(op.mask);
  const double divisor = BatchDivisor(mask, op.rows);
  const auto for_each_piece = [&](const auto& body) {
    for (int64_t piece = 0; piece < pieces; ++piece) {
      Vectorized([=, sums = pass.Sums(frame, piece),
                  count = static_cast<double>(CountedRows(mask, pass.pieces()[piece]))] {
#pragma omp simd
        for (int64_t c = 0; c < columns; ++c) body(c, count, sums[0][c], sums[1][c], sums[2][c]);
      });
    }
  };
  double *mean = totals, *variance = totals + columns;
  std::fill_n(totals, 2 * columns, 0.0);
  const double share = 1 / divisor;
  for_each_piece([=](int64_t c, double count, double guess, double sum, double) {
    mean[c] += (count * guess + sum) * share;
  });
  for_each_piece([=](int64_t c, double count, double guess, double sum, double squares) {
    const double error = guess - mean[c];
    variance[c] += (squares + error * (2 * sum + count * error)) * share;
  });
  float* statistics = frame.At(op.statistics);
  for (int64_t c = 0; c < columns; ++c) {
    statistics[c] = static_cast<float>(mean[c]);
    statistics[columns + c] = static_cast<float>(std::max(variance[c], 0.0));
  }
}

// Calls `body` with the activation's kind as a Constant.
template <typename Body>
void WithActivation(Activation activation, const Body& body) {
  using enum ActivationKind;
  CHECK((Specialize<kLinear, kRelu, kRelu6, kLeakyRelu, kSilu, kHardSilu>(activation.kind, body)));
}

void NormalizePiece(const Frame& frame, const Normalize& op, const ColumnPass& pass,
                    int64_t piece) {
  const float *x = frame.At(op.x), *residual = frame.At(op.residual);
  float* y = frame.At(op.y);
  const auto run = [&](auto kind, auto adds) {
    pass.ForEachRun(piece, [=, t = pass.Tables(frame), alpha = op.activation.alpha](
                               int64_t, int64_t first, int64_t count) {
#pragma omp simd
      for (int64_t i = 0; i < count; ++i) {
        const float value = (x[first + i] - t[kMean][i]) * t[kGain][i] + t[kOffset][i];
        y[first + i] = Apply({kind, alpha}, adds ? value + residual[first + i] : value);
      }
    });
  };
  if (residual == nullptr) {
    WithActivation(op.activation, [&](auto kind) { run(kind, Constant<false>()); });
  } else {
    Specialize<ActivationKind::kLinear, ActivationKind::kRelu>(
        op.activation.kind, [&](auto kind) { run(kind, Constant<true>()); });
  }
}

// The slope of the activation, from x less its mean.
template <ActivationKind kKind>
float SlopeAt(float alpha, Rows<float> t, int64_t i, float centered) {
  // For these kinds, the output's sign and range are the input's.
  return Slope({kKind, alpha}, centered * t[kGain][i] + t[kOffset][i]);
}

// Leaves the sums of the gradient before the activation, and of that times x less its mean.
void SumSlopes(const Frame& frame, const NormalizeBackward& op, const ColumnPass& pass,
               int64_t piece) {
  const Rows<float> sums = pass.Sums(frame, piece), t = pass.Tables(frame);
  std::fill_n(sums.data, 2 * sums.stride, 0.0f);
  const float *x = frame.At(op.normalize.x), *y = frame.At(op.normalize.y);
  float* dy = frame.At(op.dy);
  const auto run = [&](const auto& gradient) {
    pass.ForEachRun(piece, [=](int64_t, int64_t first, int64_t count) {
#pragma omp simd
      for (int64_t i = 0; i < count; ++i) {
        const float centered = x[first + i] - t[kMean][i], slope = gradient(first + i, i, centered);
        sums[0][i] += slope;
        sums[1][i] += slope * centered;
      }
    });
  };
  const Activation activation = op.normalize.activation;
  if (y != nullptr && activation.kind == ActivationKind::kRelu) {
    run([=](int64_t at, int64_t, float) {
      return dy[at] *= Slope({ActivationKind::kRelu}, y[at]);
    });
  } else {
    WithActivation(activation, [&](auto kind) {
      run([=](int64_t at, int64_t i, float centered) {
        return dy[at] * SlopeAt<decltype(kind)::value>(activation.alpha, t, i, centered);
      });
    });
  }
  pass.Gather(sums[0]);
  pass.Gather(sums[1]);
}

void WriteGradient(const Frame& frame, const NormalizeBackward& op, const ColumnPass& pass,
                   int64_t piece) {
  const float *x = frame.At(op.normalize.x), *dy = frame.At(op.dy);
  const float* mask = frame.At(op.normalize.mask);
  const Activation activation = op.normalize.y == kNone ? op.normalize.activation : Activation{};
  WithActivation(activation, [&](auto kind) {
    pass.ForEachRun(piece, [=, t = pass.Tables(frame), dx = frame.At(op.dx)](
                               int64_t row, int64_t first, int64_t count) {
      const float counted = mask == nullptr ? 1 : mask[row];
#pragma omp simd
      for (int64_t i = 0; i < count; ++i) {
        const float centered = x[first + i] - t[kMean][i];
        const float slope =
            dy[first + i] * SlopeAt<decltype(kind)::value>(activation.alpha, t, i, centered);
        dx[first + i] =
            (slope - counted * (t[kSlopeMean][i] + centered * t[kSlopeTrend][i])) * t[kGain][i];
      }
    });
  });
}

}  // namespace

Kernel BuildByColumns(const Normalize& op, Builder& builder) {
  const ColumnPass pass(op, /*tables=*/3, /*sums=*/op.kind == NormKind::kBatch ? 3 : 0, builder);
  const Scratch totals = builder.Shared(4 * op.columns);
  return [=](const Frame& frame) {
    float* statistics = frame.At(op.statistics);
    if (op.kind == NormKind::kBatch) MeasureBatch(frame, op, pass, frame.At<double>(totals));
    float* moving[2] = {frame.At(op.moving_mean), frame.At(op.moving_variance)};
    for (int64_t i = 0; i < 2 && moving[i] != nullptr; ++i) {
      float* own = statistics + i * op.columns;
      if (op.kind == NormKind::kFrozen) std::copy_n(moving[i], op.columns, own);
      for (int64_t c = 0; op.kind == NormKind::kBatch && c < op.columns; ++c) {
        moving[i][c] = moving[i][c] * op.momentum + own[c] * (1 - op.momentum);
      }
    }
    for (float* at = statistics + op.columns; at < statistics + 2 * op.columns; ++at) {
      *at = 1 / sqrtf(*at + op.epsilon);
    }
    FillTables(frame, op, pass);
    // Backwards, since the rows that were read last are still in the cache.
    const int64_t pieces = pass.pieces().count();
    frame.pool->Run(pieces,
                    [&](int64_t i, int) { NormalizePiece(frame, op, pass, pieces - 1 - i); });
  };
}

Kernel BuildByColumns(const NormalizeBackward& op, Builder& builder) {
  const ColumnPass pass(op.normalize, /*tables=*/5, /*sums=*/2, builder);
  return [=](const Frame& frame) {
    const Normalize& forward = op.normalize;
    const int64_t pieces = pass.pieces().count(), columns = forward.columns;
    const bool frozen = forward.kind == NormKind::kFrozen;
    FillTables(frame, forward, pass);
    const Rows<float> t = pass.Tables(frame), sums = pass.Sums(frame, 0);
    const bool summed = !frozen || op.dgamma != kNone || op.dbeta != kNone || forward.y != kNone;
    frame.pool->Run(summed ? pieces : 0,
                    [&](int64_t i, int) { SumSlopes(frame, op, pass, pieces - 1 - i); });
    for (const int i : {0, 1}) {
      SumRows({sums[i], 2 * sums.stride}, t[kSlopeMean + i], summed ? pieces : 0, columns, false);
    }
    const float* scale = frame.At(forward.statistics) + columns;
    for (int64_t c = 0; c < columns; ++c) t[kSlopeTrend][c] *= scale[c];
    for (const auto& [table, out] : {std::pair(kSlopeMean, op.dbeta), {kSlopeTrend, op.dgamma}}) {
      if (out != kNone) SumRows({t[table], 0}, frame.At(out), 1, columns, op.accumulate);
    }
    if (op.dx == kNone) return;
    const auto share =
        static_cast<float>(frozen ? 0 : 1 / BatchDivisor(frame.At(forward.mask), forward.rows));
    for (int64_t c = 0; c < columns; ++c) {
      t[kSlopeMean][c] *= share;
      t[kSlopeTrend][c] *= share * scale[c];
    }
    pass.Repeat(t[kSlopeMean]);
    pass.Repeat(t[kSlopeTrend]);
    frame.pool->Run(pieces, [&](int64_t piece, int) { WriteGradient(frame, op, pass, piece); });
  };
}

}  // namespace trainshed::trainer::cpu
