// One step of a recurrent layer, in both directions at once, apart from the state's products. Those
// are one batched product for each step, over arrays of [passes, gates, sequences, units].
#pragma once

#include <cstdint>

#include "worker/trainer/backend/ops.h"
#include "worker/trainer/backend/recurrent_math.h"
#include "worker/trainer/gpu/kernels/block.h"
#include "worker/trainer/gpu/kernels/elementwise.h"

namespace trainshed::trainer::gpu {

struct StateOperands {
  float* output;
  float* cell;
  int64_t row_stride;
};

struct PassOperands {
  float* gates;
  const float* bias;
  const float* dropout;
  float* previous;
  float* saved;
  float* dproduct;
  Strided output;
  StateOperands from, to;  // In the order of this walk, which may be the backward one.
  bool backwards;
};

// One thread's unit, of one sequence, in one pass.
struct Unit {
  PassOperands pass;
  int64_t sequence, unit;
  int64_t in_products;  // Of its first gate.
};

struct WalkOperands {
  CellActivations activations;
  int64_t sequences, steps, units;
  int gates;
  bool gradients;  // It is the backward operation.
  bool all_steps, zero_masked_output;
  PassOperands first_pass, second_pass;
  const float* mask;
  // What goes into the products, and what comes out of them.
  float* factors;
  const float* products;
  // [passes, sequences, units]: what one step leaves to the next, apart from the products.
  float* carried;
  float* carried_cell;

  TRAINSHED_DEVICE Unit Locate(int64_t index) const {
    const auto [which, in_pass] = Split(index, sequences * units);
    const auto [sequence, unit] = Split(in_pass, units);
    return {which == 0 ? first_pass : second_pass, sequence, unit,
            which * gates * sequences * units + in_pass};
  }
  TRAINSHED_DEVICE float& Factor(const Unit& at, int gate) const {
    return factors[at.in_products + gate * sequences * units];
  }
  TRAINSHED_DEVICE float Product(const Unit& at, int gate) const {
    return products[at.in_products + gate * sequences * units];
  }
  TRAINSHED_DEVICE float Dropout(const Unit& at, int gate) const {
    const float* dropout = at.pass.dropout;
    return dropout != nullptr ? dropout[(at.sequence * gates + gate) * units + at.unit] : 1;
  }
  // The last output or, going backward, its whole gradient.
  TRAINSHED_DEVICE float Carried(const Unit& at, int64_t index) const {
    float sum = carried[index];
    for (int gate = 0; gradients && gate < gates; ++gate) {
      sum += Product(at, gate) * Dropout(at, gate);
    }
    return sum;
  }
};

// Before the first step.
struct RecurrentLoadKernel {
  int64_t count;
  WalkOperands with;

  TRAINSHED_DEVICE void operator()(int64_t index) const {
    const Unit at = with.Locate(index);
    const StateOperands& from = at.pass.from;
    const int64_t place = at.sequence * from.row_stride + at.unit;
    const float output = with.carried[index] = from.output != nullptr ? from.output[place] : 0;
    with.carried_cell[index] = from.cell != nullptr ? from.cell[place] : 0;
    for (int gate = 0; gate < with.gates; ++gate) {
      with.Factor(at, gate) = with.gradients ? 0 : output * with.Dropout(at, gate);
    }
  }
};

// After the last.
struct RecurrentStoreKernel {
  int64_t count;
  WalkOperands with;

  TRAINSHED_DEVICE void operator()(int64_t index) const {
    const Unit at = with.Locate(index);
    const StateOperands& to = at.pass.to;
    const int64_t place = at.sequence * to.row_stride + at.unit;
    if (to.output != nullptr) to.output[place] = with.Carried(at, index);
    if (to.cell != nullptr) to.cell[place] = with.carried_cell[index];
  }
};

template <CellKind kCell>
struct RecurrentStepKernel {
  static constexpr int kGates = GatesOf(kCell);

  int64_t count;
  WalkOperands with;
  int64_t turn;  // How many steps come before this one in the forward pass.

  TRAINSHED_DEVICE void operator()(int64_t index) const {
    const Unit at = with.Locate(index);
    const PassOperands& pass = at.pass;
    const int64_t step = pass.backwards ? with.steps - 1 - turn : turn;
    const int64_t row = at.sequence * with.steps + step, in_saved = row * with.units + at.unit;
    const int64_t in_gates = row * kGates * with.units + at.unit;
    const bool masked = with.mask != nullptr && with.mask[row] == 0;
    const bool silent = masked && with.zero_masked_output;
    float* result = with.all_steps || turn == with.steps - 1
                        ? &pass.output(at.sequence, with.all_steps ? step : 0, at.unit)
                        : nullptr;

    CellUnit<kCell> unit{.output = with.Carried(at, index), .cell = with.carried_cell[index]};
    for (int gate = 0; gate < kGates && !masked; ++gate) {
      unit.gates[gate] = pass.gates[in_gates + gate * with.units];
      if (with.gradients) continue;
      unit.products[gate] = with.Product(at, gate);
      if (pass.bias != nullptr) unit.products[gate] += pass.bias[gate * with.units + at.unit];
    }
    if (with.gradients) {
      if (result != nullptr && !silent) unit.output += *result;
      if (pass.saved != nullptr) unit.saved = pass.saved[in_saved];
      if (!masked) unit.Backward(with.activations, pass.previous[in_saved]);
    } else {
      if (pass.previous != nullptr) pass.previous[in_saved] = unit.output;
      if (!masked) unit.Forward(with.activations);
      if (pass.saved != nullptr) pass.saved[in_saved] = unit.saved;
      if (result != nullptr) *result = silent ? 0 : unit.output;
    }
    with.carried[index] = unit.output;
    with.carried_cell[index] = unit.cell;
    for (int gate = 0; gate < kGates; ++gate) {
      pass.gates[in_gates + gate * with.units] = unit.gates[gate];
      with.Factor(at, gate) =
          with.gradients ? unit.products[gate] : unit.output * with.Dropout(at, gate);
      if (pass.dproduct != nullptr) {
        pass.dproduct[in_gates + gate * with.units] = unit.products[gate];
      }
    }
  }
};

}  // namespace trainshed::trainer::gpu
