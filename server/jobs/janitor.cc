#include "server/jobs/janitor.h"

#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <ranges>
#include <set>
#include <utility>

#include "absl/log/log.h"
#include "absl/strings/str_cat.h"
#include "absl/time/clock.h"
#include "base/cache_layout.h"
#include "base/job_folders.h"
#include "base/process.h"
#include "base/rpc/time.h"
#include "base/status_macros.h"
#include "server/jobs/records.h"

namespace trainshed::server {
namespace {

// Blobs that no job refers to are kept so that an upload can finish: until it has paused for the
// first of these, or has taken the second.
constexpr absl::Duration kLongestUploadPause = absl::Hours(1);
constexpr absl::Duration kLongestUpload = absl::Hours(24);

// A sweep of the blobs reads every job's record, so removals share one: the next waits this many
// times as long as the last took.
constexpr int kRestAfterSweep = 50;

void LogIfError(const absl::Status& status) {
  if (!status.ok()) LOG(WARNING) << "cleaning up: " << status.message();
}

// Adds the manifests with these digests, and every blob that they list.
absl::Status CollectBlobs(const BlobStore& blobs, const std::string& owner,
                          std::initializer_list<std::string> digests, BlobStore::BlobSet& manifests,
                          BlobStore::BlobSet& all) {
  for (const std::string& digest : digests) {
    const BlobId id{owner, digest};
    if (digest.empty() || !manifests.insert(id).second) continue;
    all.insert(id);
    const absl::StatusOr<v1::Manifest> manifest = blobs.ReadManifest(id);
    if (absl::IsNotFound(manifest.status())) continue;
    RETURN_IF_ERROR(manifest.status());
    for (const v1::ManifestEntry& entry : manifest->entries()) {
      if (entry.has_digest()) all.insert({owner, entry.digest()});
    }
  }
  return absl::OkStatus();
}

}  // namespace

Janitor::Janitor(Layout layout, Store* store, const BlobStore* blobs, const JobFiles* files,
                 absl::Duration retention)
    : layout_(std::move(layout)),
      store_(store),
      blobs_(blobs),
      files_(files),
      retention_(retention) {}

void Janitor::Open(Coordinator* coordinator) {
  coordinator_ = coordinator;
  thread_ = std::thread(&Janitor::Run, this);
}

void Janitor::Close() {
  {
    const absl::MutexLock lock(mutex_);
    closing_ = true;
  }
  doorbell_.Ring();
  if (thread_.joinable()) thread_.join();
}

absl::Status Janitor::Remove(JobId id, bool force, absl::Time deadline) {
  ASSIGN_OR_RETURN(const JobRecord found, store_->GetJob(id));
  if (!force && HasEnded(found.job())) RETURN_IF_ERROR(CheckHoldsNoWork(found));
  ASSIGN_OR_RETURN(const JobRecord record, coordinator_->Remove(id, force, deadline));
  // The job is gone whatever happens now, and a later sweep tries again.
  LogIfError(RemoveFiles(record));
  return absl::OkStatus();
}

absl::Status Janitor::RemoveGroup(GroupId id, bool force, absl::Time deadline) {
  if (coordinator_->HasLiveRuns(id)) {
    return absl::FailedPreconditionError(ToString(id) + " has not ended; cancel it first");
  }
  ASSIGN_OR_RETURN(const auto runs, store_->RunsOf(id));
  // A run's files have gone on to the run that resumed it. If that succeeded, they are no loss.
  std::set<int> finished_points;
  std::vector<std::pair<JobId, bool>> removals;
  for (const auto& [job, point] : std::views::reverse(runs)) {
    ASSIGN_OR_RETURN(const JobRecord run, store_->GetJob(job));
    removals.emplace_back(job, force || finished_points.contains(point));
    if (!removals.back().second) RETURN_IF_ERROR(CheckHoldsNoWork(run));
    if (run.job().state() == v1::JOB_STATE_SUCCEEDED) finished_points.insert(point);
  }
  for (const auto& [job, forced] : removals) {
    const absl::StatusOr<JobRecord> record = coordinator_->Remove(job, forced, deadline);
    if (absl::IsNotFound(record.status())) continue;
    RETURN_IF_ERROR(record.status());
    LogIfError(RemoveFiles(*record));
  }
  return absl::OkStatus();
}

absl::Status Janitor::CheckHoldsNoWork(const JobRecord& ended) const {
  RETURN_IF_ERROR(CheckFetched(ended.job()));
  const std::string work = files_->WorkAtStake(ended);
  if (work.empty()) return absl::OkStatus();
  return absl::FailedPreconditionError(
      absl::StrCat("job ", ended.id(), " ", work, ", and --force removes it all the same"));
}

void Janitor::Tidy(const JobRecord& record) {
  if (!record.results_whole()) return;
  const absl::MutexLock lock(mutex_);
  untidy_.push_back(JobId{record.id()});
  doorbell_.Ring();
}

void Janitor::Run() {
  const absl::Duration period = std::clamp(retention_, absl::Seconds(1), absl::Hours(1));
  absl::Time next_sweep = MonotonicNow();
  // A release waits here while other jobs use the blob.
  BlobStore::Releases waiting;
  bool newly_released = false;
  absl::Time rested = absl::InfinitePast();
  while (true) {
    const bool sweep = MonotonicNow() >= next_sweep;
    if (sweep) {
      LogIfError(RemoveExpiredJobs());
      LogIfError(RemoveStrayFolders());
      LogIfError(RemoveSharedWrites());
      next_sweep = MonotonicNow() + period;
    }
    std::vector<JobId> untidy;
    BlobStore::Releases released;
    bool closing = false;
    {
      const absl::MutexLock lock(mutex_);
      untidy.swap(untidy_);
      released.swap(released_);
      closing = closing_;
    }
    for (const JobId id : untidy) LogIfError(RemoveStoredFolders(id));
    for (const auto& [blob, time] : released) waiting[blob] = std::max(waiting[blob], time);
    newly_released = newly_released || !released.empty();
    if (const absl::Time start = MonotonicNow();
        sweep || (newly_released && (closing || start >= rested))) {
      LogIfError(SweepBlobs(waiting));
      newly_released = false;
      rested = MonotonicNow() + kRestAfterSweep * (MonotonicNow() - start);
    }
    if (closing) return;
    doorbell_.Wait((newly_released ? std::min(rested, next_sweep) : next_sweep) - MonotonicNow());
  }
}

absl::Status Janitor::RemoveFiles(const JobRecord& record) {
  const v1::Job& job = record.job();
  absl::Status status = RemoveTree(layout_.logs() / job.id());
  status.Update(RemoveTree(layout_.job(JobId{record.id()})));
  const CacheLayout cache{layout_.cache(job.owner())};
  status.Update(RemoveTree(cache.results(job.id())));
  if (job.notification() != kNotificationPending)
    status.Update(RemoveTree(cache.notified(job.id())));
  // Whoever touched the job's upload after its submit, or its results after its end, was someone
  // else, who is about to refer to them.
  status.Update(Release(job.owner(), {job.spec().upload(), job.spec().inputs()},
                        FromProto(job.submit_time())));
  status.Update(Release(job.owner(), {job.results().manifest()}, FromProto(job.end_time())));
  if (const BlobId code{job.owner(), job.spec().code()}; !code.digest.empty()) {
    const absl::MutexLock lock(mutex_);
    released_[code] = std::max(released_[code], FromProto(job.submit_time()));
  }
  doorbell_.Ring();
  return status;
}

absl::Status Janitor::Release(const std::string& owner, std::initializer_list<std::string> digests,
                              absl::Time last_own_touch) {
  BlobStore::BlobSet manifests;
  BlobStore::BlobSet blobs;
  absl::Status status = CollectBlobs(*blobs_, owner, digests, manifests, blobs);
  const absl::MutexLock lock(mutex_);
  for (const BlobId& id : blobs) released_[id] = std::max(released_[id], last_own_touch);
  return status;
}

absl::Status Janitor::RemoveStoredFolders(JobId id) const {
  const JobFolders folders{layout_.job(id)};
  for (const Path& path :
       {folders.work(), folders.output(), folders.unpacked(), folders.unpacked_inodes(),
        folders.trace(), folders.started(), folders.inherited_history(), folders.input(),
        folders.input_unpacked(), folders.channel(), folders.metrics(), folders.observed(),
        folders.lock(), folders.ranks_lock(), folders.journals(), folders.piped_input(),
        folders.piped_input_ended()}) {
    RETURN_IF_ERROR(RemoveTree(path));
  }
  // These two go only if they are empty.
  std::error_code ignored;
  std::filesystem::remove(folders.checkpoints(), ignored);
  std::filesystem::remove(folders.root, ignored);
  return absl::OkStatus();
}

absl::Status Janitor::RemoveExpiredJobs() {
  std::vector<JobId> expired;
  const absl::Time cutoff = absl::Now() - retention_;
  RETURN_IF_ERROR(store_->VisitJobs(std::nullopt, [&](const JobRecord& record) {
    const v1::Job& job = record.job();
    if (HasEnded(job) && FromProto(job.end_time()) < cutoff && !HasUnfetchedResults(job) &&
        files_->WorkAtStake(record).empty()) {
      expired.push_back(JobId{record.id()});
    }
    return true;
  }));
  for (const JobId id : expired) {
    const auto record = coordinator_->Remove(id, /*force=*/false, absl::InfiniteFuture());
    // It may have been removed meanwhile, or a live job may start with its files.
    if (!absl::IsNotFound(record.status()) && !absl::IsFailedPrecondition(record.status()))
      LogIfError(record.ok() ? RemoveFiles(*record) : record.status());
  }
  return absl::OkStatus();
}

absl::Status Janitor::RemoveStrayFolders() const {
  absl::Status status;
  for (const Path& parent : {layout_.logs(), layout_.jobs()}) {
    ASSIGN_OR_RETURN(const std::vector<std::string> names, ListFolder(parent));
    for (const std::string& name : names) {
      const absl::StatusOr<JobId> id = ParseJobId(name);
      if (!id.ok()) continue;
      const absl::StatusOr<JobRecord> record = store_->GetJob(*id);
      if (absl::IsNotFound(record.status())) {
        status.Update(RemoveTree(parent / name));
      } else if (parent == layout_.jobs() && record.ok() && HasEnded(record->job()) &&
                 record->results_whole()) {
        status.Update(RemoveStoredFolders(*id));
      }
    }
  }
  return status;
}

// Only a job that was submitted before a write needs to know of it.
absl::Status Janitor::RemoveSharedWrites() const {
  if (!Exists(layout_.shared_writes())) return absl::OkStatus();
  ASSIGN_OR_RETURN(const std::vector<JobRecord> live, store_->LiveJobs());
  ASSIGN_OR_RETURN(const std::vector<std::string> names, ListFolder(layout_.shared_writes()));
  for (const std::string& name : names) {
    const Path file = layout_.shared_writes() / name;
    struct stat info{};
    if (live.empty() && stat(file.c_str(), &info) == 0 &&
        absl::TimeFromTimespec(info.st_mtim) < absl::Now() - absl::Hours(1) &&
        truncate(file.c_str(), 0) != 0) {
      return ErrnoError("empty", file);
    }
  }
  return absl::OkStatus();
}

absl::Status Janitor::SweepBlobs(BlobStore::Releases& released) const {
  if (ListFolder(layout_.blobs()).value_or(std::vector<std::string>()).empty()) {
    return absl::OkStatus();
  }
  BlobStore::BlobSet manifests;
  BlobStore::BlobSet in_use;
  absl::Status collecting;
  const auto collect = [&](const JobRecord& record) {
    const v1::Job& job = record.job();
    in_use.insert({job.owner(), job.spec().code()});
    collecting.Update(CollectBlobs(
        *blobs_, job.owner(), {job.spec().upload(), job.spec().inputs(), job.results().manifest()},
        manifests, in_use));
    for (const store::v1::LiveWorker& worker : record.live().workers()) {
      collecting.Update(CollectBlobs(*blobs_, job.owner(), {worker.result().results().manifest()},
                                     manifests, in_use));
    }
    return collecting.ok();
  };
  // History is read before submits are held up. Only live and newer jobs can gain blobs meanwhile.
  ASSIGN_OR_RETURN(const JobId last, store_->LastJobId());
  ASSIGN_OR_RETURN(const std::vector<JobRecord> live, store_->LiveJobs());
  RETURN_IF_ERROR(store_->VisitJobs(last, collect));
  const auto find_in_use = [&]() -> absl::StatusOr<BlobStore::BlobSet> {
    for (const JobRecord& earlier : live) {
      const absl::StatusOr<JobRecord> record = store_->GetJob(JobId{earlier.id()});
      if (!absl::IsNotFound(record.status())) collecting.Update(record.status());
      if (record.ok()) collect(*record);
    }
    RETURN_IF_ERROR(store_->VisitJobs(std::nullopt, [&](const JobRecord& record) {
      return JobId{record.id()} > last && collect(record);
    }));
    RETURN_IF_ERROR(collecting);
    return std::move(in_use);
  };
  const absl::Time now = absl::Now();
  return blobs_->Sweep(find_in_use,
                       {.all = now - kLongestUploadPause, .each = now - kLongestUpload}, released);
}

}  // namespace trainshed::server
