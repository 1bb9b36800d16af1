// The kernels of attention. A block of one head's queries meets its keys a block at a time, and
// keeps a running softmax. A tile of scores has a row for each key, so that the softmax of a vector
// of queries needs no work across lanes. The scores stay unscaled until their exponential is taken.

#include <algorithm>

#include "worker/trainer/backend/attention_math.h"
#include "worker/trainer/backend/elementary_math.h"
#include "worker/trainer/cpu/blocks.h"
#include "worker/trainer/cpu/kernel.h"
#include "worker/trainer/cpu/lanes.h"
#include "worker/trainer/cpu/panel_product.h"
#include "worker/trainer/cpu/vectorized.h"

namespace trainshed::trainer::cpu {
namespace {

constexpr int64_t kTileQueries = 128, kTileKeys = 128;

// One block of the queries of one head.
struct QueryBlock {
  const Frame& frame;
  int thread;
  int64_t sequence, head;
  Range queries;
};

// A number for each query of a block. Loops run on to a whole vector, and ignore what is there.
struct PerQuery {
  alignas(64) float of[kTileQueries] = {};
};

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

// What the forward and the backward kernel share.
class AttentionBlocks {
 protected:
  AttentionBlocks(const Attention& op, Builder& builder)
      : op_(op),
        bfloat16_(op.bfloat16 && MultipliesBfloat16()),
        queries_(Split::Evenly(op.queries, kTileQueries, kLineFloats)),
        keys_(Split::Evenly(op.keys, kTileKeys, 2)),
        tasks_(int64_t{16} * builder.threads()),
        stride_(SpreadStride(queries_.size)),
        longest_(std::max({queries_.size, keys_.size, op.key_size, op.value_size})),
        scores_(NewTile(builder)),
        queries_across_(NewRight(builder)),
        key_block_(NewRight(builder)),
        left_(builder.PerThread(
            bfloat16_ ? LeftWords(std::max(queries_.size, keys_.size), longest_, true) : 0)) {}

  Scratch NewTile(Builder& builder) const { return builder.PerThread(keys_.size * stride_); }
  // Room for a packed block of queries or keys, either way round.
  Scratch NewRight(Builder& builder) const {
    const int64_t rows = std::max(queries_.size, keys_.size);
    const int64_t size = std::max(op_.key_size, op_.value_size);
    return builder.PerThread(
        std::max(RightWords(rows, size, bfloat16_), RightWords(size, rows, bfloat16_)));
  }

  Rows<float> Tile(const QueryBlock& at, Scratch tile) const {
    return {at.frame.At(tile, at.thread), stride_};
  }
  Rows<float> OfQueries(const QueryBlock& at, Offset array, int64_t size) const {
    const int64_t row = at.sequence * op_.queries + at.queries.begin;
    return {at.frame.At(array) + (row * op_.heads + at.head) * size, op_.heads * size};
  }
  Rows<float> OfKeys(const QueryBlock& at, Offset array, int64_t size, Range keys) const {
    const int64_t row = at.sequence * op_.keys + keys.begin;
    const int64_t head = at.head / (op_.heads / op_.key_heads);
    return {at.frame.At(array) + (row * op_.key_heads + head) * size, op_.key_heads * size};
  }
  float* Statistics(const QueryBlock& at, int which) const {
    const int64_t row = (at.sequence * op_.heads + at.head) * 2 + which;
    return at.frame.At(op_.statistics) + row * op_.queries + at.queries.begin;
  }

  static Operand Plain(Rows<float> rows) { return {{rows.data, rows.stride}}; }
  static Operand Turned(Rows<float> rows) { return {{rows.data, rows.stride}, true}; }

  const float* Pack(const QueryBlock& at, Operand b, int64_t depth, int64_t columns,
                    Scratch room) const {
    PackRight(b, depth, columns, bfloat16_, at.frame.At(room, at.thread));
    return at.frame.At(room, at.thread);
  }

  void Product(const QueryBlock& at, PanelProduct p) const {
    p.bfloat16 = bfloat16_;
    if (bfloat16_) p.a = PackLeft(p.a, p.rows, p.depth, true, at.frame.At(left_, at.thread));
    Multiply(p);
  }

  // tile[k, q] = the product of a key's row of `array` and a query's column of `packed`.
  void Compare(const QueryBlock& at, Range keys, Offset array, int64_t size, const float* packed,
               Rows<float> tile) const {
    Product(at, {Plain(OfKeys(at, array, size, keys)), packed, tile, keys.size(), at.queries.size(),
                 size});
  }

  // Adds to each query's row of `to` the keys' rows of `array`, weighed by the tile.
  void AddOverKeys(const QueryBlock& at, Range keys, Rows<float> tile, Offset array, int64_t size,
                   Rows<float> to) const {
    const float* packed =
        Pack(at, Plain(OfKeys(at, array, size, keys)), keys.size(), size, key_block_);
    Product(at, {.a = Turned(tile),
                 .packed_b = packed,
                 .c = to,
                 .rows = at.queries.size(),
                 .columns = size,
                 .depth = keys.size(),
                 .accumulate = true});
  }

  // Calls `body` with each block of keys that counts, once its scores are in their tile.
  template <typename Body>
  void ForEachTile(const QueryBlock& at, const PerQuery& greatest, const Body& body) const {
    const int64_t count = at.queries.size();
    const float* packed = Pack(at, Turned(OfQueries(at, op_.query, op_.key_size)), op_.key_size,
                               count, queries_across_);
    const auto visit = [&](bool within_reach) {
      for (int64_t block = 0; block < keys_.count(); ++block) {
        const Range keys = keys_[block];
        if (within_reach != (keys.end > at.queries.begin - op_.reach_back &&
                             keys.begin < at.queries.end + op_.reach_ahead)) {
          continue;
        }
        Compare(at, keys, op_.key, op_.key_size, packed, Tile(at, scores_));
        Hide(at, keys);
        body(keys);
      }
    };
    visit(true);
    if (op_.blind != BlindQuery::kZeros &&
        std::count(greatest.of, greatest.of + count, kHiddenScore) > 0) {
      visit(false);
    }
  }

  // Calls `body`, vectorized, with a function from a query of the block and a key of the tile to
  // the dropout's factor.
  template <typename Body>
  void WithDropout(const QueryBlock& at, Range keys, const Body& body) const {
    if (op_.dropout == 0) return Vectorized([body] { body([](int, int) { return 1.0f; }); });
    const AttentionDropout dropout(op_, at.frame.step(), at.sequence, at.head);
    const auto query = static_cast<uint32_t>(at.queries.begin);
    const auto key = static_cast<uint32_t>(keys.begin);
    Vectorized([=] { body([&](int q, int k) { return dropout(query + q, key + k); }); });
  }

  const Attention op_;
  const bool bfloat16_;
  const Split queries_, keys_;
  const int64_t tasks_, stride_, longest_;
  const Scratch scores_, queries_across_, key_block_, left_;

 private:
  void Hide(const QueryBlock& at, Range keys) const {
    const Rows<float> tile = Tile(at, scores_);
    const int64_t count = at.queries.size();
    const bool some = op_.key_masks[0] != kNone || op_.key_masks[1] != kNone ||
                      keys.end - 1 > at.queries.begin + op_.reach_ahead ||
                      keys.begin < at.queries.end - 1 - op_.reach_back;
    for (int64_t k = keys.begin; some && k < keys.end; ++k) {
      const bool hidden = std::ranges::any_of(op_.key_masks, [&](Offset mask) {
        return mask != kNone && at.frame.At(mask)[at.sequence * op_.keys + k] == 0;
      });
      const auto place = [&](int64_t query) {
        return std::clamp<int64_t>(query - at.queries.begin, 0, count);
      };
      float* row = tile[k - keys.begin];
      std::fill(row, row + (hidden ? count : place(k - op_.reach_ahead)), kHiddenScore);
      std::fill(row + place(k + op_.reach_back + 1), row + count, kHiddenScore);
    }
    if (op_.query_mask != kNone) {
      const float* mask = at.frame.At(op_.query_mask) + at.sequence * op_.queries;
      HideWhereZero(tile, {mask + at.queries.begin, 0}, keys.size(), count);
    }
    if (op_.pair_mask.at == kNone) return;
    const int64_t* strides = op_.pair_mask.strides;
    const float* mask = at.frame.At(op_.pair_mask.at) + at.sequence * strides[0] +
                        at.head * strides[1] + at.queries.begin * strides[2] + keys.begin;
    for (int64_t k = 0; k < keys.size(); k += kLineFloats) {
      const int64_t rows = std::min(kLineFloats, keys.size() - k);
      float turned[kLineFloats * kTileQueries];
      TransposeBlock({mask + k, strides[2]}, {turned, kTileQueries}, count, rows);
      HideWhereZero({tile[k], tile.stride}, {turned, kTileQueries}, rows, count);
    }
  }

  static void HideWhereZero(Rows<float> tile, Rows<const float> mask, int64_t rows, int64_t count) {
    Vectorized([=] {
      for (int64_t k = 0; k < rows; ++k) {
#pragma omp simd
        for (int64_t q = 0; q < count; ++q)
          tile[k][q] = mask[k][q] == 0 ? kHiddenScore : tile[k][q];
      }
    });
  }
};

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
    const Rows<float> output = OfQueries(at, op_.output, op_.value_size);
    ClearRows(output, count, op_.value_size);
    PerQuery greatest, total, factors;
    std::ranges::fill(greatest.of, kHiddenScore);
    bool first = true;
    ForEachTile(at, greatest, [&](Range keys) {
      Exponentiate(at, keys, greatest.of, total.of, factors.of);
      if (!first) ScaleEachRow(output, count, op_.value_size, factors);
      first = false;
      AddOverKeys(at, keys, Tile(at, scores_), op_.value, op_.value_size, output);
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
        back_(op),
        dscores_(NewTile(builder)),
        doutput_across_(NewRight(builder)),
        doutput_down_(NewRight(builder)),
        queries_down_(NewRight(builder)) {}

  void operator()(const Frame& frame) const {
    const int64_t sharing = op_.heads / op_.key_heads;
    ForEachInRuns(frame, op_.sequences * op_.key_heads, tasks_, [&](int64_t i, int thread) {
      const QueryBlock all = {frame, thread, i / op_.key_heads, i % op_.key_heads * sharing};
      ClearRows(OfKeys(all, back_.dkey, op_.key_size, {}), op_.keys, op_.key_size);
      ClearRows(OfKeys(all, back_.dvalue, op_.value_size, {}), op_.keys, op_.value_size);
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
    DotEachRow(OfQueries(at, op_.output, op_.value_size), doutput, count, op_.value_size,
               found.mean);
    return found;
  }

  void Run(const QueryBlock& at) const {
    const int64_t count = at.queries.size(), key_size = op_.key_size, value_size = op_.value_size;
    const Rows<float> doutput = OfQueries(at, back_.doutput, value_size);
    const Rows<float> dquery = OfQueries(at, back_.dquery, key_size);
    const Rows<float> weights = Tile(at, scores_), dscores = Tile(at, dscores_);
    const Softmaxes softmaxes = Recall(at, doutput);
    const float* doutput_across = Pack(at, Turned(doutput), value_size, count, doutput_across_);
    const float* doutput_down = Pack(at, Plain(doutput), count, value_size, doutput_down_);
    const float* queries_down =
        Pack(at, Plain(OfQueries(at, op_.query, key_size)), count, key_size, queries_down_);
    ClearRows(dquery, count, key_size);
    ForEachTile(at, softmaxes.greatest, [&](Range keys) {
      const auto add_over_queries = [&](Rows<float> tile, const float* packed, Offset to,
                                        int64_t size) {
        Product(at, {.a = Plain(tile),
                     .packed_b = packed,
                     .c = OfKeys(at, to, size, keys),
                     .rows = keys.size(),
                     .columns = size,
                     .depth = count,
                     .accumulate = true});
      };
      Compare(at, keys, op_.value, value_size, doutput_across, dscores);
      Differentiate(at, keys, &softmaxes);
      add_over_queries(weights, doutput_down, back_.dvalue, value_size);
      add_over_queries(dscores, queries_down, back_.dkey, key_size);
      AddOverKeys(at, keys, dscores, op_.key, key_size, dquery);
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

  const AttentionBackward back_;
  const Scratch dscores_, doutput_across_, doutput_down_, queries_down_;
};

}  // namespace

Kernel Build(const Attention& op, Builder& builder) { return AttentionForward(op, builder); }

Kernel Build(const AttentionBackward& op, Builder& builder) {
  return AttentionGradients(op, builder);
}

}  // namespace trainshed::trainer::cpu
