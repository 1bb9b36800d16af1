// A step of a sequence is one batched product and one kernel, for both directions together. Each
// gate is a batch of its own, since each has its own dropout.
#include "worker/trainer/gpu/launch/lower.h"

namespace trainshed::trainer::gpu {
namespace {

PassOperands OperandsOf(const RecurrentPass& pass, bool gradients, const Steps& steps) {
  const auto state = [&](const RecurrentState& of) {
    return StateOperands{steps.At(of.arrays[0]), steps.At(of.arrays[1]), of.row_stride};
  };
  return {.gates = steps.At(pass.gates),
          .bias = steps.At(pass.bias),
          .dropout = steps.At(pass.dropout),
          .previous = steps.At(pass.previous),
          .saved = steps.At(pass.saved),
          .dproduct = gradients ? steps.At(pass.dproduct) : nullptr,
          .output = steps.At(pass.output),
          .from = state(gradients ? pass.end : pass.start),
          .to = state(gradients ? pass.start : pass.end),
          .backwards = pass.backwards};
}

// Copies the kernels to [passes, gates, units, units], so that the batches are evenly spaced.
const float* PackKernels(const Recurrent& op, Steps& steps) {
  const int64_t gates = GatesOf(op.cell), units = op.units;
  float* packed = steps.Scratch(op.pass_count * gates * units * units);
  for (int pass = 0; pass < op.pass_count; ++pass) {
    steps.Launch(
        BlendKernel{.count = gates * units * units,
                    .middle = units,
                    .last = units,
                    .out = {packed + pass * gates * units * units, {units * units, units, 1}},
                    .a = {steps.At(op.passes[pass].kernel), {units, gates * units, 1}},
                    .scale = 1});
  }
  return packed;
}

void Walk(const Recurrent& op, bool gradients, Steps& steps) {
  const int64_t units = op.units, state = op.sequences * units;
  const int64_t count = op.pass_count * state, batches = int64_t{op.pass_count} * GatesOf(op.cell);
  const float* kernels = PackKernels(op, steps);
  const WalkOperands with{.activations = {op.activation, op.gate_activation},
                          .sequences = op.sequences,
                          .steps = op.steps,
                          .units = units,
                          .gates = GatesOf(op.cell),
                          .gradients = gradients,
                          .all_steps = op.all_steps,
                          .zero_masked_output = op.zero_masked_output,
                          .first_pass = OperandsOf(op.passes[0], gradients, steps),
                          .second_pass = OperandsOf(op.passes[op.pass_count - 1], gradients, steps),
                          .mask = steps.At(op.mask),
                          .factors = steps.Scratch(batches * state),
                          .products = steps.Scratch(batches * state),
                          .carried = steps.Scratch(count),
                          .carried_cell = steps.Scratch(count)};
  const Product product{.a = {.first = with.factors, .row_stride = units, .batch_stride = state},
                        .b = {kernels, units, /*transposed=*/gradients, units * units},
                        .c = {.first = with.products, .row_stride = units, .batch_stride = state},
                        .m = op.sequences,
                        .n = units,
                        .k = units,
                        .batches = batches,
                        .bfloat16 = op.bfloat16};
  steps.Launch(RecurrentLoadKernel{count, with});
  for (int64_t done = 0; done < op.steps; ++done) {
    const int64_t turn = gradients ? op.steps - 1 - done : done;
    steps.Multiply(product);
    if (op.cell == CellKind::kLstm) {
      steps.Launch(RecurrentStepKernel<CellKind::kLstm>{count, with, turn});
    } else if (op.cell == CellKind::kGru) {
      steps.Launch(RecurrentStepKernel<CellKind::kGru>{count, with, turn});
    } else {
      steps.Launch(RecurrentStepKernel<CellKind::kSimple>{count, with, turn});
    }
  }
  if (gradients) steps.Multiply(product);
  steps.Launch(RecurrentStoreKernel{count, with});
}

}  // namespace

void Lower(const Recurrent& op, Steps& steps) { Walk(op, /*gradients=*/false, steps); }

void Lower(const RecurrentBackward& op, Steps& steps) {
  Walk(op.recurrent, /*gradients=*/true, steps);
}

}  // namespace trainshed::trainer::gpu
