#include "server/machine/host_probe.h"

#include <unistd.h>

#include <algorithm>

#include "absl/strings/str_cat.h"
#include "base/file.h"
#include "base/process.h"
#include "base/status_macros.h"
#include "base/text.h"

namespace trainshed::server {
namespace {

constexpr size_t kMaxHolders = 5;
constexpr Bytes kSmallestHolder = MiB(32);

}  // namespace

absl::StatusOr<scheduler::Reading> HostProbe::Read() const {
  scheduler::Reading reading;
  ASSIGN_OR_RETURN(reading.available, AvailableHostMemory());
  if (container_) {
    ASSIGN_OR_RETURN(const Bytes room, container_->Available());
    reading.available = std::min(reading.available, room);
  }
  const absl::MutexLock lock(mutex_);
  if (!holders_.empty()) {
    const Holder& holder = holders_.front();
    reading.largest_holder =
        absl::StrCat(holder.name, " (pid ", holder.pid, ", ", FormatSize(holder.held), ")");
  }
  return reading;
}

std::vector<Holder> HostProbe::FindHolders(absl::Duration max_age) {
  {
    const absl::MutexLock lock(mutex_);
    if (MonotonicNow() - listed_ < max_age) return holders_;
  }
  std::vector<Holder> holders;
  for (const pid_t pid : ListAllProcesses()) {
    const std::string status = ReadProcFile(pid, "status");
    const Bytes held = AnonymousMemory(status) + FindNumber(status, "RssShmem").value_or(0);
    if (held >= kSmallestHolder && pid != getpid() && !is_ours_(pid)) {
      holders.push_back({pid, Printable(FindField(status, "Name")), held});
    }
  }
  std::ranges::sort(holders, std::greater(), &Holder::held);
  holders.resize(std::min(holders.size(), kMaxHolders));
  const absl::MutexLock lock(mutex_);
  listed_ = MonotonicNow();
  return holders_ = std::move(holders);
}

}  // namespace trainshed::server
