#pragma once

#include <string>

#include "scheduler/pool.h"
#include "scheduler/state.h"

namespace trainshed::scheduler {

// Why the job is not making progress, as a phrase for users. Empty only if it is.
std::string ExplainWait(const State& state, const Pool& pool, const Entry& entry);

// "job 7".
std::string NameOf(JobId job);

}  // namespace trainshed::scheduler
