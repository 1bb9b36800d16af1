// The masks and the dropout of Attention, for one query of one head.
#pragma once

#include <cstdint>

#include "worker/trainer/backend/ops.h"
#include "worker/trainer/backend/random_math.h"

namespace trainshed::trainer {

// The score of a key that a query may not see. Its exponential is 0 beside any real score's, and a
// query whose greatest score is this sees nothing.
constexpr float kHiddenScore = -1e30f;

// The second of Attention::statistics, from the first and the sum of the exponentials.
TRAINSHED_HOST_DEVICE inline float SoftmaxFactor(BlindQuery blind, float greatest, float total) {
  return greatest == kHiddenScore && blind == BlindQuery::kZeros ? 0 : 1 / total;
}

// What the gradients of a query's scores are multiplied by on their way to the query and the keys.
TRAINSHED_HOST_DEVICE inline float ScoreSlope(const Attention& op, float greatest) {
  return greatest == kHiddenScore && op.blind != BlindQuery::kLearnedMean ? 0 : op.scale;
}

// The factors that a Draw would give for an example's whole [frames, heads, queries, keys] array.
class AttentionDropout {
 public:
  TRAINSHED_HOST_DEVICE AttentionDropout(const Attention& op, const StepInputs& step,
                                         int64_t sequence, int64_t head)
      : keys_(static_cast<uint32_t>(op.keys)) {
    draw_.stream = op.stream;
    draw_.rate = op.dropout;
    const auto first =
        static_cast<uint64_t>((sequence % op.frames * op.heads + head) * op.queries * op.keys);
    first_ = static_cast<uint32_t>(first);
    // A Draw counts in 32 bits, so heads beyond that get other keys.
    key_ = DrawKey(draw_, step, sequence / op.frames) ^ (first - first_);
  }

  TRAINSHED_HOST_DEVICE float operator()(uint32_t query, uint32_t key) const {
    return Drawn(draw_, key_, first_ + query * keys_ + key);
  }

 private:
  Draw draw_;
  uint64_t key_;
  uint32_t first_, keys_;
};

}  // namespace trainshed::trainer
