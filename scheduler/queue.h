// Whose turn it is.
#pragma once

#include "scheduler/pool.h"
#include "scheduler/state.h"

namespace trainshed::scheduler {

// One pass looks at this many waiting jobs at the head of a lane, and at as many further back, a
// different stretch each time. So a submit costs the same in any queue, and no job stays hidden.
inline constexpr size_t kLookAhead = 256;
// How often a job may be passed before room is gathered for it.
inline constexpr int kMaxPasses = 8;

// Starts ready jobs while they fit: next, that of the owner who holds least, and each owner's in
// turn. A job that fits may pass one that does not. Once that one has been passed kMaxPasses times,
// others get only room that it will not need, provided that what keeps it out is likely to end.
void Admit(State& state, Pool& pool);

}  // namespace trainshed::scheduler
