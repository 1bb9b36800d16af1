// The most wasteful recomputation there is, which tries every layer's part in it.
#pragma once

#include <algorithm>

#include "worker/trainer/engine/compiler.h"
#include "worker/trainer/engine/layout.h"
#include "worker/trainer/engine/plan.h"

namespace trainshed::trainer {

// Has `plan` run the nodes before each step again, as far back as the program's size allows.
inline void RepeatEverything(const Model& model, const BackendCosts& costs, Plan& plan) {
  const auto nodes = static_cast<int>(model.nodes.size());
  const Layout layout = LayOut(model, plan.workload, plan.micro_batch);
  const PassGraph graph = TracePass(model, layout, costs, plan.micro_batch);
  constexpr int kReach = 16;
  for (int step = 1; step < std::ssize(graph.steps); ++step) {
    int latest = std::min(step - 1, nodes - 1);
    if (step > nodes && !graph.steps[step].values.empty()) {
      latest = graph.recipes[graph.values[graph.steps[step].values.back()].recipe].nodes.back();
    }
    for (int node = std::max(0, latest - kReach); node <= latest; ++node) {
      plan.recomputation.push_back({step, node});
    }
  }
  for (const ProgramKey& key : ProgramsOf(plan.workload, layout)) {
    plan.arena =
        std::max(plan.arena, Compile(model, layout, costs, key, plan.recomputation).arena_end);
  }
}

}  // namespace trainshed::trainer
