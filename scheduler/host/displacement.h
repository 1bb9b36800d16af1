// Which preemptible attempts stand between a job and the host's memory, GPUs and reserved CPUs.
#pragma once

#include <optional>
#include <span>

#include "scheduler/host/host.h"

namespace trainshed::scheduler {

// As in Pool::FindWay. An attempt is parked if only its GPU is needed, and the host can hold that.
std::optional<Way> FindWayOnHost(const Host& host, const Entry& waiting,
                                 std::span<Entry* const> yielding, Way way);

}  // namespace trainshed::scheduler
