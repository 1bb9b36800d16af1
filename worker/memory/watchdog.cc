#include "worker/memory/watchdog.h"

#include <sched.h>
#include <sys/resource.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <algorithm>
#include <csignal>

#include "base/host_memory.h"
#include "worker/memory/helpers.h"

namespace trainshed::worker {
namespace {

// Huge pages fill at about this rate on each CPU, until the memory bus is full.
constexpr Bytes kFillRatePerCpu = GiB(25);
constexpr int kCpusToFillTheBus = 4;
// How far a job may get past its budget unseen. Headroom absorbs it.
constexpr Bytes kHardCapLeeway = MiB(32);
constexpr Bytes kGrowingLeeway = MiB(256);
// How much mere doubt it takes to freeze a job for an exact count.
constexpr Bytes kHardCapDoubt = MiB(64);
constexpr Bytes kGrowingDoubt = MiB(512);
constexpr Bytes kLastResort = MiB(256);
constexpr absl::Duration kTimeToAnswer = absl::Seconds(3);
// A budget that can grow at all has done so by then.
constexpr absl::Duration kPauseWithHelpers = absl::Seconds(1);

}  // namespace

Watchdog::Watchdog(ProcessTree* tree, Meter* meter, Bytes budget, bool hard_cap)
    : tree_(tree),
      meter_(meter),
      fastest_bytes_per_second_(
          static_cast<double>(kFillRatePerCpu * std::min(UsableCpus(), kCpusToFillTheBus))),
      budget_(budget),
      cap_(hard_cap ? std::optional(budget) : std::nullopt) {
  meter_->SetBudget(budget);
}

void Watchdog::SetBudget(Bytes budget) {
  if (std::exchange(budget_, budget) != budget) LimitMeter();
}

void Watchdog::SetParkedRoom(Bytes room) {
  const Bytes before = std::exchange(parked_room_, room);
  if (before == room) return;
  if (before == 0) used_before_parking_ = used();
  LimitMeter();
}

Usage Watchdog::WithoutParked(Usage usage) const {
  for (Bytes* figure : {&usage.least, &usage.likely, &usage.most}) {
    *figure -= std::clamp<Bytes>(*figure - used_before_parking_, 0, parked_room_);
  }
  return usage;
}

void Watchdog::StopPausing() {
  if (!cap_) {
    cap_ = reprieve_edge_ = std::max(budget_, used()) + kGrowingLeeway;
    LimitMeter();
  }
  if (std::exchange(paused_, false)) tree_->Thaw();
}

void Watchdog::Reprieve() {
  if (!std::exchange(paused_, false)) return;
  if (reprieve_edge_ <= budget_) reprieve_edge_ = used() + kGrowingLeeway;
  answer_due_ = MonotonicNow() + kTimeToAnswer;
  LimitMeter();
  tree_->Thaw();
}

bool Watchdog::Check() {
  if (paused_) return CheckPaused();
  const Bytes before = used();
  usage_ = WithoutParked(meter_->Sample(tree_->processes()));
  const bool over = IsOverBudget();
  growing_ = used() > before + MiB(4);
  peak_ = std::max(peak_, used());
  const bool answering = MonotonicNow() < answer_due_;
  if (!cap_ && !answering && used() <= budget_ && std::exchange(reprieve_edge_, 0) != 0) {
    LimitMeter();
  }
  if (cap_ && ShedForCap(over)) return true;
  if (!over) return true;
  if (cap_ || answering) return false;
  tree_->Freeze();
  paused_ = true;
  pause_start_ = MonotonicNow();
  return true;
}

bool Watchdog::ShedForCap(bool over) {
  // Before the cap itself, where a cgroup would kill the whole job.
  const Bytes room = over ? 0 : cap_.value() - used();
  const bool was_shedding = shedding_;
  shedding_ = (room < cap_.value() / 8 && SignalHelpers(*tree_, kSpareProcess, SIGKILL)) ||
              (room < kHardCapLeeway &&
               (tree_->KillGuests() || SignalHelpers(*tree_, kSaverProcess, SIGKILL)));
  if (shedding_) {
    tree_->Freeze();
  } else if (was_shedding) {
    tree_->Thaw();
  }
  return shedding_;
}

bool Watchdog::IsOverBudget() {
  const Bytes limit = cap_.value_or(Edge());
  if (usage_.least > limit) return true;
  if (usage_.likely <= limit && usage_.most <= limit + (cap_ ? kHardCapDoubt : kGrowingDoubt))
    return false;
  // Nobody is killed on an estimate, and nobody may go on allocating while we count.
  tree_->Freeze();
  usage_ = WithoutParked(Usage::Exactly(meter_->Measure(tree_->processes())));
  if (used() <= limit) tree_->Thaw();
  return used() > limit;
}

bool Watchdog::CheckPaused() {
  const Bytes before = used();
  usage_ = WithoutParked(meter_->Sample(tree_->processes()));
  growing_ = used() > before + MiB(4);
  peak_ = std::max(peak_, used());
  if (used() <= Edge()) {
    paused_ = false;
    tree_->Thaw();
    return true;
  }
  if (MonotonicNow() > pause_start_ + kPauseWithHelpers &&
      !SignalHelpers(*tree_, kSpareProcess, SIGKILL) && !tree_->KillGuests()) {
    SignalHelpers(*tree_, kSaverProcess, SIGKILL);
  }
  tree_->Freeze();  // Someone else may have forked or been continued.
  // Only a kill interrupts one huge system call, such as an mmap with MAP_POPULATE.
  return !growing_ || AvailableHostMemory().value_or(kLastResort) >= kLastResort;
}

absl::Duration Watchdog::Patience() const {
  absl::Duration most = absl::Milliseconds(100);
  // Looking often at a young or growing job is what gives even a brief one a true peak.
  most = std::min(most, growing_ ? absl::Milliseconds(5) : (MonotonicNow() - start_) / 20);
  if (!paused_) {
    const Bytes room =
        cap_.value_or(Edge()) - usage_.most + (cap_ ? kHardCapLeeway : kGrowingLeeway);
    most = std::min(most, absl::Seconds(static_cast<double>(room) / fastest_bytes_per_second_));
  }
  return std::max(most, absl::Milliseconds(1));
}

void RaiseThreadPriority() {
  // From sched_setattr(2), which is newer than our headers.
  struct {
    uint32_t size = 48;
    uint32_t policy = SCHED_OTHER;
    uint64_t flags = 1;  // Threads that it starts get the usual priority.
    int32_t nice = getpriority(PRIO_PROCESS, 0);
    uint32_t priority = 0;
    uint64_t slice_ns = 100'000;  // From Linux 6.12, a short slice preempts on waking.
    uint64_t deadline_ns = 0;
    uint64_t period_ns = 0;
  } attributes;
  syscall(SYS_sched_setattr, 0, &attributes, 0);
  setpriority(PRIO_PROCESS, 0, -10);  // Where the user is allowed to.
}

}  // namespace trainshed::worker
