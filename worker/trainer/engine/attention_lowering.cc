// The projections around attention are Dense nodes, so this is one operation each way.
#include "worker/trainer/engine/lowering.h"

namespace trainshed::trainer {

void Lower(Tape& tape, const Node& node, const layer::Attention& attention) {
  ProgramBuilder& b = tape.builder();
  const int64_t frames = attention.op.frames * tape.model().tensors[node.output].frames;
  const int64_t sequences = tape.examples() * frames;
  const Ref statistics =
      tape.WantsGradient(node.output)
          ? b.NewBuffer(2 * sequences * attention.op.heads * attention.op.queries)
          : Ref{};
  const auto describe = [=, &tape, &node, &b] {
    const auto use = [&](TensorId id) { return b.Use(tape.Value(id)); };
    Attention op = attention.op;
    op.query = use(node.inputs[0]);
    op.key = use(node.inputs[1]);
    op.value = use(node.inputs[2]);
    op.output = use(node.output);
    op.statistics = b.Use(statistics);
    op.query_mask = use(attention.query_mask);
    op.key_masks[0] = use(attention.key_mask);
    op.key_masks[1] = use(attention.value_mask);
    op.pair_mask.at = use(attention.pair_mask);
    op.sequences = sequences;
    op.frames = frames;
    op.bfloat16 = node.bfloat16;
    if (!tape.training()) op.dropout = 0;
    return op;
  };
  tape.NewValue(node.output);
  b.Emit(describe());
  tape.OnBackward(node, [=, &tape, &node, &b](Ref dy) {
    // The operation writes all three, even one that nothing needs.
    Ref gradients[3];
    for (int i = 0; i < 3; ++i) {
      gradients[i] = tape.NewGradient(node.inputs[i]);
      if (!gradients[i]) gradients[i] = b.NewBuffer(tape.Count(node.inputs[i]));
    }
    b.Emit(AttentionBackward{.attention = describe(),
                             .doutput = b.Use(dy),
                             .dquery = b.Use(gradients[0]),
                             .dkey = b.Use(gradients[1]),
                             .dvalue = b.Use(gradients[2])});
    for (int i = 0; i < 3; ++i) tape.AddGradient(node.inputs[i], gradients[i]);
  });
}

}  // namespace trainshed::trainer
