#include "base/host_memory.h"

#include <algorithm>
#include <vector>

#include "absl/strings/numbers.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_split.h"
#include "base/process.h"
#include "base/status_macros.h"

namespace trainshed {
namespace {

absl::StatusOr<Bytes> ReadMeminfo(const Path& proc, std::string_view field) {
  ASSIGN_OR_RETURN(const std::string text, ReadFile(proc / "meminfo"));
  if (const std::optional<Bytes> size = FindNumber(text, field)) return *size;
  return absl::FailedPreconditionError(absl::StrCat("/proc/meminfo has no ", field));
}

// ZFS keeps its own cache, which the kernel counts as used. It shrinks on demand, down to `c_min`.
Bytes ReclaimableZfsCache(const Path& proc) {
  const std::string table = ReadFile(proc / "spl/kstat/zfs/arcstats").value_or("");
  Bytes size = 0;
  Bytes least = 0;
  for (const std::string_view line : absl::StrSplit(table, '\n')) {
    // A name, a type and a value.
    const std::vector<std::string_view> words = absl::StrSplit(line, ' ', absl::SkipEmpty());
    if (words.size() != 3 || (words[0] != "size" && words[0] != "c_min")) continue;
    if (!absl::SimpleAtoi(words[2], words[0] == "size" ? &size : &least)) return 0;
  }
  return std::max<Bytes>(0, size - least);
}

}  // namespace

absl::StatusOr<Bytes> TotalHostMemory() { return ReadMeminfo("/proc", "MemTotal"); }

absl::StatusOr<Bytes> AvailableHostMemory(const Path& proc) {
  ASSIGN_OR_RETURN(const Bytes available, ReadMeminfo(proc, "MemAvailable"));
  return available + ReclaimableZfsCache(proc);
}

}  // namespace trainshed
