// The kinds of node that work on sequences.
#pragma once

#include <cstdint>
#include <vector>

#include "worker/trainer/backend/ops.h"
#include "worker/trainer/model/tensor.h"

namespace trainshed::trainer::layer {

// Its inputs are the sequence and, optionally, each array of each pass's first state.
struct Recurrent {
  struct Pass {
    VariableId kernel = kAbsent, recurrent_kernel = kAbsent, bias = kAbsent;
    bool backwards = false;
    float dropout = 0, recurrent_dropout = 0;
    uint32_t stream = 0;  // For the input's dropout. The state's has the next.
  };
  std::vector<Pass> passes;  // The outputs of two lie side by side, both in the input's order.
  CellKind cell = CellKind::kGru;
  bool all_steps = false, zero_masked_output = false;
  // The output is then flat, and ends with each array of each pass's last state.
  bool returns_state = false;
  int64_t units = 0;
  Activation activation, gate_activation;
};

// Its inputs are the query, the key and the value, and then the masks that are named here.
struct Attention {
  trainer::Attention op;  // For one frame, and without operands.
  TensorId query_mask = kAbsent, key_mask = kAbsent, value_mask = kAbsent, pair_mask = kAbsent;
};

// clang-format off
#define TRAINSHED_SEQUENCE_NODES(X) \
  X(Recurrent) X(Attention)
// clang-format on

}  // namespace trainshed::trainer::layer
