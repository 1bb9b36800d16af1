#include <variant>

#include "worker/trainer/engine/lowering.h"

namespace trainshed::trainer {
namespace {

// Without the operands that differ between the dense and the sparse form.
ConvolutionBackward DescribeBackward(const Tape& tape, const Node& node) {
  const auto& convolution = std::get<layer::Convolution>(node.layer);
  return {.kernel = tape.Weight(convolution.kernel).offset,
          .images = tape.Frames(node.output),
          .window = convolution.window,
          .filters = static_cast<int32_t>(tape.Columns(node.output)),
          .groups = convolution.groups,
          .bfloat16 = node.bfloat16};
}

// All but the bias's gradient. `positions` is nowhere, and `picks` 0, for the dense form.
void ConvolveBackward(Tape& tape, const Node& node, Ref dy, Ref positions, int32_t picks) {
  ProgramBuilder& b = tape.builder();
  const Tape::WeightGradient dkernel =
      tape.ClaimGradient(std::get<layer::Convolution>(node.layer).kernel);
  const InputGradient dx(tape, node.inputs[0], /*may_accumulate=*/!positions);
  ConvolutionBackward op = DescribeBackward(tape, node);
  if (dkernel.at != kNone) op.x = b.Use(tape.Value(node.inputs[0]));
  op.dy = b.Use(dy);
  op.dx = b.Use(dx.at);
  op.accumulate_dx = dx.accumulate;
  op.dkernel = dkernel.at;
  op.positions = b.Use(positions);
  op.picks = picks;
  op.accumulate = dkernel.accumulate;
  if (dkernel.at != kNone || dx.at) b.Emit(op);
  dx.AddTo(tape);
}

bool PrefersSparse(const Tape& tape, const Node& node, int32_t picks) {
  ConvolutionBackward op = DescribeBackward(tape, node);
  op.x = op.dy = op.positions = 0;
  op.dx = tape.WantsGradient(node.inputs[0]) ? 0 : kNone;
  op.dkernel = tape.layout().gradients[std::get<layer::Convolution>(node.layer).kernel];
  op.picks = picks;
  return op.groups == 1 && tape.builder().costs().PrefersSparse(op);
}

Pool DescribePool(Tape& tape, const Node& node, Ref positions) {
  const auto& pool = std::get<layer::Pool>(node.layer);
  return {.positions = tape.builder().Use(positions),
          .mask = tape.builder().Use(tape.Value(node.mask)),
          .images = tape.Frames(node.output),
          .window = pool.window,
          .maximum = pool.maximum};
}

// Also does the backward pass of the nodes in Fusion::Before, which then get no gradient.
void UnPool(Tape& tape, const Node& node, Ref positions, Ref dy) {
  ProgramBuilder& b = tape.builder();
  const auto [activate, convolution] = tape.fusion().Before(node);
  if (activate != nullptr) {
    b.Emit(ActivateBackward{.value = b.Use(tape.Value(node.output)),
                            .dy = b.Use(dy),
                            .dx = b.Use(dy),
                            .count = tape.Count(node.output),
                            .activation = std::get<layer::Activate>(activate->layer).activation});
  }
  if (convolution != nullptr) {
    AddBiasGradient(tape, std::get<layer::Convolution>(convolution->layer).bias, dy,
                    tape.Rows(node.output), tape.Columns(node.output));
    const Window& window = std::get<layer::Pool>(node.layer).window;
    if (const int32_t picks = window.out_height * window.out_width;
        PrefersSparse(tape, *convolution, picks)) {
      ConvolveBackward(tape, *convolution, dy, positions, picks);
      return;
    }
  }
  const Ref dx = tape.NewGradient(node.inputs[0]);
  b.Emit(
      PoolBackward{.pool = DescribePool(tape, node, positions), .dy = b.Use(dy), .dx = b.Use(dx)});
  if (convolution != nullptr) {
    ConvolveBackward(tape, *convolution, dx, {}, 0);
  } else {
    tape.AddGradient((activate != nullptr ? activate : &node)->inputs[0], dx);
  }
}

}  // namespace

void Lower(Tape& tape, const Node& node, const layer::Convolution& convolution) {
  ProgramBuilder& b = tape.builder();
  const bool only_pooled = tape.fusion().OnlyPooled(node);
  b.Emit(Convolution{.x = b.Use(tape.Value(node.inputs[0])),
                     .kernel = b.Use(tape.Weight(convolution.kernel)),
                     .y = b.Use(tape.NewValue(node.output)),
                     .bias = b.Use(tape.Weight(convolution.bias)),
                     .images = tape.Frames(node.output),
                     .window = convolution.window,
                     .filters = static_cast<int32_t>(tape.Columns(node.output)),
                     .activation = EpilogueOf(tape, node),
                     .only_pooled = only_pooled,
                     .groups = convolution.groups,
                     .bfloat16 = node.bfloat16});
  if (only_pooled) b.HoldThroughNext();
  tape.OnBackward(node, [&tape, &node, bias = convolution.bias](Ref dy) {
    AddBiasGradient(tape, node, bias, dy);
    ConvolveBackward(tape, node, dy, {}, 0);
  });
}

// Its forward pass is a convolution's backward pass, and the other way round.
void Lower(Tape& tape, const Node& node, const layer::TransposedConvolution& transposed) {
  ProgramBuilder& b = tape.builder();
  const TensorId x = node.inputs[0];
  const int64_t rows = tape.Rows(node.output), columns = tape.Columns(node.output);
  const ConvolutionBackward adjoint = {.kernel = tape.Weight(transposed.kernel).offset,
                                       .images = tape.Frames(x),
                                       .window = transposed.window,
                                       .filters = static_cast<int32_t>(tape.Columns(x)),
                                       .bfloat16 = node.bfloat16};
  const Ref y = tape.NewValue(node.output);
  ConvolutionBackward forward = adjoint;
  if (transposed.bias != kAbsent) {
    b.Emit(Blend{.out = {b.Use(y), {0, columns, 1}},
                 .a = {b.Use(tape.Weight(transposed.bias)), {0, 0, 1}},
                 .extents = {1, rows, columns}});
    forward.accumulate_dx = true;
  }
  forward.dy = b.Use(tape.Value(x));
  forward.dx = b.Use(y);
  b.Emit(forward);
  tape.OnBackward(node, [=, &tape, &b](Ref dy) {
    AddBiasGradient(tape, transposed.bias, dy, rows, columns);
    if (const Tape::WeightGradient dkernel = tape.ClaimGradient(transposed.kernel);
        dkernel.at != kNone) {
      ConvolutionBackward op = adjoint;
      op.x = b.Use(dy);
      op.dy = b.Use(tape.Value(x));
      op.dkernel = dkernel.at;
      op.accumulate = dkernel.accumulate;
      b.Emit(op);
    }
    if (const Ref dx = tape.NewGradient(x)) {
      b.Emit(Convolution{.x = b.Use(dy),
                         .kernel = adjoint.kernel,
                         .y = b.Use(dx),
                         .images = adjoint.images,
                         .window = adjoint.window,
                         .filters = adjoint.filters,
                         .bfloat16 = adjoint.bfloat16});
      tape.AddGradient(x, dx);
    }
  });
}

void Lower(Tape& tape, const Node& node, const layer::Pool& pool) {
  ProgramBuilder& b = tape.builder();
  const Ref positions = pool.maximum && tape.WantsGradient(node.output)
                            ? b.NewBuffer(tape.Count(node.output))
                            : Ref{};
  Pool op = DescribePool(tape, node, positions);
  op.x = b.Use(tape.Value(node.inputs[0]));
  op.y = b.Use(tape.NewValue(node.output));
  b.Emit(op);
  tape.OnBackward(node, [&tape, &node, positions](Ref dy) { UnPool(tape, node, positions, dy); });
}

}  // namespace trainshed::trainer
