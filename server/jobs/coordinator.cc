#include "server/jobs/coordinator.h"

#include <algorithm>
#include <utility>

#include "absl/log/log.h"
#include "absl/strings/str_cat.h"
#include "absl/time/clock.h"
#include "base/process.h"
#include "base/rpc/time.h"
#include "base/status_macros.h"
#include "base/text.h"
#include "server/jobs/device_views.h"
#include "server/jobs/records.h"
#include "server/jobs/spec.h"
#include "server/users/credentials.h"

namespace trainshed::server {
namespace {

// How often memory is measured while any job is alive. With none, the server sleeps.
constexpr absl::Duration kTick = absl::Milliseconds(250);
constexpr absl::Duration kHolderListAge = absl::Seconds(5);
// A worker speaks every second.
constexpr absl::Duration kSilence = absl::Seconds(5);

absl::Status CheckDeadline(absl::Time deadline) {
  return absl::Now() < deadline ? absl::OkStatus()
                                : absl::DeadlineExceededError("the call's deadline has passed");
}

}  // namespace

absl::StatusOr<std::unique_ptr<Coordinator>> Coordinator::Recover(Parts parts, Hooks hooks,
                                                                  const scheduler::Config& config,
                                                                  int max_queued) {
  std::unique_ptr<Coordinator> coordinator(new Coordinator(parts, std::move(hooks), max_queued));
  RETURN_IF_ERROR(coordinator->Load(config));
  // Nothing may be decided before the GPUs are known, or their jobs would go to the CPU.
  coordinator->OnGpusMeasured(parts.gpus->Latest());
  parts.gpus->Listen(std::bind_front(&Coordinator::OnGpusMeasured, coordinator.get()));
  parts.executor->Open(coordinator.get());
  coordinator->timekeeper_ = std::thread(&Coordinator::KeepTime, coordinator.get());
  return coordinator;
}

Coordinator::Coordinator(Parts parts, Hooks hooks, int max_queued)
    : parts_(parts),
      hooks_(std::move(hooks)),
      max_queued_(max_queued),
      live_(parts.store, parts.reserve) {}

Coordinator::~Coordinator() {
  parts_.gpus->Listen(nullptr);
  {
    const absl::MutexLock lock(mutex_);
    closing_ = true;
  }
  doorbell_.Ring();
  if (timekeeper_.joinable()) timekeeper_.join();
  parts_.executor->Close();
}

absl::Status Coordinator::Load(const scheduler::Config& config) {
  const absl::MutexLock lock(mutex_);
  ASSIGN_OR_RETURN(const JobId last_id, parts_.store->LastJobId());
  ASSIGN_OR_RETURN(std::vector<JobRecord> records, parts_.store->LiveJobs());
  ASSIGN_OR_RETURN(const auto stored_profiles, parts_.store->Profiles());
  ASSIGN_OR_RETURN(const std::vector<AttemptId> started, parts_.executor->List());
  last_id_ = static_cast<int64_t>(last_id);

  std::ranges::stable_sort(records, {}, [](const JobRecord& record) {
    return record.has_live() ? FromProto(record.job().attempts().rbegin()->start_time())
                             : absl::InfiniteFuture();
  });
  std::vector<scheduler::Job> jobs;
  for (JobRecord& record : records) {
    jobs.push_back(ToSchedulerJob(record));
    live_.Add(std::move(record));
    Act(jobs.back().id);
  }
  for (const AttemptId attempt : started) {
    if (!FindAttempt(attempt).ok()) parts_.executor->Release(attempt);
  }
  std::vector<scheduler::Profile> profiles;
  std::ranges::transform(stored_profiles, std::back_inserter(profiles), FromRecord);
  scheduler_.emplace(config, std::move(jobs), std::move(profiles), MonotonicNow());
  return absl::OkStatus();
}

absl::StatusOr<v1::Job> Coordinator::Submit(const Submission& submission) {
  if (submission.spec.gpu().kind() != v1::DEVICE_KIND_HOST) parts_.gpus->RefreshIfIdle();
  const absl::MutexLock lock(mutex_);
  if (absl::StatusOr<v1::Job> repeat = Repeat(submission); !absl::IsNotFound(repeat.status())) {
    return repeat;
  }
  RETURN_IF_ERROR(CheckAdmissible(submission));
  const JobId id{last_id_ + 1};
  JobRecord record =
      NewRecord(id, submission.owner, submission.spec, submission.idempotency_key, absl::Now());
  Store::Batch batch;
  batch.AddJob(record, submission.spec);
  RETURN_IF_ERROR(parts_.store->Commit(batch));
  ++last_id_;
  hooks_.stored(record);
  Step({scheduler::Submitted{ToSchedulerJob(live_.Add(std::move(record)).record)}});
  return View(id);
}

absl::Status Coordinator::CheckAdmissible(const Submission& submission) const {
  RETURN_IF_ERROR(CheckDeadline(submission.deadline));
  RETURN_IF_ERROR(scheduler_->CheckFits(ToRequest(submission.owner, submission.spec, "")));
  if (scheduler_->queued_count() >= max_queued_) {
    return absl::ResourceExhaustedError(
        absl::StrCat("the queue is full: its limit is ", Count(max_queued_, "job")));
  }
  // Until then the store cannot say which jobs have ended.
  RETURN_IF_ERROR(live_.error());
  for (const std::string& text : submission.spec.after()) {
    ASSIGN_OR_RETURN(const JobId id, ParseJobId(text));
    if (live_.Find(id) != nullptr) continue;
    ASSIGN_OR_RETURN(const JobRecord earlier, parts_.store->GetJob(id));
    if (earlier.job().state() != v1::JOB_STATE_SUCCEEDED) {
      return absl::FailedPreconditionError(
          absl::StrCat("the job could never start: job ", text, " has ended without success"));
    }
  }
  return parts_.reserve->CheckRoom(static_cast<Bytes>(submission.spec.ByteSizeLong()));
}

absl::StatusOr<v1::Job> Coordinator::FindRepeat(const Submission& submission) const {
  const absl::MutexLock lock(mutex_);
  return Repeat(submission);
}

absl::StatusOr<v1::Job> Coordinator::Repeat(const Submission& submission) const {
  ASSIGN_OR_RETURN(const JobId id, parts_.store->FindByIdempotencyKey(submission.owner,
                                                                      submission.idempotency_key));
  ASSIGN_OR_RETURN(v1::JobSpec earlier, parts_.store->GetSpec(id));
  if (IsSameRequest(std::move(earlier), submission.spec)) return View(id);
  return absl::AlreadyExistsError(
      absl::StrCat("the idempotency key '", Printable(submission.idempotency_key),
                   "' belongs to job ", ToString(id), ", which asks for something else"));
}

absl::StatusOr<v1::Job> Coordinator::Get(JobId id) const {
  const absl::MutexLock lock(mutex_);
  return View(id);
}

absl::StatusOr<v1::Job> Coordinator::View(JobId id) const {
  const LiveJob* live = live_.Find(id);
  v1::Job job;
  if (live != nullptr && !live_.IsAhead(id)) {
    job = live->record.job();
  } else {
    ASSIGN_OR_RETURN(JobRecord record, parts_.store->GetJob(id));
    job = std::move(*record.mutable_job());
  }
  if (live == nullptr) return job;
  job.set_wait_reason(WaitReason(id, *live));
  if (live->running) {
    v1::Attempt& attempt = *job.mutable_attempts()->rbegin();
    attempt = Measured(id, *live, std::move(attempt));
  }
  return job;
}

v1::Attempt Coordinator::Measured(JobId id, const LiveJob& job, v1::Attempt attempt) const {
  attempt.set_host_bytes(job.running.value().usage.host_bytes());
  attempt.set_peak_host_bytes(job.running.value().usage.peak_host_bytes());
  *attempt.mutable_warnings() = job.running.value().usage.warnings();
  AddGpuUse(*scheduler_, id, attempt);
  return attempt;
}

void Coordinator::KeepResult(JobId id, const LiveJob& job, v1::AttemptResult result) {
  KeepHighestPeaks(Measured(id, job, *job.record.job().attempts().rbegin()), result);
  *live_.Change(id).mutable_live()->mutable_result() = std::move(result);
}

std::string Coordinator::WaitReason(JobId id, const LiveJob& job) const {
  if (live_.IsAhead(id)) return absl::StrCat("waiting for the store: ", live_.error().message());
  if (job.running && !job.running->stall.empty()) return job.running->stall;
  if (job.running && MonotonicNow() - job.running->last_heard > 2 * kSilence) {
    return "waiting for its worker, which is alive but silent; a cancel would end it";
  }
  if (job.running && !job.running->usage.activity().empty()) return job.running->usage.activity();
  return scheduler_->WaitReason(id);
}

absl::StatusOr<v1::Job> Coordinator::Cancel(JobId id, bool force, absl::Time deadline) {
  const absl::MutexLock lock(mutex_);
  RETURN_IF_ERROR(CheckDeadline(deadline));
  Step({scheduler::CancelRequested{id, force}});
  if (live_.IsAhead(id)) {
    return absl::InternalError(
        absl::StrCat("the cancel takes effect once it can be recorded: ", live_.error().message()));
  }
  return View(id);
}

absl::Status Coordinator::MarkFetched(JobId id, std::string_view manifest, absl::Time deadline) {
  const absl::MutexLock lock(mutex_);
  RETURN_IF_ERROR(CheckDeadline(deadline));
  const auto mark = [&](JobRecord& record) {
    // A job whose worker was lost may have files to fetch, and no results on record.
    const bool has_any =
        record.job().has_results() || (HasEnded(record.job()) && !record.results_whole());
    const bool same = has_any && record.job().results().manifest() == manifest;
    if (same) record.mutable_job()->mutable_results()->set_fetched(true);
    return same;
  };
  if (live_.Find(id) != nullptr) {
    mark(live_.Change(id));
    CommitAndAct();
    return live_.error();
  }
  ASSIGN_OR_RETURN(JobRecord record, parts_.store->GetJob(id));
  if (!mark(record)) return absl::OkStatus();
  Store::Batch batch;
  batch.UpdateJob(record);
  return live_.CommitUrgently(batch);
}

absl::StatusOr<JobRecord> Coordinator::Remove(JobId id, bool force, absl::Time deadline) {
  const absl::MutexLock lock(mutex_);
  RETURN_IF_ERROR(CheckDeadline(deadline));
  ASSIGN_OR_RETURN(JobRecord record, parts_.store->GetJob(id));
  const v1::Job& job = record.job();
  if (!HasEnded(job)) {
    return absl::FailedPreconditionError(
        absl::StrCat("job ", job.id(), " has not ended; cancel it first"));
  }
  if (!force && HasUnfetchedResults(job)) {
    return absl::FailedPreconditionError(absl::StrCat(
        "job ", job.id(), " has results that were never fetched; fetch them, or use --force"));
  }
  if (const std::optional<JobId> heir = live_.HeirOf(id); heir && !force) {
    return absl::FailedPreconditionError(absl::StrCat("job ", ToString(*heir),
                                                      " starts with the files of job ", job.id(),
                                                      "; wait for it to end, or use --force"));
  }
  Store::Batch batch;
  batch.RemoveJob(record);
  RETURN_IF_ERROR(live_.CommitUrgently(batch));
  hooks_.changed(id);
  return record;
}

void Coordinator::CountFollowers(JobId id, int change) {
  const absl::MutexLock lock(mutex_);
  LiveJob* job = live_.Find(id);
  if (job == nullptr) return;
  const bool was_followed = std::exchange(job->followers, job->followers + change) > 0;
  if (was_followed != (job->followers > 0) && job->record.job().spec().has_lease()) {
    Step({scheduler::FollowingChanged{id, !was_followed}});
  }
}

void Coordinator::NoteWaiting(JobId waiter, const std::string& owner) {
  const absl::MutexLock lock(mutex_);
  LiveJob* job = live_.Find(waiter);
  if (job == nullptr || !job->running || job->record.job().owner() != owner) return;
  // By the clock, so that two jobs which follow each other do not wake each other without end.
  const int64_t second = absl::ToUnixSeconds(MonotonicNow());
  if (std::exchange(job->running->waits, second) != second) hooks_.changed(waiter);
}

absl::StatusOr<int> Coordinator::Wake(AttemptId wanted) {
  const absl::MutexLock lock(mutex_);
  const LiveJob* job = live_.Find(wanted.job);
  if (wanted.number != 0 && !FindAttempt(wanted).ok()) {
    return absl::AbortedError(absl::StrCat("attempt ", ToString(wanted), " is not alive"));
  }
  if (job == nullptr) {
    RETURN_IF_ERROR(View(wanted.job).status());
    return absl::FailedPreconditionError(absl::StrCat("job ", ToString(wanted.job), " has ended"));
  }
  if (job->running) return job->running->number;
  // If that starts it, the change is announced as any other.
  Step({scheduler::WakeRequested{wanted.job}});
  return 0;
}

void Coordinator::Drain() {
  const absl::MutexLock lock(mutex_);
  Step({scheduler::DrainRequested{}});
}

void Coordinator::SetQuota(std::string owner, const scheduler::Quota& quota) {
  const absl::MutexLock lock(mutex_);
  Step({scheduler::QuotaChanged{std::move(owner), quota}});
}

Coordinator::Overview Coordinator::Summarize() {
  const absl::MutexLock lock(mutex_);
  Step({});
  return {DescribeDevices(*scheduler_), scheduler_->host().Capacity(), scheduler_->queued_count(),
          scheduler_->running_count(), scheduler_->draining()};
}

void Coordinator::Step(std::vector<scheduler::Event> events) {
  absl::StatusOr<scheduler::Reading> reading = parts_.probe->Read();
  if (reading.ok() && reading->available < scheduler_->host().limits().headroom) {
    // A job may be about to be stopped, and its user told who is to blame.
    parts_.probe->FindHolders(kTick);
    reading = parts_.probe->Read();
  }
  if (reading.ok()) events.emplace_back(scheduler::HostMeasured{*std::move(reading)});
  const absl::Time now = absl::Now();
  for (const scheduler::Action& action : scheduler_->Apply(std::move(events), MonotonicNow())) {
    live_.Write(action, now);
  }
  CommitAndAct();
  AnnounceGpuLimits();
  parts_.gpus->SetActive(scheduler_->queued_count() + scheduler_->running_count() > 0);
  if (scheduler_->draining() && running_.empty() && live_.error().ok()) hooks_.drained();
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
    const std::vector<scheduler::GpuLimits> latest = scheduler_->GpuLimitsOf(id);
    if (std::exchange(live_.Find(id)->running.value().gpu_limits, latest) != latest)
      hooks_.changed(id);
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
  if (job.running && (!record.has_live() || LiveAttemptOf(record).number != job.running->number)) {
    parts_.executor->Release({id, job.running->number});
    job.running.reset();
    running_.erase(id);
  }
  if (HasEnded(record.job())) {
    hooks_.ended(record);
    live_.Drop(id);
    return;
  }
  if (!record.has_live()) return;

  const absl::Time now = MonotonicNow();
  if (!job.running) {
    const AttemptId attempt = LiveAttemptOf(record);
    parts_.executor->Start(attempt, record.job(),
                           WorkerCredentials(parts_.store->identity().secret()).Issue(attempt));
    job.running = {.number = attempt.number, .last_heard = now};
    running_.insert(id);
  }
  job.running->orders = OrdersOf(record);
  if (record.live().has_stop() || record.live().has_result()) {
    const bool has_grace = record.live().stop().graceful() && !record.live().has_result();
    job.running->should_end =
        std::min(job.running->should_end,
                 has_grace ? now + FromProto(record.job().spec().stop_grace()) : now);
  }
}

void Coordinator::KillSilentWorkers() {
  const absl::Time now = MonotonicNow();
  for (const JobId id : running_) {
    LiveJob::Running& running = live_.Find(id)->running.value();
    if (now < running.should_end || now < running.last_heard + kSilence) continue;
    LOG(WARNING) << "killing the silent worker of attempt " << ToString({id, running.number});
    parts_.executor->Stop({id, running.number});
    running.last_heard = now;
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
        if (scheduler_->cluster()) EndUnclaimedAttempts();
        KillSilentWorkers();
        next_tick_ = NextTick();
      }
      next = next_tick_;
    }
    if (next != absl::InfiniteFuture()) parts_.probe->FindHolders(kHolderListAge);
    doorbell_.Wait(next - MonotonicNow());
  }
}

}  // namespace trainshed::server
