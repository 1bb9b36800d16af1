#include "worker/process/leftovers.h"

#include <algorithm>

namespace trainshed::worker {
namespace {

constexpr absl::Duration kWindow = absl::Seconds(1);
constexpr absl::Duration kPatience = absl::Seconds(3);
// Work has pauses of its own, as between two steps of a script.
constexpr absl::Duration kPatienceAfterWork = absl::Seconds(6);
constexpr double kBusyShare = 0.2;
constexpr Bytes kBusyTraffic = KiB(64);

}  // namespace

Leftovers::Leftovers(absl::Duration now, std::function<Bytes()> traffic)
    : traffic_(std::move(traffic)), window_start_(now), last_work_(now) {}

bool Leftovers::Check(absl::Duration now, const std::vector<ProcessInfo>& processes) {
  if (samples_ > 0 && now - window_start_ >= kWindow) {
    if (JudgeWindow(now - window_start_, processes)) {
      have_worked_ = true;
      last_work_ = now;
    }
    if (now - last_work_ >= (have_worked_ ? kPatienceAfterWork : kPatience)) return false;
    samples_ = 0;
  }
  if (samples_ == 0) {
    window_start_ = now;
    samples_with_sleep_ = 0;
    seen_.clear();
    for (const ProcessInfo& process : processes)
      seen_[process.id] = {process.own_cpu_time, process.cpu_time};
    traffic_();
  }
  ++samples_;
  for (const ProcessInfo& process : processes) {
    if (const auto seen = seen_.find(process.id); seen != seen_.end() && process.working) {
      ++seen->second.times_working;
    }
  }
  if (std::ranges::count(processes, "sleep", &ProcessInfo::name) > 0) ++samples_with_sleep_;
  return true;
}

bool Leftovers::JudgeWindow(absl::Duration length, const std::vector<ProcessInfo>& processes) {
  const absl::Duration busy = length * kBusyShare;
  bool one_is_busy = false;
  absl::Duration all;
  for (const ProcessInfo& process : processes) {
    const auto seen = seen_.find(process.id);
    const Seen before = seen == seen_.end() ? Seen() : seen->second;
    all += process.cpu_time - before.cpu_at_start;
    // On a crowded machine, one that always wants a CPU may get little of it.
    const bool always_working = samples_ > 2 && before.times_working * 5 >= samples_ * 4;
    if (seen != seen_.end() &&
        (always_working || process.own_cpu_time - before.own_cpu_at_start >= busy)) {
      one_is_busy = true;
      workers_.insert(process.id.pid);
    }
  }
  // A loop of short commands is work too, unless it mostly sleeps between them.
  const bool polls = samples_with_sleep_ * 2 >= samples_;
  const bool moves_data =
      static_cast<double>(traffic_()) >= kBusyTraffic * absl::ToDoubleSeconds(length);
  return one_is_busy || moves_data || (all >= busy && !polls);
}

}  // namespace trainshed::worker
