#pragma once

#include <initializer_list>
#include <string>
#include <thread>
#include <vector>

#include "absl/status/status.h"
#include "absl/synchronization/mutex.h"
#include "base/doorbell.h"
#include "server/jobs/coordinator.h"
#include "server/jobs/job_files.h"
#include "server/store/blob_store.h"
#include "server/store/layout.h"

namespace trainshed::server {

// Removes what is no longer needed. Records go before files, and a sweep finds the files that have
// lost theirs, so it may be interrupted anywhere. Thread-safe.
class Janitor {
 public:
  // The pointers must outlive this object.
  Janitor(Layout layout, Store* store, const BlobStore* blobs, const JobFiles* files,
          absl::Duration retention);

  // Starts sweeping, now and then. `coordinator` must live until Close returns.
  void Open(Coordinator* coordinator);
  void Close();

  // Removes an ended job, with its logs, folders and secrets. Its blobs follow shortly.
  absl::Status Remove(JobId id, bool force, absl::Time deadline);
  // The same for all the runs of a group. If one holds work, none is removed.
  absl::Status RemoveGroup(GroupId id, bool force, absl::Time deadline);
  // Soon removes the private files of an ended job that are safe in its results.
  void Tidy(const JobRecord& record);

 private:
  absl::Status CheckHoldsNoWork(const JobRecord& ended) const;
  void Run();
  absl::Status RemoveFiles(const JobRecord& record);
  // Lets the manifests with these digests go, and what they list.
  absl::Status Release(const std::string& owner, std::initializer_list<std::string> digests,
                       absl::Time last_own_touch);
  absl::Status RemoveStoredFolders(JobId id) const;
  absl::Status RemoveExpiredJobs();
  absl::Status RemoveStrayFolders() const;
  absl::Status RemoveSharedWrites() const;
  absl::Status SweepBlobs(BlobStore::Releases& released) const;

  const Layout layout_;
  Store* const store_;
  const BlobStore* const blobs_;
  const JobFiles* const files_;
  const absl::Duration retention_;
  Coordinator* coordinator_ = nullptr;

  absl::Mutex mutex_;
  std::vector<JobId> untidy_ ABSL_GUARDED_BY(mutex_);
  BlobStore::Releases released_ ABSL_GUARDED_BY(mutex_);
  bool closing_ ABSL_GUARDED_BY(mutex_) = false;

  Doorbell doorbell_;
  std::thread thread_;
};

}  // namespace trainshed::server
