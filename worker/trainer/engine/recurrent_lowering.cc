// Only the state's product is taken step by step. The input's, and the gradients of all weights,
// are products over all steps at once.
#include <vector>

#include "worker/trainer/engine/lowering.h"

namespace trainshed::trainer {
namespace {

class RecurrentLowering {
 public:
  RecurrentLowering(Tape& tape, const Node& node, const layer::Recurrent& layer)
      : tape_(tape),
        b_(tape.builder()),
        node_(node),
        layer_(layer),
        x_(node.inputs[0]),
        gates_(GatesOf(layer.cell)),
        width_(gates_ * layer.units),
        steps_(tape.ShapeOf(x_)[0]),
        rows_(tape.Rows(x_)),
        features_(tape.Columns(x_)) {}

  void Forward() {
    passes_.reserve(layer_.passes.size());
    for (const layer::Recurrent::Pass& pass : layer_.passes) passes_.push_back(Prepare(pass));
    std::vector<Ref> starts(node_.inputs.size() - 1);
    for (size_t i = 0; i < starts.size(); ++i) starts[i] = tape_.Value(node_.inputs[i + 1]);
    b_.Emit(Describe(tape_.NewValue(node_.output), starts));
  }

  void Backward(Ref dy) const {
    std::vector<Ref> dstarts(node_.inputs.size() - 1);
    for (size_t i = 0; i < dstarts.size(); ++i) dstarts[i] = tape_.NewGradient(node_.inputs[i + 1]);
    RecurrentBackward op{Describe(dy, dstarts)};
    Ref dproducts[2];
    for (size_t i = 0; i < passes_.size(); ++i) {
      dproducts[i] = gru() ? b_.NewBuffer(rows_ * width_) : passes_[i].gates;
      if (gru()) op.recurrent.passes[i].dproduct = b_.Use(dproducts[i]);
    }
    b_.Emit(op);
    for (size_t i = 0; i < dstarts.size(); ++i) tape_.AddGradient(node_.inputs[i + 1], dstarts[i]);

    const Ref dx = tape_.NewGradient(x_);
    for (size_t i = 0; i < passes_.size(); ++i) {
      const layer::Recurrent::Pass& pass = layer_.passes[i];
      const PassBuffers& buffers = passes_[i];
      BiasGradient(pass.bias, buffers.gates, dproducts[i]);
      KernelGradient(pass.recurrent_kernel, buffers.state, dproducts[i]);
      KernelGradient(pass.kernel, buffers.input, buffers.gates);
      if (dx) InputGradient(pass, buffers, dx, /*accumulate=*/i > 0);
    }
    tape_.AddGradient(x_, dx);
  }

 private:
  // What a kernel is multiplied by: [rows, columns]. With dropout each of `groups` runs of gates
  // sees it times factors of its own, which are [sequences, groups, columns].
  struct Factor {
    Ref values, dropout;
    int64_t columns = 0, groups = 1;
  };
  struct PassBuffers {
    Factor input, state;
    Ref gates, saved;
  };

  bool gru() const { return layer_.cell == CellKind::kGru; }

  void Drop(const Factor& factor, int64_t group, Ref from, Ref to, bool accumulate) const {
    const int64_t columns = factor.columns;
    b_.Emit(Blend{
        .out = {b_.Use(to), {steps_ * columns, columns, 1}},
        .a = {b_.Use(from), {steps_ * columns, columns, 1}},
        .b = {b_.Use(factor.dropout.Skipping(group * columns)), {factor.groups * columns, 0, 1}},
        .extents = {tape_.Frames(x_), steps_, columns},
        .accumulate = accumulate});
  }

  Ref Dropped(const Factor& factor, int64_t group) const {
    if (!factor.dropout) return factor.values;
    const Ref dropped = b_.NewBuffer(rows_ * factor.columns);
    Drop(factor, group, factor.values, dropped, /*accumulate=*/false);
    return dropped;
  }

  void DrawDropout(Factor& factor, float rate, uint32_t stream, int64_t groups) const {
    if (rate == 0 || !tape_.training()) return;
    const int64_t count = tape_.model().tensors[x_].frames * groups * factor.columns;
    factor.groups = groups;
    factor.dropout = EmitDraw(tape_, {.count = count, .stream = stream, .rate = rate});
  }

  // clang-format off
  PassBuffers Prepare(const layer::Recurrent::Pass& pass) const {
    PassBuffers buffers{.input = {.values = tape_.Value(x_), .columns = features_},
                        .state = {.columns = layer_.units},
                        .gates = b_.NewBuffer(rows_ * width_)};
    if (tape_.WantsGradient(node_.output)) {
      buffers.state.values = b_.NewBuffer(rows_ * layer_.units);
      if (layer_.cell != CellKind::kSimple) buffers.saved = b_.NewBuffer(rows_ * layer_.units);
    }
    DrawDropout(buffers.state, pass.recurrent_dropout, pass.stream + 1, gates_);
    // Keras draws for each gate only when it does so for the state too.
    DrawDropout(buffers.input, pass.dropout, pass.stream, buffers.state.groups);

    const Ref bias = tape_.Weight(pass.bias);
    const int64_t run = width_ / buffers.input.groups;
    for (int64_t group = 0; group < buffers.input.groups; ++group) {
      const Ref input = Dropped(buffers.input, group);
      b_.Emit(Gemm{.a = b_.Use(input),
                   .b = b_.Use(tape_.Weight(pass.kernel).Skipping(group * run)),
                   .c = b_.Use(buffers.gates.Skipping(group * run)),
                   .bias = bias ? b_.Use(bias.Skipping(group * run)) : kNone,
                   .m = rows_, .n = run, .k = features_,
                   .lda = features_, .ldb = width_, .ldc = width_, .bfloat16 = node_.bfloat16});
    }
    return buffers;
  }

  // A GRU's bias has a second row, for the state's product.
  void BiasGradient(VariableId bias, Ref dinput_product, Ref dstate_product) const {
    const Tape::WeightGradient dbias = tape_.ClaimGradient(bias);
    for (int row = 0; dbias.at != kNone && row < (gru() ? 2 : 1); ++row) {
      b_.Emit(ColumnSum{.x = b_.Use(row == 0 ? dinput_product : dstate_product),
                        .out = dbias.at + Words(row * width_),
                        .rows = rows_, .columns = width_, .accumulate = dbias.accumulate});
    }
  }

  void KernelGradient(VariableId kernel, const Factor& factor, Ref dproduct) const {
    const Tape::WeightGradient dkernel = tape_.ClaimGradient(kernel);
    const int64_t run = width_ / factor.groups;
    for (int64_t group = 0; dkernel.at != kNone && group < factor.groups; ++group) {
      const Ref values = Dropped(factor, group);
      b_.Emit(Gemm{.a = b_.Use(values),
                   .b = b_.Use(dproduct.Skipping(group * run)),
                   .c = dkernel.at + Words(group * run),
                   .m = factor.columns, .n = run, .k = rows_,
                   .lda = factor.columns, .ldb = width_, .ldc = width_, .transpose_a = true,
                   .accumulate = dkernel.accumulate, .bfloat16 = node_.bfloat16});
    }
  }

  void InputGradient(const layer::Recurrent::Pass& pass, const PassBuffers& buffers, Ref dx,
                     bool accumulate) const {
    const Factor& input = buffers.input;
    const int64_t run = width_ / input.groups;
    for (int64_t group = 0; group < input.groups; ++group) {
      const Ref dinput = input.dropout ? b_.NewBuffer(rows_ * features_) : dx;
      b_.Emit(Gemm{.a = b_.Use(buffers.gates.Skipping(group * run)),
                   .b = b_.Use(tape_.Weight(pass.kernel).Skipping(group * run)),
                   .c = b_.Use(dinput),
                   .m = rows_, .n = features_, .k = run,
                   .lda = width_, .ldb = width_, .ldc = features_, .transpose_b = true,
                   .accumulate = accumulate && !input.dropout, .bfloat16 = node_.bfloat16});
      if (input.dropout) Drop(input, group, dinput, dx, accumulate || group > 0);
    }
  }
  // clang-format on

  // `y` and `starts` are the node's output and first states, or else their gradients.
  Recurrent Describe(Ref y, const std::vector<Ref>& starts) const {
    Recurrent op{.pass_count = static_cast<int32_t>(passes_.size()),
                 .cell = layer_.cell,
                 .mask = b_.Use(tape_.Value(node_.mask)),
                 .zero_masked_output = layer_.zero_masked_output,
                 .all_steps = layer_.all_steps,
                 .sequences = tape_.Frames(x_),
                 .steps = steps_,
                 .units = layer_.units,
                 .activation = layer_.activation,
                 .gate_activation = layer_.gate_activation,
                 .bfloat16 = node_.bfloat16};
    const int64_t columns = op.pass_count * op.units, kept = op.all_steps ? steps_ : 1;
    const int64_t length = ElementCount(tape_.ShapeOf(node_.output));
    for (int i = 0; i < op.pass_count; ++i) {
      const layer::Recurrent::Pass& pass = layer_.passes[i];
      const Ref bias = tape_.Weight(pass.bias);
      // A lone backward pass gives its outputs in the order in which it makes them.
      const bool reversed = op.pass_count == 1 && pass.backwards;
      op.passes[i] = {.gates = b_.Use(passes_[i].gates),
                      .kernel = b_.Use(tape_.Weight(pass.recurrent_kernel)),
                      .bias = gru() && bias ? b_.Use(bias.Skipping(width_)) : kNone,
                      .dropout = b_.Use(passes_[i].state.dropout),
                      .output = {b_.Use(y.Skipping(reversed ? (kept - 1) * columns : i * op.units)),
                                 {length, reversed ? -columns : columns, 1}},
                      .start = {.row_stride = op.units},
                      .end = {.row_stride = length},
                      .previous = b_.Use(passes_[i].state.values),
                      .saved = b_.Use(passes_[i].saved),
                      .backwards = pass.backwards};
      for (int array = 0; array < StatesOf(op.cell); ++array) {
        const int index = i * StatesOf(op.cell) + array;
        if (!starts.empty()) op.passes[i].start.arrays[array] = b_.Use(starts[index]);
        if (!layer_.returns_state) continue;
        op.passes[i].end.arrays[array] = b_.Use(y.Skipping(kept * columns + index * op.units));
      }
    }
    return op;
  }

  Tape& tape_;
  ProgramBuilder& b_;
  const Node& node_;
  const layer::Recurrent& layer_;
  const TensorId x_;
  const int64_t gates_, width_, steps_, rows_, features_;
  std::vector<PassBuffers> passes_;
};

}  // namespace

void Lower(Tape& tape, const Node& node, const layer::Recurrent& recurrent) {
  RecurrentLowering lowering(tape, node, recurrent);
  lowering.Forward();
  tape.OnBackward(node, [lowering](Ref dy) { lowering.Backward(dy); });
}

}  // namespace trainshed::trainer
