// Has the built-in trainer check a job's files and size it, before the job queues.
#pragma once

#include <map>
#include <semaphore>

#include "absl/status/statusor.h"
#include "absl/time/time.h"
#include "server/store/blob_store.h"
#include "server/users/accounts.h"
#include "trainshed/v1/worker_service.pb.h"

namespace trainshed::server {

// On one kind of device, in its own memory.
struct TrainerNeeds {
  // The memory that it takes to train on one example at a time, or with the most recomputation.
  Bytes least = 0;
  // The host memory that goes with that.
  Bytes least_host = 0;
  // The least that is worth starting in, where more can be had by waiting.
  Bytes minimum = 0;
  Bytes preferred = 0;
  // The model's batches cannot be split, so it saves memory by recomputation.
  bool whole_batches = false;
};

// For the host, and for each kind of GPU whose plug-in is installed.
using TrainerPlan = std::map<v1::DeviceKind, TrainerNeeds>;

// Reads what `trainshed-trainer --plan` printed. It fails as Planner::Plan does.
absl::StatusOr<TrainerPlan> ReadPlan(std::string_view output);
// The end of a job whose plan was made after it had queued, and could not be used. Its evidence is
// in the form of the trainer's own refusals.
v1::AttemptResult ToRefusal(const absl::Status& error);

// Adds a planned request for each kind of memory that the user has not capped, and drops caps for
// kinds that the trainer cannot use. `spec` is normalized. Fails if it could not run as asked.
absl::StatusOr<v1::JobSpec> WithPlan(v1::JobSpec spec, const TrainerPlan& plan);

// The files may be hostile, so only a child process reads them, within limits. Thread-safe.
class Planner {
 public:
  // `scratch` is a folder of its own, which it empties. The pointers must outlive this object.
  Planner(Path scratch, const BlobStore* blobs, const Accounts* accounts);

  // `spec` is normalized, and its blobs are pinned. Fails with the trainer's own words:
  // UNIMPLEMENTED for what it lacks, and INVALID_ARGUMENT for what is wrong.
  absl::StatusOr<TrainerPlan> Plan(const std::string& owner, const v1::JobSpec& spec,
                                   absl::Time deadline) const;

 private:
  static constexpr int kMostAtOnce = 2;

  // Fills `folder` with links in the place of the manifest's files: hard links if they are
  // `for_another` account, which cannot reach the blobs' own folder.
  absl::Status LinkManifest(const BlobId& manifest, const Path& folder, bool for_another) const;

  Path scratch_;
  const BlobStore* blobs_;
  const Accounts* accounts_;
  mutable std::counting_semaphore<kMostAtOnce> turns_{kMostAtOnce};
};

}  // namespace trainshed::server
