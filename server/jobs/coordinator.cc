#include "server/jobs/coordinator.h"

#include <algorithm>
#include <utility>

#include "absl/strings/str_cat.h"
#include "absl/time/clock.h"
#include "base/process.h"
#include "base/rpc/ranks.h"
#include "base/rpc/time.h"
#include "base/status_macros.h"
#include "base/text.h"
#include "server/jobs/device_views.h"
#include "server/jobs/gang_verdict.h"
#include "server/jobs/groups.h"
#include "server/jobs/likeness.h"
#include "server/jobs/records.h"
#include "server/jobs/spec.h"

namespace trainshed::server {
namespace {

absl::Status CheckDeadline(absl::Time deadline) {
  return absl::Now() < deadline ? absl::OkStatus()
                                : absl::DeadlineExceededError("the call's deadline has passed");
}

}  // namespace

absl::StatusOr<std::unique_ptr<Coordinator>> Coordinator::Recover(
    Parts parts, Hooks hooks, const scheduler::Config& config,
    const scheduler::PoolMaker& make_pool, int max_queued) {
  std::unique_ptr<Coordinator> coordinator(new Coordinator(parts, std::move(hooks), max_queued));
  RETURN_IF_ERROR(coordinator->Load(config, make_pool));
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

absl::Status Coordinator::Load(const scheduler::Config& config,
                               const scheduler::PoolMaker& make_pool) {
  const absl::MutexLock lock(mutex_);
  ASSIGN_OR_RETURN(const JobId last_id, parts_.store->LastJobId());
  ASSIGN_OR_RETURN(std::vector<JobRecord> records, parts_.store->LiveJobs());
  ASSIGN_OR_RETURN(const auto stored_profiles, parts_.store->Profiles());
  ASSIGN_OR_RETURN(const std::vector<WorkerId> started, parts_.executor->List());
  last_id_ = static_cast<int64_t>(last_id);

  std::ranges::stable_sort(records, {}, [](const JobRecord& record) {
    return record.has_live() ? FromProto(record.job().attempts().rbegin()->start_time())
                             : absl::InfiniteFuture();
  });
  std::vector<scheduler::Job> jobs;
  for (JobRecord& record : records) {
    jobs.push_back(ToSchedulerJob(record));
    live_.Add(std::move(record));
    RETURN_IF_ERROR(live_.LoadTrial(jobs.back().id));
    Act(jobs.back().id);
  }
  for (const WorkerId worker : started) {
    if (!FindAttempt(worker.attempt).ok()) parts_.executor->Release(worker);
  }
  std::vector<scheduler::Profile> profiles;
  std::ranges::transform(stored_profiles, std::back_inserter(profiles), FromRecord);
  scheduler_.emplace(config, make_pool, std::move(jobs), std::move(profiles), MonotonicNow());
  headroom_ = scheduler_->Devices().front().headroom;
  silence_limit_ = config.silence_limit;
  return absl::OkStatus();
}

absl::StatusOr<v1::Job> Coordinator::Submit(const Submission& submission) {
  if (submission.spec.gpu().kind() != v1::DEVICE_KIND_HOST) parts_.gpus->RefreshIfIdle();
  const absl::MutexLock lock(mutex_);
  if (absl::StatusOr<v1::Job> repeat = Repeat(submission); !absl::IsNotFound(repeat.status())) {
    return repeat;
  }
  RETURN_IF_ERROR(CheckAdmissible(submission, 1));
  const JobId id{last_id_ + 1};
  JobRecord record =
      NewRecord(id, submission.owner, submission.spec, submission.idempotency_key, absl::Now());
  record.set_profile_key(ProfileKey(submission.owner, submission.spec, submission.sources));
  RETURN_IF_ERROR(parts_.store->AddJob(record, submission.spec));
  ++last_id_;
  hooks_.stored(record);
  Step({scheduler::Submitted{ToSchedulerJob(live_.Add(std::move(record)).record)}});
  return View(id);
}

absl::Status Coordinator::CheckAdmissible(const Submission& submission, int64_t count) const {
  RETURN_IF_ERROR(CheckDeadline(submission.deadline));
  if (const int64_t room = max_queued_ - scheduler_->queued_count(); count > room) {
    return absl::ResourceExhaustedError(absl::StrCat(
        count == 1 ? "the queue is full"
                   : absl::StrCat("the sweep has ", count == INT64_MAX ? "more than " : "", count,
                                  " runs, and the queue has room for ", std::max<int64_t>(room, 0)),
        ": its limit is ", Count(max_queued_, "job")));
  }
  RETURN_IF_ERROR(scheduler_->CheckFits(ToRequest(submission.owner, submission.spec, ""), count));
  // Until then the store cannot say which jobs have ended.
  RETURN_IF_ERROR(live_.error());
  for (const std::string& text : AwaitedJobs(submission.spec)) {
    ASSIGN_OR_RETURN(const JobId id, ParseJobId(text));
    if (live_.Find(id) != nullptr) continue;
    ASSIGN_OR_RETURN(const JobRecord earlier, parts_.store->GetJob(id));
    if (earlier.job().state() != v1::JOB_STATE_SUCCEEDED) {
      return absl::FailedPreconditionError(
          absl::StrCat("the job could never start: job ", text, " has ended without success"));
    }
  }
  const size_t each = count == 1 ? 0 : 2 * Redact(submission.spec).ByteSizeLong();
  return parts_.reserve->CheckRoom(
      static_cast<Bytes>(submission.spec.ByteSizeLong() + count * each));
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
  if (!live->running) return job;
  v1::Attempt& attempt = *job.mutable_attempts()->rbegin();
  const std::vector<LiveJob::Worker>& workers = live->running->workers;
  AddUsage(FullestUsage(workers), attempt);
  AddGpuUse(scheduler_->GpusOf(id), attempt);
  attempt.set_park_obstacle(scheduler_->ParkObstacle(id));
  for (v1::Rank& rank : *attempt.mutable_ranks()) AddUsage(workers.at(rank.rank()).usage, rank);
  return job;
}

v1::Attempt Coordinator::Measured(const LiveJob& job, int rank) const {
  v1::Attempt attempt;
  *attempt.mutable_devices() = LastAttempt(job.record).devices();
  AddUsage(job.running.value().workers.at(rank).usage, attempt);
  if (job.running->workers.size() == 1) {
    AddGpuUse(scheduler_->GpusOf(JobId{job.record.id()}), attempt);
  }
  return attempt;
}

std::vector<JobId> Coordinator::ListLive(std::optional<std::string_view> owner, bool queued,
                                         bool running, JobId newest, size_t limit) const {
  const absl::MutexLock lock(mutex_);
  std::vector<JobId> ids;
  const auto consider = [&](JobId id, const LiveJob& job) {
    if ((!owner || job.record.job().owner() == *owner) && (job.running ? running : queued)) {
      ids.push_back(id);
    }
  };
  if (queued) {
    for (auto at = std::reverse_iterator(live_.all().upper_bound(newest));
         at != live_.all().rend() && ids.size() < limit; ++at) {
      consider(at->first, at->second);
    }
    return ids;
  }
  for (auto at = std::reverse_iterator(running_.upper_bound(newest));
       at != running_.rend() && ids.size() < limit; ++at) {
    consider(*at, *live_.Find(*at));
  }
  return ids;
}

absl::Status Coordinator::Cancel(const std::vector<JobId>& ids, bool force, absl::Time deadline) {
  std::vector<scheduler::Event> events;
  events.reserve(ids.size());
  for (const JobId id : ids) events.emplace_back(scheduler::CancelRequested{id, force});
  const absl::MutexLock lock(mutex_);
  return StepFor(std::move(events), deadline);
}

absl::Status Coordinator::Update(const std::vector<JobId>& ids, const v1::UpdateJobRequest& changes,
                                 absl::Time deadline) {
  ASSIGN_OR_RETURN(scheduler::UpdateRequested update, ToUpdate(changes));
  std::vector<scheduler::Event> events;
  for (const JobId id : ids) {
    update.job = id;
    events.emplace_back(update);
  }
  const absl::MutexLock lock(mutex_);
  return StepFor(std::move(events), deadline);
}

absl::Status Coordinator::StepFor(std::vector<scheduler::Event> events, absl::Time deadline) {
  RETURN_IF_ERROR(CheckDeadline(deadline));
  Step(std::move(events));
  if (live_.error().ok()) return absl::OkStatus();
  return absl::InternalError(
      absl::StrCat("it takes effect once it can be recorded: ", live_.error().message()));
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

absl::Status Coordinator::NoteNotified(JobId id, std::string outcome) {
  const absl::MutexLock lock(mutex_);
  ASSIGN_OR_RETURN(JobRecord record, parts_.store->GetJob(id));
  record.mutable_job()->set_notification(std::move(outcome));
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
  if (!force) RETURN_IF_ERROR(CheckFetched(job));
  if (const std::optional<JobId> heir = live_.HeirOf(id); heir && !force) {
    return absl::FailedPreconditionError(absl::StrCat("job ", ToString(*heir),
                                                      " starts with the files of job ", job.id(),
                                                      "; wait for it to end, or use --force"));
  }
  Store::Batch batch;
  batch.RemoveJob(record);
  if (const std::optional<GroupId> group = GroupOf(job.spec())) {
    ASSIGN_OR_RETURN(const bool stays, parts_.store->HasSiblings(record));
    const absl::StatusOr<GroupRecord> stored = parts_.store->GetGroup(*group);
    if (!stays && stored.ok()) batch.RemoveGroup(*stored);
  }
  RETURN_IF_ERROR(live_.CommitUrgently(batch));
  parts_.store->DropEnvironment(record);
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

absl::StatusOr<int> Coordinator::Wake(WorkerId worker, bool starts_process) {
  const AttemptId wanted = worker.attempt;
  const absl::MutexLock lock(mutex_);
  const LiveJob* job = live_.Find(wanted.job);
  if (wanted.number != 0 && !FindAttempt(wanted).ok()) {
    return absl::AbortedError(absl::StrCat("attempt ", ToString(wanted), " is not alive"));
  }
  if (job == nullptr) {
    RETURN_IF_ERROR(View(wanted.job).status());
    return absl::FailedPreconditionError(absl::StrCat("job ", ToString(wanted.job), " has ended"));
  }
  RETURN_IF_ERROR(CheckRank(job->record.job(), worker.rank));
  if (const store::v1::LiveAttempt& live = job->record.live();
      live.workers_size() > 1 && !live.has_stop() &&
      EndingOf(live.workers(worker.rank)) != nullptr) {
    return absl::FailedPreconditionError(
        absl::StrCat("rank ", worker.rank, " of job ", ToString(wanted.job), " has ended"));
  }
  if (starts_process && job->running && job->running->orders.frozen()) {
    return absl::FailedPreconditionError(
        absl::StrCat("job ", ToString(wanted.job), " is ", WaitReason(wanted.job, *job)));
  }
  const int number = job->running && !job->running->prepare_only ? job->running->number : 0;
  // If that starts it, the change is announced as any other.
  if (!job->running || job->record.live().idle()) Step({scheduler::WakeRequested{wanted.job}});
  return number;
}

void Coordinator::Interrupt(JobId id) {
  const absl::MutexLock lock(mutex_);
  LiveJob* job = live_.Find(id);
  if (job == nullptr || !job->running) return;
  // By the clock, so that it differs from any that an earlier server sent.
  job->running->interrupts = absl::GetCurrentTimeNanos();
  hooks_.changed(id);
}

void Coordinator::BeginDrain() {
  const absl::MutexLock lock(mutex_);
  ++drains_;
  Step({scheduler::DrainChanged{true}});
}

void Coordinator::EndDrain() {
  const absl::MutexLock lock(mutex_);
  if (--drains_ == 0 && !drained_) Step({scheduler::DrainChanged{false}});
}

bool Coordinator::AwaitDrained(absl::Duration timeout) const {
  const absl::MutexLock lock(mutex_);
  return mutex_.AwaitWithTimeout(absl::Condition(&drained_), timeout);
}

void Coordinator::ReleaseDrains() {
  const absl::MutexLock lock(mutex_);
  drained_ = true;
}

void Coordinator::SetQuota(std::string owner, const scheduler::Quota& quota) {
  const absl::MutexLock lock(mutex_);
  Step({scheduler::QuotaChanged{std::move(owner), quota}});
}

Coordinator::Overview Coordinator::Summarize() {
  const absl::MutexLock lock(mutex_);
  Step({});
  Overview overview{.host_capacity = scheduler_->HostCapacity(),
                    .queued = scheduler_->queued_count(),
                    .running = scheduler_->running_count(),
                    .draining = scheduler_->draining()};
  std::ranges::transform(scheduler_->Devices(), std::back_inserter(overview.devices),
                         DescribeDevice);
  return overview;
}

}  // namespace trainshed::server
