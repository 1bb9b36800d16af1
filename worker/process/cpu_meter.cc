#include "worker/process/cpu_meter.h"

#include <sys/resource.h>

#include <algorithm>
#include <array>
#include <utility>

#include "absl/strings/numbers.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_split.h"
#include "base/file.h"

namespace trainshed::worker {
namespace {

// Empty where the kernel keeps no such figures.
std::map<pid_t, absl::Duration> ReadWantedTimes(const std::vector<ProcessInfo>& processes) {
  std::map<pid_t, absl::Duration> times;
  for (const ProcessInfo& process : processes) {
    const auto threads = ListFolder(absl::StrCat("/proc/", process.id.pid, "/task"));
    for (const std::string& thread : threads.value_or(std::vector<std::string>())) {
      const std::string text = ReadProcFile(process.id.pid, "task/" + thread + "/schedstat");
      const std::array<std::string_view, 2> figures = absl::StrSplit(text, ' ');
      pid_t id = 0;
      int64_t ran = 0;
      int64_t waited = 0;
      if (absl::SimpleAtoi(thread, &id) && absl::SimpleAtoi(figures[0], &ran) &&
          absl::SimpleAtoi(figures[1], &waited)) {
        times[id] = absl::Nanoseconds(ran + waited);
      }
    }
  }
  return times;
}

}  // namespace

absl::Duration CpuMeter::TimeOfEndedChildren() {
  rusage usage{};
  getrusage(RUSAGE_CHILDREN, &usage);
  return absl::DurationFromTimeval(usage.ru_utime) + absl::DurationFromTimeval(usage.ru_stime);
}

void CpuMeter::Sample(absl::Duration now, const std::vector<ProcessInfo>& processes) {
  std::map<pid_t, absl::Duration> before = std::exchange(threads_, ReadWantedTimes(processes));
  absl::Duration wanted;
  for (const auto& [id, time] : threads_) wanted += std::max(time - before[id], absl::Duration());
  absl::Duration time = TimeOfEndedChildren() - earlier_children_;
  for (const ProcessInfo& process : processes) time += process.cpu_time;
  // Only this figure has the processes that have come and gone since the last sample.
  const absl::Duration earlier = recent_ ? recent_->time : absl::ZeroDuration();
  wanted = std::max(wanted, time - earlier);
  wanted_ += wanted;
  const double demand = absl::FDivDuration(wanted, now - std::exchange(sampled_, now));
  recent_ = {recent_ ? (recent_->demand + demand) / 2 : demand, std::max(time, earlier)};
}

CpuMeter::Use CpuMeter::Whole(absl::Duration now) const {
  const absl::Duration time = TimeOfEndedChildren() - earlier_children_;
  const double had = now > absl::ZeroDuration() ? absl::FDivDuration(time, now) : 0;
  return {std::max(had, recent_ ? absl::FDivDuration(wanted_, sampled_) : 0), time};
}

}  // namespace trainshed::worker
