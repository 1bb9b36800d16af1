// Plays a pass through within a limit on memory, as a cache would: values are dropped when room is
// needed, and made again when they are.
#pragma once

#include <cstdint>
#include <optional>
#include <vector>

#include "base/units.h"
#include "worker/trainer/engine/pass_graph.h"

namespace trainshed::trainer {

// A step of the pass, or a recipe that is repeated before it.
struct PassEvent {
  int step = 0;
  int recipe = -1;
};

// The value to drop is the one that costs least for the memory and time that it frees. No one way
// to reckon that suits all models and limits.
struct EvictionRule {
  // How much the work of the dropped values on either side counts. It spaces out those that are
  // kept, which matters when their neighbours must be made more than twice.
  double neighbours = 0;
  // How much a value counts that only a recipe reads, and no step still to come.
  double unread = 0;
  // Whether a value that is needed later is dropped sooner.
  bool by_distance = true;
};

// Unset if some step does not fit, or if more work than `most_work` would be repeated. Its time
// grows with the square of the model's depth, so it counts `patience` down for each value and
// recipe that it looks at, and gives up at 0. A clock would make the plan differ from run to run.
std::optional<std::vector<PassEvent>> PlayWithin(const PassGraph& graph, Bytes limit,
                                                 const EvictionRule& rule, double most_work,
                                                 int64_t& patience);

}  // namespace trainshed::trainer
