// A training pass as recomputation sees it: which values the forward pass makes, how each can be
// made again, and when each is needed.
//
// A pass is a row of steps: one for each node, one for the scores, and one for each part of the
// backward pass. All this is read from the buffers that the operations use, so it holds for every
// kind of layer and every fusion.
#pragma once

#include <vector>

#include "base/units.h"
#include "worker/trainer/engine/program_builder.h"

namespace trainshed::trainer {

struct PassGraph {
  // A buffer that the forward pass fills, and that more than one step uses.
  struct Value {
    Bytes size = 0;
    int recipe = 0;
    std::vector<int> steps;  // That write or read it, in order.
  };
  // Nodes that can only be repeated together, because they write one buffer or are fused.
  struct Recipe {
    std::vector<int> nodes;  // In order. A node's step has the node's own index.
    std::vector<int> inputs, outputs;
    Bytes scratch = 0;
    double work = 0;  // In floating-point operations, with an allowance for moving memory.
    bool repeatable = true;
  };
  struct Step {
    std::vector<int> values;
    // The memory other than values, such as gradients: just before the step, and at most during it.
    Bytes before = 0, during = 0;
  };

  std::vector<Value> values;
  std::vector<Recipe> recipes;  // A repeatable one comes before all that read its outputs.
  std::vector<Step> steps;
};

// What the compiler noted as it began a step.
struct StepStart {
  int operation = 0, buffer = 0;  // The next of each.
  bool joined = false;            // No operation may come between the step before and this one.
  int output = -1;                // For a node, the buffer of its output, if that is in one.
};

// The first `nodes` of `starts` are those of nodes.
PassGraph MakePassGraph(const Recording& recording, const std::vector<StepStart>& starts, int nodes,
                        const std::vector<int>& gradient_buffers);

}  // namespace trainshed::trainer
