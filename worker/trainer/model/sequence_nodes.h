// The kinds of node that work on sequences.
#pragma once

#include <cstdint>
#include <vector>

#include "worker/trainer/backend/ops.h"
#include "worker/trainer/model/tensor.h"

namespace trainshed::trainer::layer {

struct Recurrent {
  struct Pass {
    VariableId kernel = kAbsent, recurrent_kernel = kAbsent, bias = kAbsent;
    bool backwards = false;
    float dropout = 0, recurrent_dropout = 0;
    uint32_t stream = 0;  // For the input's dropout. The state's has the next.
  };
  std::vector<Pass> passes;  // The outputs of two lie side by side, both in the input's order.
  bool lstm = false;
  bool all_steps = false, zero_masked_output = false;
  int64_t units = 0;
  Activation activation, gate_activation;
};

// clang-format off
#define TRAINSHED_SEQUENCE_NODES(X) \
  X(Recurrent)
// clang-format on

}  // namespace trainshed::trainer::layer
