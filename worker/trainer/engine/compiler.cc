#include "worker/trainer/engine/compiler.h"

#include <algorithm>
#include <vector>

#include "worker/trainer/engine/objective.h"
#include "worker/trainer/engine/tape.h"

namespace trainshed::trainer {
namespace {

// Nodes to lower again before each step.
using RepeatedNodes = std::vector<std::vector<int>>;

// Emits the forward pass, the scores and the backward pass.
std::vector<StepStart> EmitPass(Tape& tape, const RepeatedNodes& repeated) {
  ProgramBuilder& b = tape.builder();
  const std::vector<Node>& nodes = tape.model().nodes;
  std::vector<StepStart> starts;
  const auto begin_step = [&] {
    if (starts.size() < repeated.size() && !b.holding()) {
      for (const int node : repeated[starts.size()]) {
        b.Repeat(starts[node].buffer, [&] { tape.Repeat([&] { LowerNode(tape, nodes[node]); }); });
      }
    }
    starts.push_back({b.operation_count(), b.next_buffer(), b.holding()});
  };
  for (const Node& node : nodes) {
    begin_step();
    LowerNode(tape, node);
    starts.back().output = tape.Value(node.output).buffer;
  }
  begin_step();
  EmitScores(tape);
  tape.RunBackward(begin_step);
  return starts;
}

// A recomputation is chosen for the largest batch, and a smaller one may be lowered otherwise. So
// what goes together with each node is looked up in the pass at hand.
RepeatedNodes NodesToRepeat(const PassGraph& graph, const Model& model,
                            const Recomputation& recomputation) {
  std::vector<const PassGraph::Recipe*> recipe_of_node(model.nodes.size());
  for (const PassGraph::Recipe& recipe : graph.recipes) {
    for (const int node : recipe.nodes) recipe_of_node[node] = &recipe;
  }
  RepeatedNodes repeated(graph.steps.size());
  for (const auto& [step, node] : recomputation) {
    const PassGraph::Recipe& recipe = *recipe_of_node.at(node);
    if (!recipe.repeatable || step <= recipe.nodes.back() || step >= std::ssize(repeated)) continue;
    repeated[step].insert(repeated[step].end(), recipe.nodes.begin(), recipe.nodes.end());
  }
  return repeated;
}

}  // namespace

Program Compile(const Model& model, const Layout& layout, const BackendCosts& costs, ProgramKey key,
                const Recomputation& recomputation) {
  RepeatedNodes repeated;
  if (key.phase == Phase::kTrain && !recomputation.empty()) {
    repeated = NodesToRepeat(TracePass(model, layout, costs, key.examples), model, recomputation);
  }
  // A dataset may bring a short batch that no plan foresaw, and it must fit where a full one does.
  const bool pass = key.phase == Phase::kTrain || key.phase == Phase::kEvaluate;
  const Program full =
      pass && key.examples < layout.micro_batch
          ? Compile(model, layout, costs, {key.phase, layout.micro_batch}, recomputation)
          : Program();
  const auto emit = [&](ProgramBuilder& b) {
    switch (key.phase) {
      case Phase::kClear:
        if (layout.dense_count == 0) break;
        b.Emit(Blend{.out = b.UseFlat({layout.dense_gradients}),
                     .extents = {1, 1, layout.dense_count},
                     .scale = 0});
        break;
      case Phase::kTrain:
      case Phase::kEvaluate: {
        Tape tape(model, layout, key, b);
        EmitPass(tape, repeated);
        break;
      }
      case Phase::kUpdate:
        EmitUpdate(model, layout, key.examples, b);
        break;
      case Phase::kClose:
        EmitClose(model, layout, b);
        break;
    }
  };
  return ProgramBuilder::Build(costs, layout.lasting_bytes, emit, full.blocks);
}

PassGraph TracePass(const Model& model, const Layout& layout, const BackendCosts& costs,
                    int64_t examples) {
  std::vector<StepStart> starts;
  std::vector<int> gradient_buffers;
  const Recording recording = ProgramBuilder::Record(costs, [&](ProgramBuilder& b) {
    Tape tape(model, layout, {Phase::kTrain, examples}, b);
    starts = EmitPass(tape, {});
    gradient_buffers = tape.gradient_buffers();
  });
  return MakePassGraph(recording, starts, static_cast<int>(model.nodes.size()), gradient_buffers);
}

}  // namespace trainshed::trainer
