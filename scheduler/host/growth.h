// Moves memory between live attempts.
#pragma once

#include <optional>
#include <string>

#include "absl/functional/function_ref.h"
#include "scheduler/host/host.h"

namespace trainshed::scheduler {

// Memory that is sure to come free within this time is worth waiting for.
inline constexpr absl::Duration kSoon = absl::Minutes(1);

// Shrinks budgets that have settled below their size, and grows those at their edge while there is
// room. Paused attempts come first, oldest first.
void ResizeBudgets(Host& host);

// The memory of a GPU that comes free without any job ending: what ended attempts still hold, and
// what jobs other than `asker` were given beyond their needs.
Bytes SoonFree(const Device& gpu, JobId asker);

// Takes `size` of host memory from the budgets of the jobs with this profile key, leaving each what
// it uses and at least what `keep` says. Takes nothing unless it can take all.
bool ReclaimFromSimilar(Host& host, const std::string& key, Bytes size,
                        absl::FunctionRef<Bytes(const Tenant&)> keep);

// Jobs of unknown size that all grow at once fill the host, and none can finish. So they form a
// pack, of which the largest leads, and the others together get only a quarter of the host until it
// has stopped growing. A job's pack holds the similar jobs, and if a stop would be its end, all
// others of which that is true.
struct Pack {
  // Null if the job has no pack.
  const Tenant* leader = nullptr;
  // What the job may have, if it does not lead.
  Bytes allowance = 0;
  absl::Time latest_start = absl::InfinitePast();
};
// `key` is as in Tenant. The job need not be running.
Pack PackOf(const Host& host, const Job& job, const std::string& key);

// The job that the paused tenant lets grow first, if any.
std::optional<JobId> GrowsFirst(const Host& host, const Tenant& tenant);

}  // namespace trainshed::scheduler
