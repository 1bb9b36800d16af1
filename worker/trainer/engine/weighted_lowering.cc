#include <variant>

#include "worker/trainer/engine/lowering.h"

namespace trainshed::trainer {

Activation EpilogueOf(const Tape& tape, const Node& node) {
  const Node* epilogue = tape.fusion().EpilogueOf(node);
  return epilogue == nullptr ? Activation{} : std::get<layer::Activate>(epilogue->layer).activation;
}

void AddBiasGradient(Tape& tape, VariableId bias, Ref dy, int64_t rows, int64_t columns) {
  const Tape::WeightGradient gradient = tape.ClaimGradient(bias);
  if (gradient.at == kNone) return;
  tape.builder().Emit(ColumnSum{.x = tape.builder().Use(dy),
                                .out = gradient.at,
                                .rows = rows,
                                .columns = columns,
                                .accumulate = gradient.accumulate});
}

void AddBiasGradient(Tape& tape, const Node& node, VariableId bias, Ref dy) {
  const int64_t columns = tape.Columns(node.output);
  if (!tape.fusion().CancelsBias(node)) {
    return AddBiasGradient(tape, bias, dy, tape.Rows(node.output), columns);
  }
  const Tape::WeightGradient gradient = tape.ClaimGradient(bias);
  if (gradient.at == kNone || gradient.accumulate) return;
  tape.builder().Emit(
      Blend{.out = tape.builder().UseFlat({gradient.at}), .extents = {1, 1, columns}, .scale = 0});
}

void Lower(Tape& tape, const Node& node, const layer::Dense& dense) {
  ProgramBuilder& b = tape.builder();
  const TensorId x = node.inputs[0];
  const int64_t rows = tape.Rows(x), features = tape.Columns(x), units = tape.Columns(node.output);
  const Offset kernel = b.Use(tape.Weight(dense.kernel));
  // clang-format off
  b.Emit(Gemm{.a = b.Use(tape.Value(x)), .b = kernel, .c = b.Use(tape.NewValue(node.output)),
              .bias = b.Use(tape.Weight(dense.bias)),
              .m = rows, .n = units, .k = features, .lda = features, .ldb = units, .ldc = units,
              .activation = EpilogueOf(tape, node), .bfloat16 = node.bfloat16});
  tape.OnBackward(node, [=, &tape, &node, &b](Ref dy) {
    AddBiasGradient(tape, node, dense.bias, dy);
    if (const Tape::WeightGradient dkernel = tape.ClaimGradient(dense.kernel); dkernel.at != kNone) {
      b.Emit(Gemm{.a = b.Use(tape.Value(x)), .b = b.Use(dy), .c = dkernel.at,
                  .m = features, .n = units, .k = rows, .lda = features, .ldb = units, .ldc = units,
                  .transpose_a = true, .accumulate = dkernel.accumulate, .bfloat16 = node.bfloat16});
    }
    if (const InputGradient dx(tape, x); dx.at) {
      b.Emit(Gemm{.a = b.Use(dy), .b = kernel, .c = b.Use(dx.at),
                  .m = rows, .n = features, .k = units, .lda = units, .ldb = units, .ldc = features,
                  .transpose_b = true, .accumulate = dx.accumulate, .bfloat16 = node.bfloat16});
      dx.AddTo(tape);
    }
  });
  // clang-format on
}

void Lower(Tape& tape, const Node& node, const layer::Normalize& normalize) {
  ProgramBuilder& b = tape.builder();
  const TensorId x = node.inputs[0];
  const NormKind kind =
      normalize.kind == NormKind::kBatch && !tape.training() ? NormKind::kFrozen : normalize.kind;
  const int64_t rows = tape.Count(x) / normalize.columns;
  const Ref statistics = b.NewBuffer(2 * (kind == NormKind::kLayer ? rows : normalize.columns));
  // A pass that is repeated must not move the moving statistics again.
  const bool moving = kind != NormKind::kBatch || !tape.repeating();
  const auto describe = [=, &tape, &node, &b](Ref y) {
    return Normalize{.kind = kind,
                     .x = b.Use(tape.Value(x)),
                     .y = b.Use(y),
                     .gamma = b.Use(tape.Weight(normalize.gamma)),
                     .beta = b.Use(tape.Weight(normalize.beta)),
                     .moving_mean = moving ? b.Use(tape.Weight(normalize.mean)) : kNone,
                     .moving_variance = moving ? b.Use(tape.Weight(normalize.variance)) : kNone,
                     .statistics = b.Use(statistics),
                     .mask = kind == NormKind::kBatch ? b.Use(tape.Value(node.mask)) : kNone,
                     .rows = rows,
                     .columns = normalize.columns,
                     .epsilon = normalize.epsilon,
                     .momentum = normalize.momentum,
                     .activation = normalize.activation};
  };
  const TensorId residual = node.inputs.size() > 1 ? node.inputs[1] : kAbsent;
  Normalize forward = describe(tape.NewValue(node.output));
  forward.residual = b.Use(tape.Value(residual));
  b.Emit(forward);
  tape.OnBackward(node, [=, &tape, &node, &b](Ref dy) {
    const Tape::WeightGradient dgamma = tape.ClaimGradient(normalize.gamma);
    const Tape::WeightGradient dbeta = tape.ClaimGradient(normalize.beta);
    const bool in_place = kind != NormKind::kLayer && residual == kAbsent && tape.WantsGradient(x);
    const bool reads_output =
        residual != kAbsent && normalize.activation.kind != ActivationKind::kLinear;
    const Ref dx = in_place ? dy : tape.NewGradient(x);
    b.Emit(NormalizeBackward{.normalize = describe(reads_output ? tape.Value(node.output) : Ref{}),
                             .dy = b.Use(dy),
                             .dx = b.Use(dx),
                             .dgamma = dgamma.at,
                             .dbeta = dbeta.at,
                             .accumulate = dgamma.accumulate || dbeta.accumulate});
    tape.AddGradient(x, dx);
    if (residual != kAbsent) tape.AddGradient(residual, dy);
  });
}

}  // namespace trainshed::trainer
