#include "scheduler/scheduler.h"

#include <algorithm>
#include <deque>
#include <set>
#include <utility>

#include "absl/log/check.h"
#include "absl/strings/str_cat.h"
#include "base/status_macros.h"
#include "base/text.h"
#include "scheduler/cluster/cluster_pool.h"
#include "scheduler/fair_share.h"
#include "scheduler/host/eviction.h"
#include "scheduler/host/growth.h"
#include "scheduler/host/placement.h"
#include "scheduler/host/wait_reason.h"
#include "scheduler/queue.h"
#include "scheduler/recovery.h"
#include "scheduler/state.h"

namespace trainshed::scheduler {

namespace {

// Less than this is a desktop being drawn, or a library that polls.
constexpr int kBusyPercent = 20;

Cause CauseOf(const Stop& stop) {
  if (stop.kind == StopKind::kCancel) return Cause::kCancelled;
  return stop.device == kHost ? Cause::kHostOom : Cause::kDeviceOom;
}

bool IsComputing(const GpuReading& reading, JobId job) {
  return reading.utilization_percent.value_or(0) >= kBusyPercent &&
         (!reading.computing || reading.computing->contains(job));
}

GpuLimits LimitsOn(const Device& gpu, const Tenant& tenant) {
  const Bytes budget = tenant.share().budget;
  const auto listed = gpu.reading().processes.find(tenant.id());
  GpuLimits gpu_limits{.room = budget,
                       .ceiling = budget,
                       .measured = tenant.usage.measured,
                       .busy = IsComputing(gpu.reading(), tenant.id()),
                       .processes = listed == gpu.reading().processes.end() ? 0 : listed->second};
  if (!MayGrow(tenant.share().source) || tenant.usage.denied) return gpu_limits;
  const Bytes obtainable = gpu.ledger().ChargeOf(tenant.id()) + gpu.ledger().Free();
  gpu_limits.room = std::max(budget, obtainable);
  gpu_limits.ceiling = std::max(gpu_limits.room, gpu.OfferedSoon());
  // A job that has only just begun may be looking for the largest size that fits, and has little
  // to lose if it is not. So it does not wait for a neighbour to end.
  if (!tenant.usage.at_work) {
    gpu_limits.trial_limit =
        std::clamp(obtainable + SoonFree(gpu, tenant.id()), gpu_limits.room, gpu_limits.ceiling);
  }
  return gpu_limits;
}

}  // namespace

// Carries jobs from one state to the next. Which may run, and with what, is decided elsewhere.
class Scheduler::Impl {
 public:
  Impl(Config config, std::vector<Job> jobs, std::vector<Profile> profiles, absl::Time now)
      : state_(std::move(config), Profiles(std::move(profiles))), now_(now) {
    for (Job& job : jobs) Add(std::move(job));
    for (auto& [id, entry] : state_.jobs) Link(entry);
  }

  std::vector<Action> Apply(std::vector<Event> events, absl::Time now) {
    now_ = now;
    for (Event& event : events) std::visit([this](auto& kind) { On(kind); }, event);
    FireTimers();
    // A pod keeps the size that it was made with.
    if (!state_.config.cluster) {
      ResizeBudgets(state_, now);
      RelieveMemory(state_, now);
    }
    Admit(state_);
    return std::exchange(state_.actions, {});
  }

  absl::Time NextDeadline() const {
    return std::min(NextReliefTime(state_),
                    timers_.empty() ? absl::InfiniteFuture() : timers_.begin()->time);
  }

  const State& state() const { return state_; }

 private:
  enum class TimerKind { kRetry, kLease };

  struct Timer {
    absl::Time time;
    JobId job;
    TimerKind kind;

    auto operator<=>(const Timer&) const = default;
  };

  void On(Submitted& event) {
    Entry& entry = Add(std::move(event.job));
    entry.unchecked = state_.gpu_search.pending;
    Link(entry);
  }

  void On(const CancelRequested& event) {
    if (Entry* entry = Find(event.job)) Cancel(*entry, !event.force, "Cancelled on request.");
  }

  void On(const UsageReported& report) {
    Entry* entry = FindAttempt(report.job, report.attempt);
    if (entry == nullptr) return;
    entry->has_checkpoint = report.has_checkpoint;
    entry->has_collectives = report.has_collectives;
    Tenant& on_host = state_.host().TenantOf(report.job);
    state_.host().Report(on_host, report.used, report.peak, now_);
    // A pause at an earlier budget ends as soon as the worker hears of the new one.
    SetPaused(on_host, report.paused_at == on_host.share().budget);

    const std::span<const Share> shares = entry->attempt().gpus();
    for (size_t index = 0; index < std::min(shares.size(), report.gpus.size()); ++index) {
      const GpuUsage& usage = report.gpus[index];
      Device& gpu = state_.DeviceFor(shares[index].device, shares[index].kind);
      Tenant& tenant = gpu.TenantOf(report.job);
      gpu.Report(tenant, usage.used, usage.peak, now_);
      const bool waits = usage.wanted > shares[index].budget;
      tenant.usage.wanted = waits ? usage.wanted : 0;
      tenant.usage.escaped = usage.escaped;
      tenant.usage.denied = tenant.usage.denied && waits;
      SetPaused(tenant, waits && !tenant.usage.denied);
    }
  }

  void SetPaused(Tenant& tenant, bool paused) const {
    if (!paused || !MayGrow(tenant.share().source) || state_.config.cluster) {
      tenant.usage.paused_since.reset();
    } else if (!tenant.usage.paused_since) {
      tenant.usage.paused_since = now_;
    }
  }

  // Adds what only the scheduler has seen of the attempt's GPUs to its worker's account.
  Circumstances Complete(const Job& job, Outcome& outcome) const {
    Circumstances circumstances{state_.host().ledger().Offered(),
                                CeilingFor(state_, job.request.gpu)};
    if (const std::optional<ClusterLimits>& cluster = state_.config.cluster) {
      circumstances.gpu = {cluster->gpu_memory, cluster->gpu_memory};
    }
    for (const Share& share : job.attempt.value().gpus()) {
      const Usage& usage = state_.DeviceOf(share).TenantOf(job.id).usage;
      outcome.gpu_peak = std::max(outcome.gpu_peak, usage.peak);
      outcome.gpu_needed = std::max(outcome.gpu_needed, usage.wanted);
      circumstances.squeezed = circumstances.squeezed || usage.squeezed;
    }
    return circumstances;
  }

  void JudgeGpus(const Job& job, Cause cause, const Outcome& outcome) {
    for (const Share& share : job.attempt.value().gpus()) {
      Device& gpu = state_.DeviceFor(share.device, share.kind);
      if (cause == Cause::kDeviceFault) gpu.NoteFault(job.request.profile_key, now_);
      if (cause == Cause::kNone && outcome.gpu_peak > 0) gpu.NoteSuccess();
    }
  }

  void On(AttemptGone& event) {
    Entry* entry = FindAttempt(event.job, event.attempt);
    if (entry == nullptr) return;
    Job& job = entry->job;
    const Circumstances circumstances = Complete(job, event.outcome);
    const Outcome& outcome = event.outcome;
    const std::optional<Stop> ordered = entry->attempt().stop;
    const std::optional<Stop> stop = EffectiveStop(entry->attempt(), outcome);
    const Recovery recovery = Recover(job, outcome, circumstances);
    const Cause cause = stop ? CauseOf(*stop) : outcome.cause;
    const DeviceKind processor = entry->attempt().shares.back().kind;
    JudgeGpus(job, cause, outcome);

    job.history = recovery.history;
    state_.Close(*entry, outcome.gpu_peak, now_);
    state_.actions.emplace_back(
        EndAttempt{event.job, stop, cause, recovery.sentence, recovery.history});
    // Only a whole run shows what a job needs.
    if (cause == Cause::kNone) {
      Learn(ProfileKeyOf(job, processor, DeviceKind::kHost), outcome.peak);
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
        SetTimer(*entry, TimerKind::kRetry, now_ + recovery.delay);
      }
      EnqueueIfReady(*entry);
      return;
    }
    const bool by_order = ordered && (stop || recovery.ending == Ending::kCancelled);
    End(event.job, *recovery.ending, by_order ? ordered->summary : outcome.summary);
  }

  void On(HostMeasured& event) {
    if (!state_.config.cluster) state_.host().Measure(std::move(event.reading));
  }

  void On(const Placed& event) {
    if (Entry* entry = FindAttempt(event.job, event.attempt)) entry->placed = true;
  }

  void On(GpuMeasured& event) {
    Device& gpu = state_.DeviceFor(event.reading.id, event.reading.kind);
    gpu.Measure(std::move(event.reading), now_);
  }

  void On(GpusSearched& event) {
    const bool was_pending = std::exchange(state_.gpu_search, std::move(event.search)).pending;
    if (!was_pending || state_.gpu_search.pending) return;
    // These would have been refused, had the GPUs been known.
    std::map<JobId, absl::Status> misfits;
    for (auto& [id, entry] : state_.jobs) {
      if (!std::exchange(entry.unchecked, false) || entry.job.history.attempts > 0) continue;
      if (absl::Status fit = scheduler::CheckFits(state_, entry.job.request); !fit.ok()) {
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
               event.followed ? absl::InfiniteFuture() : now_ + entry->job.request.lease);
    }
  }

  void On(const WakeRequested& event) {
    Entry* entry = Find(event.job);
    if (entry != nullptr && std::exchange(entry->dormant, false)) EnqueueIfReady(*entry);
  }

  void On(const DrainRequested&) { state_.draining = true; }

  void On(const QuotaChanged& event) { state_.owners[event.owner].quota = event.quota; }

  Entry* Find(JobId job) {
    const auto found = state_.jobs.find(job);
    return found == state_.jobs.end() ? nullptr : &found->second;
  }

  Entry* FindAttempt(JobId job, int attempt) {
    Entry* entry = Find(job);
    const bool alive =
        entry != nullptr && entry->job.attempt && entry->job.history.attempts == attempt;
    return alive ? entry : nullptr;
  }

  Entry& Add(Job job) {
    const auto [at, is_new] = state_.jobs.try_emplace(job.id);
    CHECK(is_new) << "job " << static_cast<int64_t>(job.id) << " was submitted twice";
    Entry& entry = at->second;
    entry.job = std::move(job);
    ++state_.OwnerOf(entry.job).queued;
    if (entry.job.attempt) state_.Open(entry);
    entry.dormant =
        entry.job.request.on_demand && !entry.job.attempt && entry.job.history.attempts > 0;
    SetTimer(entry, TimerKind::kLease, now_ + entry.job.request.lease);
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
    EnqueueIfReady(entry);
  }

  void EnqueueIfReady(const Entry& entry) {
    if (!entry.job.attempt && entry.awaited.empty() && !entry.retry_time && !entry.dormant) {
      state_.LineOf(entry.job).insert(RankOf(entry.job));
    }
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
    state_.OrderStop(entry.job, {StopKind::kCancel, graceful, std::move(summary)});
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
          EnqueueIfReady(dependent);
        } else {
          endings.push_back({id, Ending::kCancelled,
                             absl::StrCat("Cancelled because job ", static_cast<int64_t>(end.job),
                                          ", which it was to run after, did not succeed.")});
        }
      }
      SetTimer(*entry, TimerKind::kRetry, absl::InfiniteFuture());
      SetTimer(*entry, TimerKind::kLease, absl::InfiniteFuture());
      state_.LineOf(entry->job).erase(RankOf(entry->job));
      --state_.OwnerOf(entry->job).queued;
      const auto outgrown = state_.outgrown.find(entry->job.request.profile_key);
      if (outgrown != state_.outgrown.end() && outgrown->second == end.job) {
        state_.outgrown.erase(outgrown);
      }
      state_.jobs.erase(end.job);
      state_.actions.emplace_back(end);
    }
  }

  void Learn(const std::string& key, Bytes peak) {
    state_.actions.emplace_back(SaveProfile{state_.profiles.Learn(key, peak)});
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
    while (!timers_.empty() && timers_.begin()->time <= now_) {
      const Timer timer = *timers_.begin();
      Entry& entry = state_.jobs.at(timer.job);
      SetTimer(entry, timer.kind, absl::InfiniteFuture());
      if (timer.kind == TimerKind::kRetry) {
        EnqueueIfReady(entry);
      } else {
        Cancel(entry, /*graceful=*/true,
               absl::StrCat("Cancelled because no client followed it for ",
                            trainshed::FormatDuration(entry.job.request.lease), ", its lease."));
      }
    }
  }

  State state_;
  std::set<Timer> timers_;
  absl::Time now_;
};

Scheduler::Scheduler(Config config, std::vector<Job> jobs, std::vector<Profile> profiles,
                     absl::Time now)
    : impl_(std::make_unique<Impl>(std::move(config), std::move(jobs), std::move(profiles), now)) {}

Scheduler::~Scheduler() = default;

absl::Status Scheduler::CheckFits(const Request& request) const {
  const State& state = impl_->state();
  RETURN_IF_ERROR(cluster() ? CheckFitsCluster(*cluster(), request)
                            : scheduler::CheckFits(state, request));
  const auto owner = state.owners.find(request.owner);
  if (owner == state.owners.end()) return absl::OkStatus();
  const Quota& quota = owner->second.quota;
  if (quota.queued_jobs > 0 && owner->second.queued >= quota.queued_jobs) {
    return absl::ResourceExhaustedError(absl::StrCat(
        "the job's owner may have ", Count(quota.queued_jobs, "job"), " waiting at once"));
  }
  return CheckQuota(quota, request);
}

std::vector<Action> Scheduler::Apply(std::vector<Event> events, absl::Time now) {
  return impl_->Apply(std::move(events), now);
}

absl::Time Scheduler::NextDeadline() const { return impl_->NextDeadline(); }

std::string Scheduler::WaitReason(JobId job) const {
  const State& state = impl_->state();
  const auto found = state.jobs.find(job);
  return found == state.jobs.end() ? "" : ExplainWait(state, found->second);
}

std::vector<GpuLimits> Scheduler::GpuLimitsOf(JobId job) const {
  const State& state = impl_->state();
  const auto found = state.jobs.find(job);
  std::vector<GpuLimits> gpu_limits;
  if (found == state.jobs.end() || !found->second.job.attempt) return gpu_limits;
  for (const Share& share : found->second.attempt().gpus()) {
    const Device& gpu = state.DeviceOf(share);
    gpu_limits.push_back(LimitsOn(gpu, gpu.TenantOf(job)));
  }
  return gpu_limits;
}

const std::optional<ClusterLimits>& Scheduler::cluster() const {
  return impl_->state().config.cluster;
}

const std::deque<Device>& Scheduler::devices() const { return impl_->state().devices; }

int64_t Scheduler::queued_count() const {
  return std::ssize(impl_->state().jobs) - running_count();
}

int64_t Scheduler::running_count() const { return std::ssize(impl_->state().running); }

bool Scheduler::draining() const { return impl_->state().draining; }

}  // namespace trainshed::scheduler
