#include <utility>

#include "worker/trainer/engine/lowering.h"
#include "worker/trainer/engine/maps.h"

namespace trainshed::trainer {
namespace {

void CollectLookups(Tape& tape, const Node& node, VariableId table, Ref indices, Ref dy) {
  ProgramBuilder& b = tape.builder();
  const SparseGradient& sparse = tape.layout().sparse[table];
  const int64_t columns = tape.Columns(node.output);
  const int64_t lookups = tape.model().tensors[node.inputs[0]].per_example();
  const int64_t first = tape.ClaimLookups(table, lookups);
  b.Emit(Collect{.from = b.Use(indices),
                 .to = sparse.indices + Words(first),
                 .examples = tape.examples(),
                 .words = lookups,
                 .to_stride = sparse.per_example});
  if (dy == Ref{sparse.rows}) return;
  b.Emit(Collect{.from = b.Use(dy),
                 .to = sparse.rows + Words(first * columns),
                 .examples = tape.examples(),
                 .words = lookups * columns,
                 .to_stride = sparse.per_example * columns});
}

void ScatterLookups(Tape& tape, const Node& node, VariableId table, Ref indices, Ref dy) {
  ProgramBuilder& b = tape.builder();
  const Shape& shape = tape.model().variables[table].shape;
  const Tape::WeightGradient gradient = tape.ClaimGradient(table);
  if (!gradient.accumulate) {
    b.Emit(
        Blend{.out = b.UseFlat({gradient.at}), .extents = {1, 1, ElementCount(shape)}, .scale = 0});
  }
  b.Emit(Scatter{.dy = b.Use(dy),
                 .indices = b.Use(indices),
                 .out = gradient.at,
                 .count = tape.Count(node.inputs[0]),
                 .columns = shape[1]});
}

}  // namespace

void Lower(Tape& tape, const Node& node, const layer::Embedding& embedding) {
  ProgramBuilder& b = tape.builder();
  const int64_t count = tape.Count(node.inputs[0]), columns = tape.Columns(node.output);
  Ref indices = tape.Value(node.inputs[0]), faults;
  if (!tape.model().tensors[node.inputs[0]].indices) {
    const Ref computed = std::exchange(indices, b.NewBuffer(count));
    faults = b.NewBuffer(count);
    b.Emit(ToIndices{b.Use(computed), b.Use(indices), b.Use(faults), count,
                     static_cast<int32_t>(tape.model().variables[embedding.table].shape[0])});
  }
  b.Emit(Gather{.table = b.Use(tape.Weight(embedding.table)),
                .indices = b.Use(indices),
                .out = b.Use(tape.NewValue(node.output)),
                .count = count,
                .columns = columns});
  // A computed index that names no row gives NaN, as it does on JAX, and the loss reports that.
  if (faults) {
    EmitMap(b, {.accumulate = true}, {count, columns},
            {{tape.Value(node.output), {columns, 1}}, {faults, {1, 0}}});
  }
  // The only lookup of a whole batch needs no collecting.
  if (const SparseGradient& sparse = tape.layout().sparse[embedding.table];
      !tape.layout().split && sparse.per_example * tape.examples() == tape.Count(node.inputs[0])) {
    tape.OfferGradient(node.output, {sparse.rows});
  }
  tape.OnBackward(node, [&tape, &node, indices, table = embedding.table](Ref dy) {
    if (tape.layout().sparse[table].per_example > 0) {
      CollectLookups(tape, node, table, indices, dy);
    } else {
      ScatterLookups(tape, node, table, indices, dy);
    }
  });
}

}  // namespace trainshed::trainer
