#pragma once

#include <string>

#include "scheduler/state.h"

namespace trainshed::scheduler {

// Why the job is not making progress, as a phrase for users. Empty only if it is.
std::string ExplainWait(const State& state, const Entry& entry);

}  // namespace trainshed::scheduler
