#include "server/jobs/intake.h"

#include <utility>

#include "absl/container/flat_hash_set.h"
#include "absl/strings/str_cat.h"
#include "base/code_fingerprint.h"
#include "base/rpc/manifest.h"
#include "base/rpc/trainer_job.h"
#include "base/status_macros.h"
#include "base/text.h"
#include "base/trainer_protocol.h"
#include "server/jobs/code_snapshot.h"
#include "server/jobs/likeness.h"
#include "server/jobs/project.h"
#include "server/jobs/spec.h"
#include "server/sweep/placeholders.h"
#include "server/sweep/points.h"

namespace trainshed::server {
namespace {

constexpr size_t kMaxIdempotencyKeySize = 200;
constexpr Bytes kLargestSweep = MiB(128);

bool IsAtOrBelow(std::string_view path, std::string_view top) {
  return path.starts_with(top) && (path.size() == top.size() || path[top.size()] == '/');
}

absl::Status CheckRoomForMounts(const v1::Manifest& upload, const v1::JobSpec& spec) {
  for (const v1::Mount& mount : spec.mounts()) {
    for (const v1::ManifestEntry& entry : upload.entries()) {
      const bool in_the_way = entry.has_directory() ? entry.path().starts_with(mount.name() + "/")
                                                    : IsAtOrBelow(entry.path(), mount.name()) ||
                                                          IsAtOrBelow(mount.name(), entry.path());
      if (in_the_way) {
        return absl::InvalidArgumentError(absl::StrCat("the upload's '", Printable(entry.path()),
                                                       "' is in the way of the mount '",
                                                       Printable(mount.name()), "'"));
      }
    }
  }
  return absl::OkStatus();
}

// Unlike a job that can never run, this refusal is one that the caller can put right.
absl::StatusOr<v1::Manifest> ReadSent(const BlobStore& blobs, const BlobId& id) {
  absl::StatusOr<v1::Manifest> manifest = blobs.ReadWholeManifest(id);
  if (!absl::IsFailedPrecondition(manifest.status())) return manifest;
  return absl::AbortedError(manifest.status().message());
}

absl::Status Normalize(Coordinator::Submission& submission) {
  if (submission.idempotency_key.size() > kMaxIdempotencyKeySize) {
    return absl::InvalidArgumentError(
        absl::StrCat("the idempotency key is longer than ", kMaxIdempotencyKeySize, " bytes"));
  }
  // A rerun brings those of its first run, whose files may have changed since.
  DropPlannedMemory(submission.spec);
  if (submission.spec.has_packages()) submission.spec.mutable_packages()->clear_project();
  if (submission.spec.code().empty()) submission.spec.clear_code_fingerprint();
  ASSIGN_OR_RETURN(submission.spec, NormalizeSpec(std::move(submission.spec)));
  return absl::OkStatus();
}

// Checks each run's command, name and checkpoint folder. Returns the first run's command, followed
// by every word that only others have: those may name files that must be kept too.
absl::StatusOr<std::vector<std::string>> CheckRuns(const v1::JobSpec& common,
                                                   const std::vector<v1::SweepRun>& runs) {
  v1::JobSpec model;
  *model.mutable_command() = common.command();
  model.set_name(common.name());
  model.set_checkpoint_dir(common.checkpoint_dir());
  if (common.has_workdir()) model.set_workdir(common.workdir());
  std::vector<std::string> words;
  absl::flat_hash_set<std::string> seen;
  Bytes size = 0;
  for (const v1::SweepRun& run : runs) {
    v1::JobSpec own = model;
    FillRun(run, own);
    size += static_cast<Bytes>(own.ByteSizeLong());
    if (size > kLargestSweep) {
      return absl::InvalidArgumentError("the commands of all the runs take more than " +
                                        FormatSize(kLargestSweep));
    }
    for (const std::string& word : own.command()) {
      if (seen.insert(word).second || &run == &runs.front()) words.push_back(word);
    }
    RETURN_IF_ERROR(NormalizeSpec(std::move(own)).status());
  }
  return words;
}

}  // namespace

absl::StatusOr<v1::Job> Intake::Submit(Coordinator::Submission submission) const {
  RETURN_IF_ERROR(Normalize(submission));
  const auto pin = PinBlobs(submission.spec);
  const absl::Status status = Complete(submission);
  if (status.ok()) return parts_.coordinator->Submit(submission);
  // A repeat gets its job, even if the job has since removed its own folder.
  absl::StatusOr<v1::Job> repeat = parts_.coordinator->FindRepeat(submission);
  return repeat.ok() ? std::move(repeat) : status;
}

absl::StatusOr<GroupId> Intake::SubmitSweep(Coordinator::Submission submission,
                                            const v1::Sweep& asked) const {
  ASSIGN_OR_RETURN(const Points points, Points::Read(asked));
  RETURN_IF_ERROR(Normalize(submission));
  // A repeat may find the queue filled by its own first try.
  const std::string& key = submission.idempotency_key;
  const absl::StatusOr<GroupId> earlier = parts_.store->FindGroupByKey(submission.owner, key);
  const auto earlier_runs = earlier.ok() ? parts_.store->RunsOf(*earlier) : earlier.status();
  if (!earlier_runs.ok() || std::ssize(*earlier_runs) < points.count()) {
    RETURN_IF_ERROR(parts_.coordinator->CheckQueueRoom(submission, points.count()));
  }
  ASSIGN_OR_RETURN(std::vector<v1::SweepRun> runs, points.Expand());
  Coordinator::Sweep sweep{.common = std::move(submission), .max_parallel = asked.max_parallel()};
  for (v1::SweepRun& run : runs) {
    Hasher hasher;
    hasher.AddField(sweep.common.spec.checkpoint_key());
    for (const v1::Parameter& each : run.parameters()) hasher.AddField(each.SerializeAsString());
    sweep.runs.push_back(
        {.place = std::move(run), .checkpoint_key = std::move(hasher).Finish().substr(0, 16)});
  }
  return SubmitRuns(std::move(sweep), points.grid_names());
}

absl::StatusOr<GroupId> Intake::SubmitRuns(Coordinator::Sweep sweep,
                                           std::span<const std::string> needed) const {
  RETURN_IF_ERROR(Normalize(sweep.common));
  v1::JobSpec& spec = sweep.common.spec;
  if (spec.built_in() || spec.retry().on_demand() || spec.piped_input() || spec.has_terminal()) {
    return absl::InvalidArgumentError("a sweep takes a plain command, with no input");
  }
  std::vector<v1::SweepRun> places;
  places.reserve(sweep.runs.size());
  for (const Coordinator::Sweep::Run& run : sweep.runs) places.push_back(run.place);
  RETURN_IF_ERROR(CheckPlaceholders(spec, needed, places));
  ASSIGN_OR_RETURN(const std::vector<std::string> words, CheckRuns(spec, places));

  const auto pin = PinBlobs(spec);
  const auto command = spec.command();
  spec.mutable_command()->Assign(words.begin(), words.end());
  const absl::Status status = Complete(sweep.common);
  *spec.mutable_command() = command;
  // A worker would compare it with the files that its own command names.
  if (spec.has_workdir() && spec.code().empty()) spec.clear_code_fingerprint();
  if (status.ok()) return parts_.coordinator->SubmitSweep(sweep);
  const absl::StatusOr<GroupId> repeat = parts_.coordinator->FindRepeatedSweep(sweep);
  return repeat.ok() ? repeat : status;
}

std::shared_lock<std::shared_mutex> Intake::PinBlobs(const v1::JobSpec& spec) const {
  const bool has_blobs =
      spec.folder_case() != v1::JobSpec::FOLDER_NOT_SET || !spec.inputs().empty();
  return has_blobs ? parts_.blobs->Pin() : std::shared_lock<std::shared_mutex>();
}

absl::Status Intake::Complete(Coordinator::Submission& submission) const {
  absl::Status status = parts_.executor->Check(submission.owner, submission.spec);
  if (status.ok()) status = CheckUploads(submission);
  if (!AsksForPackages(submission.spec) && submission.spec.packages().project().empty()) {
    submission.spec.clear_packages();
  }
  if (status.ok() && submission.spec.built_in()) status = Plan(submission);
  return status.ok() ? KeepCode(submission) : status;
}

absl::Status Intake::Plan(Coordinator::Submission& submission) const {
  if (TrainerPlace(submission.spec) == submission.spec.command_size()) {
    return absl::InvalidArgumentError(
        absl::StrCat("the command of a built-in job must name ", kTrainerProgram));
  }
  if (parts_.planner == nullptr) {
    submission.spec.set_unplanned(true);
    return absl::OkStatus();
  }
  ASSIGN_OR_RETURN(const TrainerPlan plan,
                   parts_.planner->Plan(submission.owner, submission.spec, submission.deadline));
  ASSIGN_OR_RETURN(submission.spec, WithPlan(submission.spec, plan));
  return absl::OkStatus();
}

absl::Status Intake::KeepCode(Coordinator::Submission& submission) const {
  v1::JobSpec& spec = submission.spec;
  if (parts_.accounts == nullptr || !spec.has_workdir() || IsTrainerAlone(spec))
    return absl::OkStatus();
  // A job that goes on with an earlier one's code has that one's fingerprint.
  if (!spec.code().empty()) {
    submission.sources = spec.code_fingerprint();
    return absl::OkStatus();
  }
  ASSIGN_OR_RETURN(const Accounts::Place place, parts_.accounts->PlaceOf(submission.owner));
  std::string code;
  {
    const AccountRights rights(place.account);
    submission.sources =
        CodeFingerprint(spec.workdir(), {spec.command().begin(), spec.command().end()});
    spec.set_code_fingerprint(submission.sources);
    // Whoever works in a notebook's kernel means each edit to reach it.
    if (spec.live_code() || spec.retry().on_demand()) return absl::OkStatus();
    code = SnapshotCode(spec, home_).SerializeAsString();
  }
  RETURN_IF_ERROR(parts_.reserve->CheckRoom(std::ssize(code)));
  ASSIGN_OR_RETURN(*spec.mutable_code(), parts_.blobs->Put(submission.owner, code));
  return absl::OkStatus();
}

absl::Status Intake::CheckUploads(Coordinator::Submission& submission) const {
  v1::JobSpec& spec = submission.spec;
  Bytes size = 0;
  if (spec.has_upload()) {
    ASSIGN_OR_RETURN(v1::Manifest folder,
                     ReadSent(*parts_.blobs, {submission.owner, spec.upload()}));
    RETURN_IF_ERROR(CheckRoomForMounts(folder, spec));
    size += TotalSize(folder);
    submission.sources = SourcesOfUpload(folder, spec);
    spec.mutable_packages()->set_project(
        FindProject(*parts_.blobs, submission.owner, folder, spec));
    for (v1::ManifestEntry& entry : *folder.mutable_entries()) entry.clear_modify_time_ns();
    spec.set_code_fingerprint(Digest(folder.SerializeAsString()));
  }
  if (!spec.inputs().empty()) {
    ASSIGN_OR_RETURN(const v1::Manifest inputs,
                     ReadSent(*parts_.blobs, {submission.owner, spec.inputs()}));
    size += TotalSize(inputs);
  }
  if (size <= max_upload_) return absl::OkStatus();
  return absl::InvalidArgumentError(
      absl::StrCat("the upload is ", FormatSize(size), "; the limit is ", FormatSize(max_upload_)));
}

}  // namespace trainshed::server
