// How the kernels of attention cut a head into tiles of scores, and multiply and mask those.
//
// A tile has a row for each key, so that the softmax of a vector of queries needs no work across
// lanes. The scores stay unscaled until their exponential is taken.
#pragma once

#include <algorithm>
#include <cstdint>

#include "worker/trainer/backend/attention_math.h"
#include "worker/trainer/cpu/blocks.h"
#include "worker/trainer/cpu/kernel.h"
#include "worker/trainer/cpu/panel_product.h"
#include "worker/trainer/cpu/upcoming.h"
#include "worker/trainer/cpu/vectorized.h"

namespace trainshed::trainer::cpu {

constexpr int64_t kTileQueries = 128, kTileKeys = 128;

// One block of the queries of one head.
struct QueryBlock {
  const Frame& frame;
  int thread;
  int64_t sequence, head;
  Range queries;
};

// An operand with a row of `size` for each head of each query, or of each key.
struct HeadArray {
  Offset at;
  int64_t size;
};

// A number for each query of a block. Loops run on to a whole vector, and ignore what is there.
struct PerQuery {
  alignas(64) float of[kTileQueries] = {};
};

// What the forward and the backward kernel share.
class AttentionBlocks {
 protected:
  AttentionBlocks(const Attention& op, Builder& builder)
      : op_(op),
        query_{op.query, op.key_size},
        key_{op.key, op.key_size},
        value_{op.value, op.value_size},
        output_{op.output, op.value_size},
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
  Rows<float> OfQueries(const QueryBlock& at, HeadArray array) const {
    const int64_t row = at.sequence * op_.queries + at.queries.begin;
    return {at.frame.At(array.at) + (row * op_.heads + at.head) * array.size,
            op_.heads * array.size};
  }
  Rows<float> OfKeys(const QueryBlock& at, HeadArray array, Range keys) const {
    const int64_t row = at.sequence * op_.keys + keys.begin;
    const int64_t head = at.head / (op_.heads / op_.key_heads);
    return {at.frame.At(array.at) + (row * op_.key_heads + head) * array.size,
            op_.key_heads * array.size};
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

  // A head's rows are short and far apart, so the hardware does not foresee them. Each product with
  // the last queries of a head therefore fetches the next head's rows of an array of each kind.
  void Product(const QueryBlock& at, Range keys, PanelProduct p, HeadArray of_queries,
               HeadArray of_keys) const {
    const int64_t following = at.sequence * op_.heads + at.head + 1;
    Upcoming upcoming;
    if (at.queries.end == op_.queries && following < op_.sequences * op_.heads) {
      const QueryBlock next = {at.frame, at.thread, following / op_.heads, following % op_.heads,
                               queries_[0]};
      upcoming.Add(Plain(OfQueries(next, of_queries)).stored, queries_.size, of_queries.size);
      upcoming.Add(Plain(OfKeys(next, of_keys, keys)).stored, keys.size(), of_keys.size);
      p.upcoming = &upcoming;
    }
    p.bfloat16 = bfloat16_;
    if (bfloat16_) p.a = PackLeft(p.a, p.rows, p.depth, true, at.frame.At(left_, at.thread));
    Multiply(p);
  }

  // tile[k, q] = the product of a key's row of `from` and a query's row of `with`, which is
  // `packed`.
  void Compare(const QueryBlock& at, Range keys, HeadArray from, HeadArray with,
               const float* packed, Rows<float> tile) const {
    Product(
        at, keys,
        {Plain(OfKeys(at, from, keys)), packed, tile, keys.size(), at.queries.size(), from.size},
        with, from);
  }

  // Adds to each query's row of `to` the keys' rows of `from`, weighed by the tile.
  void AddOverKeys(const QueryBlock& at, Range keys, Rows<float> tile, HeadArray from,
                   HeadArray to) const {
    const float* packed =
        Pack(at, Plain(OfKeys(at, from, keys)), keys.size(), from.size, key_block_);
    Product(at, keys,
            {.a = Turned(tile),
             .packed_b = packed,
             .c = OfQueries(at, to),
             .rows = at.queries.size(),
             .columns = to.size,
             .depth = keys.size(),
             .accumulate = true},
            to, from);
  }

  // Calls `body` with each block of keys that counts, once its scores are in their tile.
  template <typename Body>
  void ForEachTile(const QueryBlock& at, const PerQuery& greatest, const Body& body) const {
    const int64_t count = at.queries.size();
    const float* packed =
        Pack(at, Turned(OfQueries(at, query_)), op_.key_size, count, queries_across_);
    const auto visit = [&](bool within_reach) {
      for (int64_t block = 0; block < keys_.count(); ++block) {
        const Range keys = keys_[block];
        if (within_reach != (keys.end > at.queries.begin - op_.reach_back &&
                             keys.begin < at.queries.end + op_.reach_ahead)) {
          continue;
        }
        Compare(at, keys, key_, query_, packed, Tile(at, scores_));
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
  const HeadArray query_, key_, value_, output_;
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

}  // namespace trainshed::trainer::cpu
