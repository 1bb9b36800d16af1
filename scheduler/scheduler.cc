#include "scheduler/scheduler.h"

#include <algorithm>
#include <deque>
#include <set>
#include <utility>

#include "absl/log/check.h"
#include "absl/strings/str_cat.h"
#include "base/status_macros.h"
#include "base/text.h"
#include "scheduler/fair_share.h"
#include "scheduler/preemption.h"
#include "scheduler/queue.h"
#include "scheduler/recovery.h"
#include "scheduler/state.h"
#include "scheduler/wait_reason.h"

namespace trainshed::scheduler {

// Carries jobs from one state to the next. Which may run, and with what, is decided elsewhere.
class Scheduler::Impl {
 public:
  Impl(Config config, const PoolMaker& make_pool, std::vector<Job> jobs,
       std::vector<Profile> profiles, absl::Time now)
      : state_(std::move(config), Profiles(std::move(profiles)), now), pool_(make_pool(state_)) {
    for (Job& job : jobs) Add(std::move(job));
    for (auto& [id, entry] : state_.jobs) Link(entry);
  }

  std::vector<Action> Apply(std::vector<Event> events, absl::Time now) {
    state_.now = now;
    for (Event& event : events) std::visit([this](auto& kind) { On(kind); }, event);
    FireTimers();
    pool_->Adjust();
    MakeWay(state_, *pool_);
    pool_->Restore(/*queue_was_served=*/false);
    Admit(state_, *pool_);
    pool_->Restore(/*queue_was_served=*/true);
    return std::exchange(state_.actions, {});
  }

  bool Note(const UsageReported& report, absl::Time now) {
    state_.now = now;
    Entry* entry = state_.FindAttempt(report.job, report.attempt);
    if (entry == nullptr) return false;
    Run& run = entry->run;
    run.run_time = std::max(run.run_time, report.run_time);
    run.has_checkpoint = report.has_checkpoint;
    run.has_collectives = report.has_collectives;
    run.has_helpers = report.has_helpers;
    run.parked = report.parked;
    run.park_obstacle = report.park_obstacle;
    run.cpu = report.cpu;
    if (report.busy || report.phase == Phase::kPreparing || report.phase == Phase::kDelivering) {
      run.last_busy = now;
    }
    return pool_->Report(*entry, report);
  }

  absl::Time NextDeadline() const {
    return std::min(pool_->NextDeadline(),
                    timers_.empty() ? absl::InfiniteFuture() : timers_.begin()->time);
  }

  const State& state() const { return state_; }
  const Pool& pool() const { return *pool_; }

 private:
  enum class TimerKind { kRetry, kLease };
  // Late news of its old pods must not be taken for news of the next, which have the same names.
  static constexpr absl::Duration kPauseAfterGivingBack = absl::Seconds(1);

  struct Timer {
    absl::Time time;
    JobId job;
    TimerKind kind;

    auto operator<=>(const Timer&) const = default;
  };

  void On(Submitted& event) {
    Entry& entry = Add(std::move(event.job));
    entry.unchecked = pool_->IsStarting();
    Link(entry);
  }

  void On(const CancelRequested& event) {
    if (Entry* entry = Find(event.job)) Cancel(*entry, !event.force, event.summary);
  }

  void On(const UpdateRequested& event) {
    Entry* entry = Find(event.job);
    if (entry == nullptr) return;
    Job& job = entry->job;
    if (event.idle) SetIdle(job, *event.idle);
    if (!event.priority && !event.timeout && !event.suspended) return;
    state_.Dequeue(*entry);
    job.request.priority = event.priority.value_or(job.request.priority);
    job.request.timeout = event.timeout.value_or(job.request.timeout);
    job.suspended = event.suspended.value_or(job.suspended);
    entry->no_way_until = absl::InfinitePast();
    state_.actions.emplace_back(
        UpdateJob{job.id, job.request.priority, job.request.timeout, job.suspended});
    Requeue(*entry);
  }

  void SetIdle(Job& job, bool idle) {
    if (job.attempt && std::exchange(job.attempt->idle, idle) != idle) {
      state_.SetParking(job, job.attempt->parking);
    }
  }

  void Requeue(Entry& entry) {
    if (entry.job.suspended && !entry.job.attempt) state_.GiveUpSlot(entry);
    state_.EnqueueIfReady(entry);
  }

  void On(const UsageReported& report) { Note(report, state_.now); }

  void On(const WorkerFailed& event) {
    Entry* entry = state_.FindAttempt(event.job, event.attempt);
    if (entry == nullptr || entry->attempt().stop) return;
    const std::string reason = event.hung ? "it has hung" : "one of its ranks has ended";
    state_.RequestStop(entry->job, {.kind = StopKind::kWorkerFailed,
                                    .graceful = event.graceful,
                                    .summary = absl::StrCat("Stopped because ", reason, "."),
                                    .cause = event.hung ? Cause::kHang : Cause::kCollectiveFailure,
                                    .reason = reason});
  }

  void On(AttemptGone& event) {
    Entry* entry = state_.FindAttempt(event.job, event.attempt);
    if (entry == nullptr) return;
    Job& job = entry->job;
    if (entry->attempt().prepare_only && event.outcome.cause == Cause::kNone) {
      const std::optional<Stop>& order = entry->attempt().stop;
      if (!order || order->kind != StopKind::kCancel) {
        job.history.prepared = true;
        return StartAgainLater(*entry, std::move(event.planned));
      }
      // The command has not run, so this is no success that beats the cancel.
      event.outcome.obeyed_stop = true;
    }
    if (entry->attempt().stop && entry->attempt().stop->kind == StopKind::kGiveBack &&
        event.outcome.obeyed_stop) {
      SetTimer(*entry, TimerKind::kRetry, state_.now + kPauseAfterGivingBack);
      return StartAgainLater(*entry, std::nullopt);
    }
    const Circumstances circumstances = pool_->Review(*entry, event.outcome);
    const Outcome& outcome = event.outcome;
    const std::optional<Stop> requested = entry->attempt().stop;
    const std::optional<Stop> stop = EffectiveStop(entry->attempt(), outcome);
    const Recovery recovery = Recover(job, outcome, circumstances);
    const Cause cause = stop ? stop->cause : outcome.cause;
    const DeviceKind processor = entry->attempt().shares.back().kind;

    job.history = recovery.history;
    pool_->Close(*entry, cause, outcome);
    state_.Close(*entry);
    state_.actions.emplace_back(
        EndAttempt{event.job, stop, cause, recovery.sentence, recovery.history});
    // Only a whole run shows what a job needs.
    if (cause == Cause::kNone) {
      Learn(ProfileKeyOf(job, processor, DeviceKind::kHost), outcome.peak, outcome.cpu);
      if (processor != DeviceKind::kHost) {
        Learn(ProfileKeyOf(job, processor, processor), outcome.gpu_peak);
      }
    }
    if (!recovery.ending) {
      if (job.history.gpu.wanted > 0 && !job.request.on_demand) {
        state_.outgrown[job.request.profile_key] = job.id;
      }
      entry->dormant = entry->job.request.on_demand;
      if (recovery.delay > absl::ZeroDuration()) {
        SetTimer(*entry, TimerKind::kRetry, state_.now + recovery.delay);
      }
      Requeue(*entry);
      return;
    }
    const bool by_request = requested && (stop || recovery.ending == Ending::kCancelled);
    End(event.job, *recovery.ending, by_request ? requested->summary : outcome.summary);
  }

  void StartAgainLater(Entry& entry, std::optional<Request> planned) {
    pool_->Close(entry, Cause::kNone, {});
    state_.Close(entry);
    if (planned) entry.job.request = *std::move(planned);
    History& history = entry.job.history;
    --history.attempts;
    state_.actions.emplace_back(
        EndAttempt{.job = entry.job.id, .history = history, .never_ran = true});
    Requeue(entry);
  }

  void On(Observation& observation) {
    const bool was_starting = pool_->IsStarting();
    pool_->Observe(std::move(observation));
    if (!was_starting || pool_->IsStarting()) return;
    // These would have been refused, had the GPUs been known.
    std::map<JobId, absl::Status> misfits;
    for (auto& [id, entry] : state_.jobs) {
      if (!std::exchange(entry.unchecked, false) || entry.job.history.attempts > 0) continue;
      if (absl::Status fit = pool_->CheckFits(entry.job.request); !fit.ok()) {
        misfits[id] = std::move(fit);
      }
    }
    for (const auto& [id, why] : misfits) {
      End(id, Ending::kFailed, absl::StrCat("Never started, as ", why.message(), "."));
    }
  }

  void On(const FollowingChanged& event) {
    if (Entry* entry = Find(event.job)) {
      SetTimer(*entry, TimerKind::kLease,
               event.followed ? absl::InfiniteFuture() : state_.now + entry->job.request.lease);
    }
  }

  void On(const WakeRequested& event) {
    Entry* entry = Find(event.job);
    if (entry == nullptr) return;
    SetIdle(entry->job, false);
    if (std::exchange(entry->dormant, false)) Requeue(*entry);
  }

  void On(const DrainChanged& event) { state_.draining = event.draining; }

  void On(const QuotaChanged& event) { state_.owners[event.owner].quota = event.quota; }

  Entry* Find(JobId job) {
    const auto found = state_.jobs.find(job);
    return found == state_.jobs.end() ? nullptr : &found->second;
  }

  Entry& Add(Job job) {
    const auto [at, is_new] = state_.jobs.try_emplace(job.id);
    CHECK(is_new) << "job " << static_cast<int64_t>(job.id) << " was submitted twice";
    Entry& entry = at->second;
    entry.job = std::move(job);
    state_.Register(entry);
    if (entry.job.attempt) {
      state_.Open(entry);
      pool_->Open(entry);
    }
    entry.dormant =
        entry.job.request.on_demand && !entry.job.attempt && entry.job.history.attempts > 0;
    SetTimer(entry, TimerKind::kLease, state_.now + entry.job.request.lease);
    return entry;
  }

  void Link(Entry& entry) {
    for (const JobId id : entry.job.request.after) {
      // Waiting only for earlier jobs rules out cycles.
      if (Entry* awaited = id < entry.job.id ? Find(id) : nullptr) {
        awaited->dependents.insert(entry.job.id);
        entry.awaited.insert(id);
      }
    }
    Requeue(entry);
  }

  void Cancel(Entry& entry, bool graceful, std::string summary) {
    if (!entry.job.attempt) return End(entry.job.id, Ending::kCancelled, std::move(summary));
    if (const std::optional<Stop>& earlier = entry.attempt().stop) {
      graceful = graceful && earlier->graceful;
      if (earlier->kind == StopKind::kCancel) {
        if (graceful == earlier->graceful) return;
        summary = earlier->summary;
      }
    }
    state_.RequestStop(entry.job, {StopKind::kCancel, graceful, std::move(summary)});
  }

  // Ends the job, and with it every job that can no longer start.
  void End(JobId job, Ending ending, std::string summary) {
    std::deque<EndJob> endings = {{job, ending, std::move(summary)}};
    for (; !endings.empty(); endings.pop_front()) {
      const EndJob& end = endings.front();
      Entry* entry = Find(end.job);
      if (entry == nullptr) continue;
      for (const JobId id : entry->awaited) {
        if (Entry* awaited = Find(id)) awaited->dependents.erase(end.job);
      }
      for (const JobId id : entry->dependents) {
        if (end.ending == Ending::kSucceeded) {
          Entry& dependent = state_.jobs.at(id);
          dependent.awaited.erase(end.job);
          Requeue(dependent);
        } else {
          endings.push_back({id, Ending::kCancelled,
                             absl::StrCat("Cancelled because job ", static_cast<int64_t>(end.job),
                                          ", which it was to run after, did not succeed.")});
        }
      }
      SetTimer(*entry, TimerKind::kRetry, absl::InfiniteFuture());
      SetTimer(*entry, TimerKind::kLease, absl::InfiniteFuture());
      state_.Unregister(*entry);
      const auto outgrown = state_.outgrown.find(entry->job.request.profile_key);
      if (outgrown != state_.outgrown.end() && outgrown->second == end.job) {
        state_.outgrown.erase(outgrown);
      }
      state_.jobs.erase(end.job);
      state_.actions.emplace_back(end);
    }
  }

  void Learn(const std::string& key, Bytes peak, CpuUse cpu = {}) {
    state_.actions.emplace_back(SaveProfile{state_.profiles.Learn(key, peak, cpu)});
    if (std::optional<std::string> dropped = state_.profiles.Trim()) {
      state_.actions.emplace_back(ForgetProfile{*std::move(dropped)});
    }
  }

  // The infinite future clears it.
  void SetTimer(Entry& entry, TimerKind kind, absl::Time time) {
    std::optional<absl::Time>& slot =
        kind == TimerKind::kRetry ? entry.retry_time : entry.lease_end;
    if (slot) timers_.erase({*slot, entry.job.id, kind});
    slot.reset();
    if (time == absl::InfiniteFuture()) return;
    slot = time;
    timers_.insert({time, entry.job.id, kind});
  }

  void FireTimers() {
    while (!timers_.empty() && timers_.begin()->time <= state_.now) {
      const Timer timer = *timers_.begin();
      Entry& entry = state_.jobs.at(timer.job);
      SetTimer(entry, timer.kind, absl::InfiniteFuture());
      if (timer.kind == TimerKind::kRetry) {
        Requeue(entry);
      } else if (entry.job.request.on_demand && entry.job.attempt) {
        // Only the job knows whether it is at work. It ends its attempt once it is not.
        SetTimer(entry, TimerKind::kLease, state_.now + entry.job.request.lease);
      } else {
        Cancel(entry, /*graceful=*/true,
               absl::StrCat("Cancelled because no client followed it for ",
                            trainshed::FormatDuration(entry.job.request.lease), ", its lease."));
      }
    }
  }

  State state_;
  const std::unique_ptr<Pool> pool_;
  std::set<Timer> timers_;
};

Scheduler::Scheduler(Config config, const PoolMaker& make_pool, std::vector<Job> jobs,
                     std::vector<Profile> profiles, absl::Time now)
    : impl_(std::make_unique<Impl>(std::move(config), make_pool, std::move(jobs),
                                   std::move(profiles), now)) {}

Scheduler::~Scheduler() = default;

absl::Status Scheduler::CheckFits(const Request& request, int64_t count) const {
  const State& state = impl_->state();
  RETURN_IF_ERROR(impl_->pool().CheckFits(request));
  for (const JobId id : request.after) {
    const auto earlier = state.jobs.find(id);
    if (earlier == state.jobs.end() || !earlier->second.job.request.on_demand) continue;
    return absl::FailedPreconditionError(absl::StrCat("the job could never start: ", NameOf(id),
                                                      " serves a client, and so never succeeds"));
  }
  const auto owner = state.owners.find(request.owner);
  if (owner == state.owners.end()) return absl::OkStatus();
  const Quota& quota = owner->second.quota;
  if (quota.queued_jobs > 0 && owner->second.queued + count > quota.queued_jobs) {
    return absl::ResourceExhaustedError(absl::StrCat(
        "the job's owner may have ", Count(quota.queued_jobs, "job"), " waiting at once"));
  }
  return CheckQuota(quota, request);
}

std::vector<Action> Scheduler::Apply(std::vector<Event> events, absl::Time now) {
  return impl_->Apply(std::move(events), now);
}

bool Scheduler::Note(const UsageReported& report, absl::Time now) {
  return impl_->Note(report, now);
}

absl::Time Scheduler::NextDeadline() const { return impl_->NextDeadline(); }

std::string Scheduler::WaitReason(JobId job) const {
  const State& state = impl_->state();
  const auto found = state.jobs.find(job);
  return found == state.jobs.end() ? "" : ExplainWait(state, impl_->pool(), found->second);
}

std::string Scheduler::ParkObstacle(JobId job) const {
  const State& state = impl_->state();
  const auto found = state.jobs.find(job);
  if (found == state.jobs.end() || !found->second.job.attempt) return "";
  const Attempt& attempt = found->second.attempt();
  return attempt.gpus().empty() || attempt.parking ? "" : impl_->pool().ParkObstacle(found->second);
}

std::vector<GpuView> Scheduler::GpusOf(JobId job) const {
  const State& state = impl_->state();
  const auto found = state.jobs.find(job);
  if (found == state.jobs.end() || !found->second.job.attempt) return {};
  return impl_->pool().GpusOf(found->second);
}

std::vector<DeviceView> Scheduler::Devices() const { return impl_->pool().Devices(); }

Bytes Scheduler::HostCapacity() const { return impl_->pool().Capacity().host; }

bool Scheduler::LimitsChange() const { return impl_->pool().Resizes(); }

int64_t Scheduler::queued_count() const {
  return std::ssize(impl_->state().jobs) - running_count();
}

int64_t Scheduler::running_count() const { return std::ssize(impl_->state().running); }

bool Scheduler::IsCrowded() const {
  const State& state = impl_->state();
  return state.draining || state.HasReady() ||
         std::ranges::any_of(state.running, [&](const auto& pair) {
           return !impl_->pool().ExplainShortage(*pair.second).empty();
         });
}

bool Scheduler::draining() const { return impl_->state().draining; }

}  // namespace trainshed::scheduler
