// One unit of one step of each kind of recurrent cell, forward and backward.
#pragma once

#include "worker/trainer/backend/activation_math.h"
#include "worker/trainer/backend/ops.h"

namespace trainshed::trainer {

struct CellActivations {
  Activation main, gate;
};

template <CellKind kCell>
struct CellUnit {
  // This unit's elements of RecurrentPass::gates and ::saved.
  float gates[GatesOf(kCell)];
  float saved;
  // For each gate, the product of the previous output (times that gate's dropout) and that gate's
  // columns of the kernel, plus the bias. Forward reads it, and Backward writes its gradient.
  float products[GatesOf(kCell)];
  // The state, which Forward advances. Backward takes its gradient one step back, less the part
  // that passes through the products.
  float output, cell;

  TRAINSHED_HOST_DEVICE void Forward(const CellActivations& f) {
    if constexpr (kCell == CellKind::kSimple) {
      output = gates[0] = Apply(f.main, gates[0] + products[0]);
    } else if constexpr (kCell == CellKind::kGru) {
      const float update = gates[0] = Apply(f.gate, gates[0] + products[0]);
      const float reset = gates[1] = Apply(f.gate, gates[1] + products[1]);
      const float candidate = gates[2] = Apply(f.main, gates[2] + reset * products[2]);
      saved = products[2];
      output = update * output + (1 - update) * candidate;
    } else {
      const float input = gates[0] = Apply(f.gate, gates[0] + products[0]);
      const float forget = gates[1] = Apply(f.gate, gates[1] + products[1]);
      const float candidate = gates[2] = Apply(f.main, gates[2] + products[2]);
      gates[3] = Apply(f.gate, gates[3] + products[3]);
      saved = cell;
      cell = forget * cell + input * candidate;
      output = gates[3] * Apply(f.main, cell);
    }
  }

  // `previous` is the output that the step started from, without dropout.
  TRAINSHED_HOST_DEVICE void Backward(const CellActivations& f, float previous) {
    if constexpr (kCell == CellKind::kSimple) {
      products[0] = gates[0] = output * Slope(f.main, gates[0]);
      output = 0;
    } else if constexpr (kCell == CellKind::kGru) {
      const float update = gates[0], reset = gates[1], candidate = gates[2];
      gates[2] = output * (1 - update) * Slope(f.main, candidate);
      products[2] = gates[2] * reset;
      products[1] = gates[1] = gates[2] * saved * Slope(f.gate, reset);
      products[0] = gates[0] = output * (previous - candidate) * Slope(f.gate, update);
      output *= update;
    } else {
      const float input = gates[0], forget = gates[1], candidate = gates[2], open = gates[3];
      const float squashed = Apply(f.main, forget * saved + input * candidate);
      cell += output * open * Slope(f.main, squashed);
      products[0] = gates[0] = cell * candidate * Slope(f.gate, input);
      products[1] = gates[1] = cell * saved * Slope(f.gate, forget);
      products[2] = gates[2] = cell * input * Slope(f.main, candidate);
      products[3] = gates[3] = output * squashed * Slope(f.gate, open);
      cell *= forget;
      output = 0;
    }
  }
};

}  // namespace trainshed::trainer
