#include "worker/trainer/engine/layout.h"

#include <algorithm>
#include <set>
#include <variant>

#include "worker/trainer/engine/totals.h"

namespace trainshed::trainer {
namespace {

// Hands out consecutive aligned places.
class Cursor {
 public:
  Offset Take(Bytes size) {
    const Offset start = end_;
    end_ += Aligned(size);
    return start;
  }
  Offset end() const { return end_; }

 private:
  Offset end_ = 0;
};

// Only then is updating the rows that were looked up the same as updating them all.
bool IgnoresZeroGradients(const OptimizerRule& rule) {
  return rule.weight_decay == 0 && (rule.kind == OptimizerKind::kAdagrad ||
                                    (rule.kind == OptimizerKind::kSgd && rule.momentum == 0));
}

std::vector<SparseGradient> ChooseSparse(const Model& model, int64_t batch) {
  std::vector<SparseGradient> sparse(model.variables.size());
  if (!IgnoresZeroGradients(model.optimizer.rule)) return sparse;
  for (const Node& node : model.nodes) {
    const auto* embedding = std::get_if<layer::Embedding>(&node.layer);
    if (embedding == nullptr) continue;
    // A regularizer gives every row a gradient.
    const Variable& table = model.variables[embedding->table];
    if (!table.trainable || table.regularized()) continue;
    sparse[embedding->table].per_example += model.tensors[node.inputs[0]].per_example();
  }
  for (size_t id = 0; id < sparse.size(); ++id) {
    // The rows are held twice, as looked up and as summed, so a small table is cheaper whole.
    const int64_t lookups = sparse[id].per_example * batch;
    if (lookups > 0 && 2 * lookups > model.variables[id].shape[0]) sparse[id] = {};
  }
  return sparse;
}

void PlaceDense(const Model& model, Cursor& arena, Layout& layout) {
  Cursor dense;
  std::vector<Offset> within(model.variables.size(), kNone);
  for (size_t id = 0; id < model.variables.size(); ++id) {
    const Variable& variable = model.variables[id];
    if (variable.trainable && layout.sparse[id].per_example == 0) {
      within[id] = dense.Take(Words(ElementCount(variable.shape)));
    }
  }
  layout.dense_count = dense.end() / Words(1);
  layout.dense_values = arena.Take(dense.end());
  layout.dense_gradients = arena.Take(dense.end());
  for (size_t id = 0; id < model.variables.size(); ++id) {
    const Variable& variable = model.variables[id];
    if (within[id] != kNone) {
      layout.values[id] = layout.dense_values + within[id];
      layout.gradients[id] = layout.dense_gradients + within[id];
    } else if (variable.slot_of != kAbsent && within[variable.slot_of] != kNone) {
      Offset& slots = layout.dense_slots[variable.slot];
      if (slots == kNone) slots = arena.Take(dense.end());
      layout.values[id] = slots + within[variable.slot_of];
    }
  }
}

}  // namespace

Layout LayOut(const Model& model, const Workload& workload, int64_t micro_batch) {
  const int64_t batch =
      workload.training_batches.empty() ? 0 : std::ranges::max(workload.training_batches);
  Layout layout{.micro_batch = micro_batch,
                .split = batch > micro_batch,
                .values = std::vector<Offset>(model.variables.size(), kNone),
                .gradients = std::vector<Offset>(model.variables.size(), kNone),
                .sparse = ChooseSparse(model, batch)};
  Cursor arena;
  layout.totals = arena.Take(Bytes{sizeof(LossTotals)} + TallyCount(model) * Bytes{sizeof(Tally)});
  layout.constants = arena.Take(Words(std::ssize(model.constants)));
  PlaceDense(model, arena, layout);
  for (size_t id = 0; id < model.variables.size(); ++id) {
    const Shape& shape = model.variables[id].shape;
    if (layout.values[id] == kNone) layout.values[id] = arena.Take(Words(ElementCount(shape)));
    if (SparseGradient& sparse = layout.sparse[id]; sparse.per_example > 0) {
      sparse.indices = arena.Take(Words(batch * sparse.per_example));
      sparse.rows = arena.Take(Words(batch * sparse.per_example * shape[1]));
    }
  }
  layout.lasting_bytes = arena.end();

  Cursor slot;
  slot.Take(sizeof(StepInputs));
  for (const Feed* feed : model.feeds()) {
    layout.inputs.push_back(slot.Take(Words(micro_batch * ElementCount(feed->shape))));
  }
  layout.slot_bytes = slot.end();
  return layout;
}

std::vector<ProgramKey> ProgramsOf(const Workload& workload, const Layout& layout) {
  std::set<ProgramKey> keys;
  const auto add_parts = [&](Phase phase, int64_t batch) {
    if (batch >= layout.micro_batch) keys.insert({phase, layout.micro_batch});
    if (batch % layout.micro_batch != 0) keys.insert({phase, batch % layout.micro_batch});
  };
  if (layout.split) keys.insert({Phase::kClear, 0});
  for (const int64_t batch : workload.training_batches) {
    add_parts(Phase::kTrain, batch);
    keys.insert({Phase::kUpdate, batch});
  }
  for (const int64_t batch : workload.evaluation_batches) {
    add_parts(Phase::kEvaluate, batch);
    keys.insert({Phase::kClose, 0});
  }
  return {keys.begin(), keys.end()};
}

}  // namespace trainshed::trainer
