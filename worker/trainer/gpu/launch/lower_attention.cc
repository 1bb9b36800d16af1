// Attention goes through tiles of one head's scores, each with whole rows of keys and no larger
// than Limits::tile_floats unless one row is. Its products are batched over the tile's sequences.
#include <algorithm>

#include "worker/trainer/gpu/launch/lower.h"

namespace trainshed::trainer::gpu {
namespace {

class AttentionTiles {
 public:
  AttentionTiles(const Attention& op, Steps& steps)
      : op_(op),
        steps_(steps),
        queries_(std::clamp<int64_t>(steps.limits().tile_floats / op.keys, 1, op.queries)),
        sequences_(std::clamp<int64_t>(steps.limits().tile_floats / (queries_ * op.keys), 1,
                                       op.sequences)),
        tile_{.op = op,
              .step = steps.step_inputs(),
              .query_mask = steps.At(op.query_mask),
              .key_mask = steps.At(op.key_masks[0]),
              .value_mask = steps.At(op.key_masks[1]),
              .pair_mask = steps.At(op.pair_mask.at),
              .statistics = steps.At(op.statistics),
              .scores = NewScores(),
              .teams = RowTeams(op.keys)} {}

  void Forward() {
    ForEach([&] {
      Compare(op_.query, op_.key, op_.key_size, tile_.scores);
      steps_.Launch(AttentionKernel{tasks(), tile_});
      SumOverKeys(tile_.scores, op_.value, op_.value_size, op_.output);
    });
  }

  void Backward(const AttentionBackward& op) {
    float* gradients = NewScores();
    ForEach([&] {
      Compare(op_.query, op_.key, op_.key_size, tile_.scores);
      Compare(op.doutput, op_.value, op_.value_size, gradients);
      steps_.Launch(AttentionBackwardKernel{tasks(), tile_, gradients});
      SumOverKeys(gradients, op_.key, op_.key_size, op.dquery);
      SumOverQueries(gradients, op_.query, op_.key_size, op.dkey);
      SumOverQueries(tile_.scores, op.doutput, op_.value_size, op.dvalue);
    });
  }

 private:
  float* NewScores() const { return steps_.Scratch(sequences_ * queries_ * op_.keys); }
  int64_t tasks() const { return PiecesOf(tile_.sequences * tile_.queries, tile_.teams.count()); }
  int64_t sharing() const { return op_.heads / op_.key_heads; }

  template <class Body>
  void ForEach(const Body& body) {
    for (int64_t sequence = 0; sequence < op_.sequences; sequence += sequences_) {
      for (int64_t head = 0; head < op_.heads; ++head) {
        for (int64_t query = 0; query < op_.queries; query += queries_) {
          tile_.head = head;
          tile_.first_sequence = sequence;
          tile_.sequences = Least(sequences_, op_.sequences - sequence);
          tile_.first_query = query;
          tile_.queries = Least(queries_, op_.queries - query);
          body();
        }
      }
    }
  }

  // The tile's part of an array with a row of `size` for each query, or for each key.
  Matrix OfQueries(Offset array, int64_t size) const {
    const int64_t row = tile_.first_sequence * op_.queries + tile_.first_query;
    return {.first = steps_.At(array) + (row * op_.heads + tile_.head) * size,
            .row_stride = op_.heads * size,
            .batch_stride = op_.queries * op_.heads * size};
  }
  Matrix OfKeys(Offset array, int64_t size, bool transposed = false) const {
    const int64_t row = tile_.first_sequence * op_.keys;
    return {steps_.At(array) + (row * op_.key_heads + tile_.head / sharing()) * size,
            op_.key_heads * size, transposed, op_.keys * op_.key_heads * size};
  }
  Matrix OfPairs(const float* scores, bool transposed = false) const {
    return {scores, op_.keys, transposed, tile_.queries * op_.keys};
  }

  void Multiply(Product product) const {
    product.batches = tile_.sequences;
    product.bfloat16 = op_.bfloat16;
    steps_.Multiply(product);
  }
  void Compare(Offset queries, Offset keys, int64_t size, float* to) const {
    Multiply({OfQueries(queries, size), OfKeys(keys, size, /*transposed=*/true), OfPairs(to),
              tile_.queries, op_.keys, size});
  }
  void SumOverKeys(const float* weights, Offset keys, int64_t size, Offset to) const {
    Multiply(
        {OfPairs(weights), OfKeys(keys, size), OfQueries(to, size), tile_.queries, size, op_.keys});
  }
  void SumOverQueries(const float* weights, Offset queries, int64_t size, Offset to) const {
    const bool accumulate = tile_.first_query > 0 || tile_.head % sharing() > 0;
    Multiply({OfPairs(weights, /*transposed=*/true), OfQueries(queries, size), OfKeys(to, size),
              op_.keys, size, tile_.queries, accumulate});
  }

  const Attention& op_;
  Steps& steps_;
  const int64_t queries_, sequences_;  // In a full tile.
  AttentionTile tile_;
};

}  // namespace

void Lower(const Attention& op, Steps& steps) { AttentionTiles(op, steps).Forward(); }

void Lower(const AttentionBackward& op, Steps& steps) {
  AttentionTiles(op.attention, steps).Backward(op);
}

}  // namespace trainshed::trainer::gpu
