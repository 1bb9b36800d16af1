// The operations on sequences.
#pragma once

#include <cstdint>

#include "worker/trainer/backend/activation.h"
#include "worker/trainer/backend/operands.h"

namespace trainshed::trainer {

// One pass over a sequence, from a state of zeros. G is 3 for a GRU (z, r, h, with the reset gate
// applied after the product) and 4 for an LSTM (i, f, c, o); recurrent_math.h has one step of each.
struct RecurrentPass {
  Offset projected = kNone;  // [sequences, steps, G * units]: the input's product, with its bias.
  Offset kernel = kNone;     // [units, G * units]
  Offset bias = kNone;       // Optional, for a GRU: [G * units], added to the state's product.
  // Optional: [sequences, G, units], factors for the state on its way into each gate's product.
  Offset dropout = kNone;
  // Indexed [sequence, step, unit], by the step of the input; the last stride is 1, and the middle
  // one may be negative. Without `all_steps` only the final state is written, at step 0.
  View output;
  // Absent if no backward pass follows. Room for kSavedPerUnit * sequences * steps * units floats,
  // in any layout that the backend likes.
  Offset saved = kNone;
  bool backwards = false;  // From the last step to the first.

  // For the backward pass, in which `projected` and `output` are absent and `saved` may be spoilt.
  View doutput;
  Offset dprojected = kNone;
  Offset dkernel = kNone, dbias = kNone;  // Each is optional.
};
constexpr int kSavedPerUnit = 6;

// One or two passes that are independent, and so may run side by side.
struct Recurrent {
  RecurrentPass passes[2];
  int32_t pass_count = 1;
  bool lstm = false;
  // Optional: [sequences, steps]. A masked step keeps the state, and outputs it or zeros.
  Offset mask = kNone;
  bool zero_masked_output = false;  // Only with `all_steps`.
  bool all_steps = false;
  int64_t sequences = 0, steps = 0, units = 0;
  Activation activation, gate_activation;  // Neither's slope needs its input.
  bool bfloat16 = false;                   // As for Gemm.
};

struct RecurrentBackward {
  Recurrent recurrent;
  bool accumulate = false;  // Into dkernel and dbias.
};

// clang-format off
#define TRAINSHED_SEQUENCE_OPS(X) \
  X(Recurrent) X(RecurrentBackward)
// clang-format on

}  // namespace trainshed::trainer
