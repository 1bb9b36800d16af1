// For jobs whose processes meet at a port, and then wait for each other in collectives.
#pragma once

#include <map>
#include <optional>
#include <string>
#include <vector>

#include "base/file.h"
#include "base/process.h"

namespace trainshed::worker {

// Gives the job a rendezvous port of its own, unless its user has chosen one. No other attempt on
// this machine gets that port while the returned descriptor is open.
[[nodiscard]] Fd AddRendezvousPort(const std::vector<std::string>& command,
                                   std::map<std::string, std::string>& environment);

// For rank 0 of several nodes: the port that its user has chosen, or else one that is claimed so.
std::optional<int> ChoosePort(const std::map<std::string, std::string>& environment, Fd& claim);

// Whether any of the processes has a thread of NCCL, Gloo or PyTorch's rendezvous store. It looks
// at every thread.
bool HasCollectives(const std::vector<ProcessInfo>& processes);

}  // namespace trainshed::worker
