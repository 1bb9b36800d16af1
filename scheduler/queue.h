#pragma once

#include "scheduler/state.h"

namespace trainshed::scheduler {

// How many waiting jobs one pass looks beyond, which keeps a submit's cost the same in any queue.
inline constexpr size_t kLookAhead = 256;
// How often a job may be passed before room is gathered for it.
inline constexpr int kMaxPasses = 8;

// Starts ready jobs while they fit: next, that of the owner who holds least, and each owner's in
// rank order. A job that fits may pass one that does not, but once that one has been passed
// kMaxPasses times, only with room that it will not need.
void Admit(State& state);

}  // namespace trainshed::scheduler
