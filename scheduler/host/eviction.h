// Stops an attempt when nothing else will do.
#pragma once

#include "absl/time/time.h"
#include "scheduler/state.h"

namespace trainshed::scheduler {

// Stops at most one attempt on each device: for the machine's sake, one that has taken what was
// promised to others, or one that is paused with no hope.
void RelieveMemory(State& state, absl::Time now);

// When RelieveMemory may next act with no other change.
absl::Time NextReliefTime(const State& state);

}  // namespace trainshed::scheduler
