#include "server/machine/container_limit.h"

#include <algorithm>
#include <vector>

#include "absl/strings/numbers.h"
#include "absl/strings/str_split.h"
#include "base/process.h"
#include "base/status_macros.h"

namespace trainshed::server {

std::optional<ContainerLimit> ContainerLimit::Find(const Path& mounts, std::string_view membership,
                                                   Bytes machine) {
  std::optional<ContainerLimit> tightest;
  for (const std::string_view line : absl::StrSplit(membership, '\n')) {
    const std::vector<std::string_view> fields = absl::StrSplit(line, absl::MaxSplits(':', 2));
    if (fields.size() != 3) continue;
    const std::vector<std::string_view> controllers = absl::StrSplit(fields[1], ',');
    const bool unified = fields[1].empty();
    if (!unified && std::ranges::count(controllers, "memory") == 0) continue;
    // Without a cgroup namespace the path is the host's, and the container's is the mount's top.
    for (Path own = Path(fields[2]).relative_path();; own = own.parent_path()) {
      const Path cgroup = (unified ? mounts : mounts / fields[1]) / own;
      const Path file = cgroup / (unified ? "memory.max" : "memory.limit_in_bytes");
      Bytes limit = 0;
      if (absl::SimpleAtoi(ReadFile(file).value_or(""), &limit) &&
          limit < (tightest ? tightest->limit_ : machine)) {
        tightest = ContainerLimit(cgroup, limit);
      }
      if (own.empty()) break;
    }
  }
  return tightest;
}

absl::StatusOr<Bytes> ContainerLimit::Available() const {
  ASSIGN_OR_RETURN(const std::string stat, ReadFile(cgroup_ / "memory.stat"));
  const auto size = [&](std::string_view name) { return FindNumber(stat, name).value_or(0); };
  const Bytes held = FindNumber(stat, "anon") ? size("anon") + size("shmem")
                                              : size("total_rss") + size("total_shmem");
  return std::max<Bytes>(0, limit_ - held);
}

}  // namespace trainshed::server
