#pragma once

#include <sys/types.h>

#include <functional>
#include <optional>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "absl/synchronization/mutex.h"
#include "absl/time/time.h"
#include "base/host_memory.h"
#include "base/units.h"
#include "scheduler/readings.h"
#include "server/machine/container_limit.h"

namespace trainshed::server {

struct Holder {
  pid_t pid = 0;
  std::string name;
  Bytes held = 0;
};

// Measures the machine's memory, and finds who holds it. Thread-safe.
class HostProbe {
 public:
  // `is_ours` picks out the processes of jobs, which are not other programs.
  explicit HostProbe(std::function<bool(pid_t)> is_ours,
                     std::optional<ContainerLimit> container = std::nullopt)
      : is_ours_(std::move(is_ours)), container_(std::move(container)) {}

  // Quick: the holder that it names is from the last search.
  absl::StatusOr<scheduler::Reading> Read() const;

  // The largest other programs, largest first. It looks at every process, unless the last search is
  // younger than `max_age`.
  std::vector<Holder> FindHolders(absl::Duration max_age);

 private:
  const std::function<bool(pid_t)> is_ours_;
  const std::optional<ContainerLimit> container_;

  mutable absl::Mutex mutex_;
  std::vector<Holder> holders_ ABSL_GUARDED_BY(mutex_);
  absl::Time listed_ ABSL_GUARDED_BY(mutex_) = absl::InfinitePast();
};

}  // namespace trainshed::server
