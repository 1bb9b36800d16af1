// The coordinator's steps: it tells the scheduler, commits what that decides, and acts on it.
#include <algorithm>
#include <utility>

#include "absl/log/log.h"
#include "absl/strings/str_cat.h"
#include "absl/time/clock.h"
#include "base/process.h"
#include "base/rpc/time.h"
#include "server/jobs/coordinator.h"
#include "server/jobs/groups.h"
#include "server/jobs/orders.h"
#include "server/jobs/records.h"
#include "server/users/credentials.h"

namespace trainshed::server {
namespace {

// How often memory is measured while any job is alive. With none, the server sleeps.
constexpr absl::Duration kTick = absl::Milliseconds(250);
constexpr absl::Duration kHolderListAge = absl::Seconds(5);
// A worker speaks every second.
constexpr absl::Duration kSilence = absl::Seconds(5);

std::string WhatWorkerAwaits(const LiveJob::Worker& worker) {
  if (!worker.stall.empty()) return worker.stall;
  if (MonotonicNow() - worker.last_heard > 2 * kSilence) {
    return "waiting for its worker, which is alive but silent; a cancel would end it";
  }
  return worker.usage.activity();
}

}  // namespace

std::string Coordinator::WaitReason(JobId id, const LiveJob& job) const {
  if (live_.IsAhead(id)) return absl::StrCat("waiting for the store: ", live_.error().message());
  const store::v1::LiveAttempt& live = job.record.live();
  for (int rank = 0; rank < live.workers_size(); ++rank) {
    if (live.workers(rank).gone()) continue;
    std::string reason = WhatWorkerAwaits(job.running.value().workers[rank]);
    if (reason.empty()) continue;
    if (live.workers_size() == 1) return reason;
    return absl::StrCat("rank ", rank, " of ", live.workers_size(), " is ", reason);
  }
  return scheduler_->WaitReason(id);
}

void Coordinator::Step(std::vector<scheduler::Event> events) {
  absl::StatusOr<scheduler::Reading> reading = parts_.probe->Read();
  if (reading.ok() && reading->available < headroom_) {
    parts_.probe->FindHolders(kTick);
    reading = parts_.probe->Read();
  }
  if (reading.ok()) events.emplace_back(scheduler::HostMeasured{*std::move(reading)});
  const absl::Time now = absl::Now();
  do {
    for (const scheduler::Action& action : scheduler_->Apply(std::move(events), MonotonicNow())) {
      live_.Write(action, now);
    }
    events = live_.TakeHalts();
  } while (!events.empty());
  CommitAndAct();
  if (scheduler_->LimitsChange()) AnnounceGpuLimits();
  AnnounceCrowding();
  parts_.gpus->SetActive(scheduler_->queued_count() + scheduler_->running_count() > 0);
  // A suspended job would never end by itself, and the next server adopts it.
  const auto is_suspended = [this](JobId id) ABSL_SHARED_LOCKS_REQUIRED(mutex_) {
    const JobRecord& record = live_.Find(id)->record;
    return record.job().suspended() && !record.live().has_stop();
  };
  if (scheduler_->draining() && std::ranges::all_of(running_, is_suspended) && live_.error().ok()) {
    drained_ = true;
    hooks_.drained();
  }
  if (const absl::Time tick = NextTick(); tick < next_tick_) {
    next_tick_ = tick;
    doorbell_.Ring();
  }
}

void Coordinator::OnGpusMeasured(GpuInventory::Readings readings) {
  std::vector<scheduler::Event> events;
  events.reserve(readings.gpus.size() + 1);
  for (scheduler::GpuReading& reading : readings.gpus) {
    events.emplace_back(scheduler::GpuMeasured{std::move(reading)});
  }
  events.emplace_back(scheduler::GpusSearched{std::move(readings.search)});
  const absl::MutexLock lock(mutex_);
  Step(std::move(events));
}

void Coordinator::AnnounceGpuLimits() {
  for (const JobId id : running_) {
    std::vector<scheduler::GpuLimits> latest;
    for (const scheduler::GpuView& gpu : scheduler_->GpusOf(id)) latest.push_back(gpu.limits);
    if (std::exchange(live_.Find(id)->running.value().gpu_limits, latest) != latest)
      hooks_.changed(id);
  }
}

void Coordinator::AnnounceCrowding() {
  std::optional<bool> crowded;
  // Only a notebook's jobs have spare processes, and the others need not be woken.
  for (const JobId id : leased_) {
    LiveJob& job = *live_.Find(id);
    if (!crowded) crowded = scheduler_->IsCrowded();
    if (std::exchange(job.running.value().crowded, *crowded) != *crowded) hooks_.changed(id);
  }
}

void Coordinator::CommitAndAct() {
  for (const JobId id : live_.Commit().value_or(std::set<JobId>())) {
    Act(id);
    hooks_.changed(id);
  }
}

void Coordinator::Act(JobId id) {
  LiveJob& job = *live_.Find(id);
  const JobRecord& record = job.record;
  hooks_.stored(record);
  if (job.running && !FindAttempt({id, job.running->number}).ok()) {
    for (int rank = 0; rank < std::ssize(job.running->workers); ++rank) {
      parts_.executor->Release({{id, job.running->number}, rank});
    }
    job.running.reset();
    running_.erase(id);
    leased_.erase(id);
  }
  if (HasEnded(record.job())) {
    hooks_.ended(record);
    const std::optional<GroupId> group = GroupOf(record.job().spec());
    live_.Drop(id);
    if (group && !live_.HasRuns(*group)) hooks_.changed(WakeKeyOf(*group));
    return;
  }
  if (!record.has_live()) return;

  const absl::Time now = MonotonicNow();
  const store::v1::LiveAttempt& live = record.live();
  if (!job.running) {
    job.running = {.number = LiveAttemptOf(record).number,
                   .start_time = FromProto(LastAttempt(record).start_time()),
                   .prepare_only = live.prepare_only()};
    job.running->workers.resize(live.workers_size(), {.last_heard = now});
    running_.insert(id);
    if (record.job().spec().has_lease()) leased_.insert(id);
    const WorkerCredentials credentials(parts_.store->identity().secret());
    for (WorkerId worker{LiveAttemptOf(record)}; worker.rank < live.workers_size(); ++worker.rank) {
      const store::v1::LiveWorker& stored = live.workers(worker.rank);
      if (stored.gone()) continue;
      parts_.executor->Start(worker, record.job(), stored.node(), credentials.Issue(worker));
    }
  }
  job.running->orders = OrdersOf(record);
  for (int rank = 0; rank < live.workers_size(); ++rank) {
    const bool has_result = live.workers(rank).has_result();
    if (!live.has_stop() && !has_result) continue;
    const bool has_grace = live.stop().graceful() && !has_result;
    absl::Time& should_end = job.running->workers[rank].should_end;
    should_end =
        std::min(should_end, has_grace ? now + FromProto(record.job().spec().stop_grace()) : now);
  }
}

void Coordinator::KillSilentWorkers() {
  const absl::Time now = MonotonicNow();
  for (const JobId id : running_) {
    LiveJob::Running& running = live_.Find(id)->running.value();
    for (WorkerId worker{{id, running.number}}; worker.rank < std::ssize(running.workers);
         ++worker.rank) {
      LiveJob::Worker& seen = running.workers[worker.rank];
      if (now < seen.should_end || now < seen.last_heard + kSilence || !FindWorker(worker).ok()) {
        continue;
      }
      LOG(WARNING) << "killing the silent worker of attempt " << ToString(worker);
      parts_.executor->Stop(worker);
      seen.last_heard = now;
    }
  }
}

absl::Time Coordinator::NextTick() const {
  const bool idle = scheduler_->queued_count() == 0 && running_.empty() && live_.error().ok();
  return std::min(scheduler_->NextDeadline(),
                  idle ? absl::InfiniteFuture() : MonotonicNow() + kTick);
}

void Coordinator::KeepTime() {
  while (true) {
    absl::Time next;
    {
      const absl::MutexLock lock(mutex_);
      if (closing_) return;
      if (MonotonicNow() >= next_tick_) {
        Step({});
        if (!parts_.executor->StartsPromptly()) EndUnclaimedWorkers();
        KillSilentWorkers();
        EndLostWorkers();
        next_tick_ = NextTick();
      }
      next = next_tick_;
    }
    if (next != absl::InfiniteFuture()) parts_.probe->FindHolders(kHolderListAge);
    doorbell_.Wait(next - MonotonicNow());
  }
}

}  // namespace trainshed::server
