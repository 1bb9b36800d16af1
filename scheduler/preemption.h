// Which jobs make way for which.
#pragma once

#include <vector>

#include "scheduler/pool.h"
#include "scheduler/state.h"

namespace trainshed::scheduler {

// Whether `other` is preemptible, and `waiting` is of a higher priority of the same owner, or of an
// owner who has less than their fair share while the owner of `other` has more.
bool YieldsTo(const State& state, const Pool& pool, const Entry& other, const Entry& waiting);

// The live attempts that may be made to leave for `waiting`, in the order in which they would.
std::vector<Entry*> ListYielding(const State& state, const Pool& pool, const Entry& waiting);

// Sends the attempt back to the queue, with time to save.
void StopFor(State& state, const Pool& pool, Entry& yielding, const Entry& waiting);

// Sets State::way, and has preemptible attempts leave if that lets a queued job start. It serves
// one job at a time, and none leaves unless all that must can.
void MakeWay(State& state, Pool& pool);

}  // namespace trainshed::scheduler
