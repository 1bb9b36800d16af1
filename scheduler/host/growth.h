// Moves memory between live attempts.
#pragma once

#include "scheduler/state.h"

namespace trainshed::scheduler {

// Shrinks budgets that have settled below their size, and grows those at their edge while there is
// room.
void ResizeBudgets(State& state, absl::Time now);

// The memory of a GPU that comes free without any job ending: what ended attempts still hold, and
// what jobs other than `asker` were given beyond their needs.
Bytes SoonFree(const Device& gpu, JobId asker);

}  // namespace trainshed::scheduler
