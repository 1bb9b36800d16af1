// Stops an attempt when nothing else will do.
#pragma once

#include "absl/time/time.h"
#include "scheduler/host/host.h"

namespace trainshed::scheduler {

// Stops at most one attempt on each device: for the machine's sake, one that has taken what was
// promised to others, or one whose pause must end.
void Evict(Host& host);

// When Evict may next act with no other change.
absl::Time NextEvictionTime(const Host& host);

}  // namespace trainshed::scheduler
