#include <algorithm>
#include <cstddef>
#include <vector>

#include "worker/trainer/engine/objective.h"
#include "worker/trainer/engine/totals.h"

namespace trainshed::trainer {
namespace {

// Weights that one Update covers.
struct UpdateGroup {
  Update op;
  Ref gradients, indices;
};

UpdateGroup GroupOf(const Model& model, const Layout& layout, VariableId id) {
  UpdateGroup group{
      .op = {.weights = layout.values[id], .columns = ElementCount(model.variables[id].shape)},
      .gradients = {layout.gradients[id]}};
  for (size_t slot = 0; slot < model.variables.size(); ++slot) {
    const Variable& variable = model.variables[slot];
    if (variable.slot_of == id) group.op.slots[variable.slot] = layout.values[slot];
  }
  return group;
}

UpdateGroup SumLookups(const Model& model, const Layout& layout, VariableId id, int64_t examples,
                       ProgramBuilder& b) {
  const SparseGradient& sparse = layout.sparse[id];
  const Shape& shape = model.variables[id].shape;
  UpdateGroup group = GroupOf(model, layout, id);
  group.op.rows = examples * sparse.per_example;
  group.op.columns = shape[1];
  group.gradients = b.NewBuffer(group.op.rows * group.op.columns);
  group.indices = b.NewBuffer(group.op.rows);
  b.Emit(Scatter{.dy = sparse.rows,
                 .indices = sparse.indices,
                 .out = b.Use(group.gradients),
                 .distinct = b.Use(group.indices),
                 .count = group.op.rows,
                 .columns = shape[1]});
  return group;
}

// Adds the regularizers' penalties to the loss and, if `training`, to the gradients. Then closes
// each loss.
void EmitEndOfBatch(const Model& model, const Layout& layout, bool training, ProgramBuilder& b) {
  const int64_t last = std::ssize(model.losses) - 1;
  const bool undivided = model.shares_divisor() && !model.losses[last].sums;
  const Offset divisor = undivided ? layout.TallyAt(FirstTallyOfLoss(model, last)) : kNone;
  for (size_t id = 0; id < model.variables.size(); ++id) {
    const Variable& variable = model.variables[id];
    if (!variable.regularized()) continue;
    b.Emit(Penalize{.x = layout.values[id],
                    .tally = layout.totals + Offset{offsetof(LossTotals, batch)},
                    .gradient = training ? layout.gradients[id] : kNone,
                    .multiplier = divisor,
                    .count = ElementCount(variable.shape),
                    .l1 = variable.l1,
                    .l2 = variable.l2,
                    .accumulate = !variable.idle});
  }
  for (int64_t i = 0; i <= last; ++i) {
    const int64_t tally = FirstTallyOfLoss(model, i);
    b.Emit(EndBatch{.totals = layout.totals,
                    .batch = layout.TallyAt(tally),
                    .mean = layout.TallyAt(tally + 1),
                    .weight = model.losses[i].weight,
                    .sums = model.losses[i].sums,
                    .last = i == last,
                    .scales = undivided});
  }
}

}  // namespace

void EmitUpdate(const Model& model, const Layout& layout, int64_t examples, ProgramBuilder& b) {
  const Optimizer& optimizer = model.optimizer;
  const bool clip_each = optimizer.rule.clip_norm > 0 && !optimizer.clip_globally;
  EmitEndOfBatch(model, layout, /*training=*/true, b);
  if (optimizer.momentum_product != kAbsent) {
    b.Emit(Blend{.out = b.UseFlat({layout.values[optimizer.momentum_product]}),
                 .a = b.UseFlat({kStaged + Offset{offsetof(StepInputs, momentum_product)}})});
  }

  std::vector<UpdateGroup> groups;
  if (layout.dense_count > 0 && !clip_each) {
    groups.push_back({.op = {.weights = layout.dense_values, .columns = layout.dense_count},
                      .gradients = {layout.dense_gradients}});
    std::ranges::copy(layout.dense_slots, groups.back().op.slots);
  }
  for (VariableId id = 0; id < std::ssize(model.variables); ++id) {
    if (layout.sparse[id].per_example > 0) {
      groups.push_back(SumLookups(model, layout, id, examples, b));
    } else if (clip_each && layout.gradients[id] != kNone) {
      groups.push_back(GroupOf(model, layout, id));
    }
  }

  const Ref sum_squares = optimizer.rule.clip_norm > 0 ? b.NewBuffer(1) : Ref{};
  const auto measure = [&](const UpdateGroup& group, bool accumulate) {
    b.Emit(SumSquares{.x = b.Use(group.gradients),
                      .out = b.Use(sum_squares),
                      .count = group.op.rows * group.op.columns,
                      .accumulate = accumulate});
  };
  if (sum_squares && !clip_each) {
    for (size_t i = 0; i < groups.size(); ++i) measure(groups[i], /*accumulate=*/i > 0);
  }
  for (UpdateGroup& group : groups) {
    if (clip_each) measure(group, /*accumulate=*/false);
    group.op.rule = optimizer.rule;
    group.op.gradients = b.Use(group.gradients);
    group.op.indices = b.Use(group.indices);
    group.op.totals = layout.totals;
    group.op.sum_squares = b.Use(sum_squares);
    b.Emit(group.op);
  }
}

void EmitClose(const Model& model, const Layout& layout, ProgramBuilder& b) {
  EmitEndOfBatch(model, layout, /*training=*/false, b);
}

}  // namespace trainshed::trainer
