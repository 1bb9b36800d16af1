// The memory limit that the server runs under, as in a container.
#pragma once

#include <optional>
#include <string_view>

#include "absl/status/statusor.h"
#include "base/file.h"

namespace trainshed::server {

// It only ever reads the cgroup's files.
class ContainerLimit {
 public:
  // The tightest limit, if any is below `machine`, on a cgroup that `membership` (the text of
  // /proc/self/cgroup) names or on one above it. `mounts` is where cgroups are mounted.
  static std::optional<ContainerLimit> Find(const Path& mounts, std::string_view membership,
                                            Bytes machine);

  Bytes limit() const { return limit_; }
  // The limit less what cannot be reclaimed: the file cache counts as free.
  absl::StatusOr<Bytes> Available() const;

 private:
  ContainerLimit(Path cgroup, Bytes limit) : cgroup_(std::move(cgroup)), limit_(limit) {}

  Path cgroup_;
  Bytes limit_;
};

}  // namespace trainshed::server
