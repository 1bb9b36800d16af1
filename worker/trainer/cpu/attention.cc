// The kernels of attention. A block of one head's queries meets its keys a block at a time. The
// forward kernel keeps a running softmax, and the backward one works each tile out again.

#include <algorithm>

#include "worker/trainer/backend/attention_math.h"
#include "worker/trainer/backend/elementary_math.h"
#include "worker/trainer/cpu/attention_blocks.h"
#include "worker/trainer/cpu/lanes.h"
#include "worker/trainer/cpu/vectorized.h"

namespace trainshed::trainer::cpu {
namespace {

void ScaleEachRow(Rows<float> rows, int64_t count, int64_t columns, const PerQuery& factors) {
  Vectorized([=, factors = factors.of](auto lanes) {
    using L = Lanes<decltype(lanes)::value>;
    for (int64_t r = 0; r < count; ++r) {
      for (int64_t c = 0; c < columns; c += lanes) {
        typename L::Floats values;
        L::Load(values, rows[r] + c, columns - c);
        L::Store(rows[r] + c, values * factors[r], columns - c);
      }
    }
  });
}

void ClearRows(Rows<float> rows, int64_t count, int64_t columns) {
  Vectorized([=](auto lanes) {
    for (int64_t r = 0; r < count; ++r) Lanes<decltype(lanes)::value>::Clear(rows[r], columns);
  });
}

void DotEachRow(Rows<float> a, Rows<float> b, int64_t count, int64_t columns, PerQuery& sums) {
  Vectorized([=, sums = sums.of](auto lanes) {
    using L = Lanes<decltype(lanes)::value>;
    for (int64_t r = 0; r < count; ++r) {
      typename L::Floats sum = {}, left, right;
      for (int64_t c = 0; c < columns; c += lanes) {
        L::Load(left, a[r] + c, columns - c);
        L::Load(right, b[r] + c, columns - c);
        sum += left * right;
      }
      const auto* quarters = reinterpret_cast<const Vectors<4>::Floats*>(&sum);
      Vectors<4>::Floats four = quarters[0];
      for (int i = 1; i < lanes / 4; ++i) four += quarters[i];
      sums[r] = (four[0] + four[2]) + (four[1] + four[3]);
    }
  });
}

// Calls `body` with each index below `count`, and a thread. Neighbours mostly share a thread, since
// the heads of a sequence share cache lines.
template <typename Body>
void ForEachInRuns(const Frame& frame, int64_t count, int64_t tasks, const Body& body) {
  const Split runs = Split::Evenly(count, DivideUp(count, tasks));
  frame.pool->Run(runs.count(), [&](int64_t run, int thread) {
    for (int64_t i = runs[run].begin; i < runs[run].end; ++i) body(i, thread);
  });
}

class AttentionForward : AttentionBlocks {
 public:
  AttentionForward(const Attention& op, Builder& builder) : AttentionBlocks(op, builder) {}

  void operator()(const Frame& frame) const {
    const int64_t blocks = queries_.count();
    ForEachInRuns(frame, op_.sequences * op_.heads * blocks, tasks_, [&](int64_t i, int thread) {
      Run({frame, thread, i / blocks / op_.heads, i / blocks % op_.heads, queries_[i % blocks]});
    });
  }

 private:
  void Run(const QueryBlock& at) const {
    const int64_t count = at.queries.size();
    const Rows<float> output = OfQueries(at, output_);
    ClearRows(output, count, op_.value_size);
    PerQuery greatest, total, factors;
    std::ranges::fill(greatest.of, kHiddenScore);
    bool first = true;
    ForEachTile(at, greatest, [&](Range keys) {
      Exponentiate(at, keys, greatest.of, total.of, factors.of);
      if (!first) ScaleEachRow(output, count, op_.value_size, factors);
      first = false;
      AddOverKeys(at, keys, Tile(at, scores_), value_, output_);
    });
    for (int64_t q = 0; q < count; ++q) {
      factors.of[q] = SoftmaxFactor(op_.blind, greatest.of[q], total.of[q]);
    }
    ScaleEachRow(output, count, op_.value_size, factors);
    if (op_.statistics == kNone) return;
    std::copy_n(greatest.of, count, Statistics(at, 0));
    std::copy_n(factors.of, count, Statistics(at, 1));
  }

  // Updates the running softmax. `shrink` gets the factor for what earlier tiles contributed.
  void Exponentiate(const QueryBlock& at, Range keys, float* greatest, float* total,
                    float* shrink) const {
    const Rows<float> tile = Tile(at, scores_);
    const int count = static_cast<int>(at.queries.size()), rows = static_cast<int>(keys.size());
    WithDropout(at, keys, [=, scale = op_.scale](const auto& dropout) {
      for (int q = 0; q < count; q += kLineFloats) {
        float top[kLineFloats], sum[kLineFloats] = {};
        std::copy_n(greatest + q, kLineFloats, top);
        for (int k = 0; k < rows; ++k) {
#pragma omp simd
          for (int i = 0; i < kLineFloats; ++i) top[i] = std::max(top[i], tile[k][q + i]);
        }
        for (int k = 0; k < rows; ++k) {
#pragma omp simd
          for (int i = 0; i < kLineFloats; ++i) {
            const float weight = Exp((tile[k][q + i] - top[i]) * scale);
            sum[i] += weight;
            tile[k][q + i] = weight * dropout(q + i, k);
          }
        }
#pragma omp simd
        for (int i = 0; i < kLineFloats; ++i) {
          shrink[q + i] = Exp((greatest[q + i] - top[i]) * scale);
          total[q + i] = total[q + i] * shrink[q + i] + sum[i];
          greatest[q + i] = top[i];
        }
      }
    });
  }
};

// A task owns the gradients of one head's keys and values, so it takes all their queries.
class AttentionGradients : AttentionBlocks {
 public:
  AttentionGradients(const AttentionBackward& op, Builder& builder)
      : AttentionBlocks(op.attention, builder),
        dquery_{op.dquery, op_.key_size},
        dkey_{op.dkey, op_.key_size},
        dvalue_{op.dvalue, op_.value_size},
        doutput_{op.doutput, op_.value_size},
        dscores_(NewTile(builder)),
        doutput_across_(NewRight(builder)),
        doutput_down_(NewRight(builder)),
        queries_down_(NewRight(builder)) {}

  void operator()(const Frame& frame) const {
    const int64_t sharing = op_.heads / op_.key_heads;
    ForEachInRuns(frame, op_.sequences * op_.key_heads, tasks_, [&](int64_t i, int thread) {
      const QueryBlock all = {frame, thread, i / op_.key_heads, i % op_.key_heads * sharing};
      ClearRows(OfKeys(all, dkey_, {}), op_.keys, op_.key_size);
      ClearRows(OfKeys(all, dvalue_, {}), op_.keys, op_.value_size);
      for (int64_t head = all.head; head < all.head + sharing; ++head) {
        for (int64_t block = 0; block < queries_.count(); ++block) {
          Run({frame, thread, all.sequence, head, queries_[block]});
        }
      }
    });
  }

 private:
  struct Softmaxes {
    PerQuery greatest, factor, slope;
    PerQuery mean;  // Of the gradients of the probabilities, weighed by the probabilities.
  };

  Softmaxes Recall(const QueryBlock& at, Rows<float> doutput) const {
    Softmaxes found;
    const int64_t count = at.queries.size();
    std::copy_n(Statistics(at, 0), count, found.greatest.of);
    std::copy_n(Statistics(at, 1), count, found.factor.of);
    for (int64_t q = 0; q < count; ++q) found.slope.of[q] = ScoreSlope(op_, found.greatest.of[q]);
    DotEachRow(OfQueries(at, output_), doutput, count, op_.value_size, found.mean);
    return found;
  }

  void Run(const QueryBlock& at) const {
    const int64_t count = at.queries.size(), key_size = op_.key_size, value_size = op_.value_size;
    const Rows<float> doutput = OfQueries(at, doutput_);
    const Rows<float> weights = Tile(at, scores_), dscores = Tile(at, dscores_);
    const Softmaxes softmaxes = Recall(at, doutput);
    const float* doutput_across = Pack(at, Turned(doutput), value_size, count, doutput_across_);
    const float* doutput_down = Pack(at, Plain(doutput), count, value_size, doutput_down_);
    const float* queries_down =
        Pack(at, Plain(OfQueries(at, query_)), count, key_size, queries_down_);
    ClearRows(OfQueries(at, dquery_), count, key_size);
    ForEachTile(at, softmaxes.greatest, [&](Range keys) {
      const auto add_over_queries = [&](Rows<float> tile, const float* packed, HeadArray to,
                                        HeadArray fetched) {
        Product(at, keys,
                {.a = Plain(tile),
                 .packed_b = packed,
                 .c = OfKeys(at, to, keys),
                 .rows = keys.size(),
                 .columns = to.size,
                 .depth = count,
                 .accumulate = true},
                fetched, to);
      };
      Compare(at, keys, value_, doutput_, doutput_across, dscores);
      Differentiate(at, keys, &softmaxes);
      add_over_queries(weights, doutput_down, dvalue_, output_);
      add_over_queries(dscores, queries_down, dkey_, query_);
      AddOverKeys(at, keys, dscores, key_, dquery_);
    });
  }

  // Turns the scores into the weights of the values, and the weights' gradients into the scores'.
  void Differentiate(const QueryBlock& at, Range keys, const Softmaxes* s) const {
    const Rows<float> tile = Tile(at, scores_), dtile = Tile(at, dscores_);
    const int count = static_cast<int>(RoundUp(at.queries.size(), kLineFloats));
    const int rows = static_cast<int>(keys.size());
    WithDropout(at, keys, [=, scale = op_.scale](const auto& dropout) {
      for (int k = 0; k < rows; ++k) {
#pragma omp simd
        for (int q = 0; q < count; ++q) {
          const float probability = Exp((tile[k][q] - s->greatest.of[q]) * scale) * s->factor.of[q];
          const float kept = dropout(q, k);
          tile[k][q] = probability * kept;
          dtile[k][q] = probability * (dtile[k][q] * kept - s->mean.of[q]) * s->slope.of[q];
        }
      }
    });
  }

  const HeadArray dquery_, dkey_, dvalue_, doutput_;
  const Scratch dscores_, doutput_across_, doutput_down_, queries_down_;
};

}  // namespace

Kernel Build(const Attention& op, Builder& builder) { return AttentionForward(op, builder); }

Kernel Build(const AttentionBackward& op, Builder& builder) {
  return AttentionGradients(op, builder);
}

}  // namespace trainshed::trainer::cpu
