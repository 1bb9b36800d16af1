#pragma once

#include <shared_mutex>
#include <span>
#include <string>

#include "absl/status/statusor.h"
#include "server/jobs/coordinator.h"
#include "server/jobs/planner.h"
#include "server/store/blob_store.h"

namespace trainshed::server {

// Checks a new job against everything outside the scheduler, keeps its code, and hands it to the
// coordinator. The slow work happens here, under no lock. Thread-safe.
class Intake {
 public:
  // All must outlive this object.
  struct Parts {
    Coordinator* coordinator = nullptr;
    const Store* store = nullptr;
    const Executor* executor = nullptr;
    const BlobStore* blobs = nullptr;
    DiskReserve* reserve = nullptr;
    // These two are null where jobs do not run on this host.
    const Planner* planner = nullptr;
    const Accounts* accounts = nullptr;
  };

  Intake(Parts parts, Path home, Bytes max_upload)
      : parts_(parts), home_(std::move(home)), max_upload_(max_upload) {}

  // The spec need not be normalized. It keeps any `code` that it has.
  absl::StatusOr<v1::Job> Submit(Coordinator::Submission submission) const;
  // A new sweep, whose spec has the placeholders.
  absl::StatusOr<GroupId> SubmitSweep(Coordinator::Submission submission,
                                      const v1::Sweep& asked) const;
  // Runs whose points are known. Their code is kept once for all. `needed` is as for
  // CheckPlaceholders.
  absl::StatusOr<GroupId> SubmitRuns(Coordinator::Sweep sweep,
                                     std::span<const std::string> needed) const;

 private:
  std::shared_lock<std::shared_mutex> PinBlobs(const v1::JobSpec& spec) const;
  // The checks and the work that a normalized spec still needs.
  absl::Status Complete(Coordinator::Submission& submission) const;
  absl::Status CheckUploads(Coordinator::Submission& submission) const;
  absl::Status Plan(Coordinator::Submission& submission) const;
  absl::Status KeepCode(Coordinator::Submission& submission) const;

  const Parts parts_;
  const Path home_;
  const Bytes max_upload_;
};

}  // namespace trainshed::server
