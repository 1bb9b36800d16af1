// The softmax between the products of attention, on a tile of one head's scores. A team takes each
// query's row.
#pragma once

#include <cmath>
#include <cstdint>

#include "worker/trainer/backend/attention_math.h"
#include "worker/trainer/backend/ops.h"
#include "worker/trainer/gpu/kernels/block.h"

namespace trainshed::trainer::gpu {

// The scores are [sequences, queries, op.keys], before scaling.
struct AttentionTile {
  Attention op;
  const StepInputs* step;
  const float* query_mask;
  const float* key_mask;
  const float* value_mask;
  const float* pair_mask;
  float* statistics;
  float* scores;
  int64_t head, first_sequence, sequences, first_query, queries;
  Teams teams;
};

// One thread's share of one query's row.
struct QueryShare : RowShare {
  TRAINSHED_DEVICE QueryShare(const Block& block, const AttentionTile& of, int64_t task)
      : RowShare(block, of.teams, task, of.sequences * of.queries, of.op.keys),
        tile(of),
        sequence(of.first_sequence + row / of.queries),
        query(of.first_query + row % of.queries),
        dropout(of.op, *of.step, sequence, of.head) {}

  TRAINSHED_DEVICE float Score(int64_t key) const {
    const Attention& op = tile.op;
    const auto hides = [](const float* mask, int64_t at) {
      return mask != nullptr && mask[at] == 0;
    };
    const int64_t* strides = op.pair_mask.strides;
    const bool hidden = key < query - op.reach_back || key > query + op.reach_ahead ||
                        hides(tile.query_mask, sequence * op.queries + query) ||
                        hides(tile.key_mask, sequence * op.keys + key) ||
                        hides(tile.value_mask, sequence * op.keys + key) ||
                        hides(tile.pair_mask, sequence * strides[0] + tile.head * strides[1] +
                                                  query * strides[2] + key);
    return hidden ? kHiddenScore : op.scale * tile.scores[start + key];
  }
  TRAINSHED_DEVICE float Dropout(int64_t key) const {
    if (tile.op.dropout == 0) return 1;
    return dropout(static_cast<uint32_t>(query), static_cast<uint32_t>(key));
  }
  TRAINSHED_DEVICE float& Statistic(int which) const {
    const Attention& op = tile.op;
    return tile.statistics[((sequence * op.heads + tile.head) * 2 + which) * op.queries + query];
  }

  const AttentionTile& tile;
  int64_t sequence, query;
  AttentionDropout dropout;
};

// Replaces the scores with the weights of the values.
struct AttentionKernel {
  int64_t tasks;
  AttentionTile tile;

  TRAINSHED_DEVICE void operator()(const Block& block, int64_t task) const {
    const QueryShare share(block, tile, task);
    for (int64_t k = share.first; k < share.end; k += share.step) {
      tile.scores[share.start + k] = share.Score(k);
    }
    const float greatest = RowWinner(block, tile.teams, share, tile.scores).value;
    float total = 0;
    for (int64_t k = share.first; k < share.end; k += share.step) {
      total += tile.scores[share.start + k] = expf(tile.scores[share.start + k] - greatest);
    }
    const float factor = SoftmaxFactor(tile.op.blind, greatest, block.Sum(tile.teams, total));
    for (int64_t k = share.first; k < share.end; k += share.step) {
      tile.scores[share.start + k] *= factor * share.Dropout(k);
    }
    if (share.leads() && tile.statistics != nullptr) {
      share.Statistic(0) = greatest;
      share.Statistic(1) = factor;
    }
  }
};

// Does the same, and replaces the gradients of the weights with those of the scores.
struct AttentionBackwardKernel {
  int64_t tasks;
  AttentionTile tile;
  float* gradients;

  TRAINSHED_DEVICE void operator()(const Block& block, int64_t task) const {
    const QueryShare share(block, tile, task);
    const float greatest = share.end > 0 ? share.Statistic(0) : 0;
    float total = 0;
    for (int64_t k = share.first; k < share.end; k += share.step) {
      const int64_t at = share.start + k;
      tile.scores[at] = expf(share.Score(k) - greatest) * share.Statistic(1);
      gradients[at] *= share.Dropout(k);
      total += tile.scores[at] * gradients[at];
    }
    total = block.Sum(tile.teams, total);
    for (int64_t k = share.first; k < share.end; k += share.step) {
      const int64_t at = share.start + k;
      gradients[at] = tile.scores[at] * (gradients[at] - total) * ScoreSlope(tile.op, greatest);
      tile.scores[at] *= share.Dropout(k);
    }
  }
};

}  // namespace trainshed::trainer::gpu
