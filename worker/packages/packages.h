// Gives a job the Python packages that it brings, in an environment that uv makes.
#pragma once

#include <optional>

#include "absl/status/statusor.h"
#include "worker/attempt.h"
#include "worker/cache/cache_entry.h"
#include "worker/files/chore.h"
#include "worker/process/environment.h"

namespace trainshed::worker {

struct PackagesOutcome {
  // Set if making it has ended the attempt. The rest then means nothing.
  std::optional<v1::AttemptResult> failure;
  std::optional<CacheEntry> environment;
  // This call has added to the cache.
  bool made = false;
};

// Finds the environment in the owner's cache or makes it there, and changes `invocation` to use it.
// `python` is the one that the job would have had, if any.
absl::StatusOr<PackagesOutcome> UsePackages(const AttemptContext& context,
                                            const std::optional<Path>& python, Chore& chore,
                                            Invocation& invocation);

}  // namespace trainshed::worker
