// The operations on sequences.
#pragma once

#include <cstdint>

#include "worker/trainer/backend/activation.h"
#include "worker/trainer/backend/operands.h"

namespace trainshed::trainer {

// A kind of recurrent layer, whose value is its number of gates, G. A GRU has z, r and h, with the
// reset gate applied after the product, and an LSTM i, f, c and o. recurrent_math.h has their
// steps.
enum class CellKind : int32_t { kSimple = 1, kGru = 3, kLstm = 4 };

TRAINSHED_HOST_DEVICE constexpr int GatesOf(CellKind cell) { return static_cast<int>(cell); }
// The arrays in its state: the last output and, for an LSTM, the cell.
TRAINSHED_HOST_DEVICE constexpr int StatesOf(CellKind cell) {
  return cell == CellKind::kLstm ? 2 : 1;
}

// Each array is [sequences, units], and optional. An absent input counts as zeros.
struct RecurrentState {
  Offset arrays[2] = {kNone, kNone};
  int64_t row_stride = 0;
};

// One pass over a sequence. In the backward operation `output`, `start` and `end` are their own
// gradients, so that it reads `output` and `end` and writes `start`.
struct RecurrentPass {
  // [sequences, steps, G * units]: the input's product, with its bias. The forward operation
  // replaces it with the gates' values, and the backward one those with the product's gradient.
  Offset gates = kNone;
  Offset kernel = kNone;  // [units, G * units]
  Offset bias = kNone;    // Optional, for a GRU: [G * units], added to the state's product.
  // Optional: [sequences, G, units], factors for the state on its way into each gate's product.
  Offset dropout = kNone;
  // Indexed [sequence, step, unit], by the step of the input; the last stride is 1, and the middle
  // one may be negative. Without `all_steps` only the final output is written, at step 0.
  View output;
  RecurrentState start, end;
  // Each is [sequences, steps, units], and absent if no backward pass follows. `previous` is the
  // output that each step starts from. `saved` is the backend's own, and absent for a simple cell.
  Offset previous = kNone, saved = kNone;
  // For a GRU's backward pass: the gradient of the state's product, of the shape of `gates`. In
  // the other cells it equals that of the input's.
  Offset dproduct = kNone;
  bool backwards = false;  // From the last step to the first.
};

// One or two passes that are independent, and so may run side by side.
struct Recurrent {
  RecurrentPass passes[2];
  int32_t pass_count = 1;
  CellKind cell = CellKind::kGru;
  // Optional: [sequences, steps]. A masked step keeps the state, and outputs it or zeros.
  Offset mask = kNone;
  bool zero_masked_output = false;  // Only with `all_steps`.
  bool all_steps = false;
  int64_t sequences = 0, steps = 0, units = 0;
  Activation activation, gate_activation;  // Neither's slope needs its input.
  bool bfloat16 = false;                   // As for Gemm.
};

// Leaves the weights' gradients to a Gemm of `previous` and a ColumnSum.
struct RecurrentBackward {
  Recurrent recurrent;
};

// What becomes of a query that may see no key. Keras has all three, in different layers.
enum class BlindQuery : int32_t {
  kZeros,
  kMean,         // It weighs all keys alike, and its scores have no gradient.
  kLearnedMean,  // The same, but they have the gradient that equal scores would.
};

// For each head, output = dropout(softmax(scale * query key')) value, over the keys that each query
// may see. No backend holds more than a block of the scores, and the backward pass works them out
// again, so memory is linear in length. attention_math.h has the masks and the dropout.
struct Attention {
  Offset query = kNone;   // [sequences, queries, heads, key_size]
  Offset key = kNone;     // [sequences, keys, key_heads, key_size]
  Offset value = kNone;   // [sequences, keys, key_heads, value_size]
  Offset output = kNone;  // [sequences, queries, heads, value_size]
  // [sequences, heads, 2, queries]: each query's greatest score, and the factor that turns the
  // exponentials of the scores less that into probabilities. Absent if no backward pass follows.
  Offset statistics = kNone;
  int64_t sequences = 0, queries = 0, keys = 0;
  int64_t heads = 1,
          key_heads = 1;  // Each run of heads / key_heads heads shares one of the latter.
  int64_t key_size = 0, value_size = 0;
  float scale = 1;

  // A query sees a key if all of these allow it. Here anything but 0 is true, and each is optional.
  Offset query_mask = kNone;             // [sequences, queries]
  Offset key_masks[2] = {kNone, kNone};  // [sequences, keys]
  View pair_mask;                        // Indexed [sequence, head, query]: a row of keys.
  // How many places before and after its own a query sees, up to `queries` and `keys`.
  int64_t reach_back = 0, reach_ahead = 0;
  BlindQuery blind = BlindQuery::kZeros;

  float dropout = 0;
  uint32_t stream = 0;
  int64_t frames = 1;     // The sequences in an example.
  bool bfloat16 = false;  // As for Gemm.
};

struct AttentionBackward {
  Attention attention;
  Offset doutput = kNone, dquery = kNone, dkey = kNone, dvalue = kNone;
};

// clang-format off
#define TRAINSHED_SEQUENCE_OPS(X) \
  X(Recurrent) X(RecurrentBackward) X(Attention) X(AttentionBackward)
// clang-format on

}  // namespace trainshed::trainer
