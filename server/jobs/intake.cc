#include "server/jobs/intake.h"

#include <utility>

#include "absl/strings/str_cat.h"
#include "base/code_fingerprint.h"
#include "base/rpc/manifest.h"
#include "base/status_macros.h"
#include "base/text.h"
#include "server/jobs/code_snapshot.h"
#include "server/jobs/likeness.h"
#include "server/jobs/project.h"
#include "server/jobs/spec.h"

namespace trainshed::server {
namespace {

constexpr size_t kMaxIdempotencyKeySize = 200;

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

}  // namespace

absl::StatusOr<v1::Job> Intake::Submit(Coordinator::Submission submission) const {
  if (submission.idempotency_key.size() > kMaxIdempotencyKeySize) {
    return absl::InvalidArgumentError(
        absl::StrCat("the idempotency key is longer than ", kMaxIdempotencyKeySize, " bytes"));
  }
  // A rerun brings those of its first run, whose files may have changed since.
  DropPlannedMemory(submission.spec);
  if (submission.spec.has_packages()) submission.spec.mutable_packages()->clear_project();
  if (submission.spec.code().empty()) submission.spec.clear_code_fingerprint();
  ASSIGN_OR_RETURN(submission.spec, NormalizeSpec(std::move(submission.spec)));
  std::shared_lock<std::shared_mutex> pin;
  if (submission.spec.folder_case() != v1::JobSpec::FOLDER_NOT_SET ||
      !submission.spec.inputs().empty())
    pin = parts_.blobs->Pin();
  absl::Status status = parts_.executor->Check(submission.owner, submission.spec);
  if (status.ok()) status = CheckUploads(submission);
  if (!AsksForPackages(submission.spec) && submission.spec.packages().project().empty()) {
    submission.spec.clear_packages();
  }
  if (status.ok() && submission.spec.built_in()) status = Plan(submission);
  if (status.ok()) status = KeepCode(submission);
  if (status.ok()) return parts_.coordinator->Submit(submission);
  // A repeat gets its job, even if the job has since removed its own folder.
  absl::StatusOr<v1::Job> repeat = parts_.coordinator->FindRepeat(submission);
  return repeat.ok() ? std::move(repeat) : status;
}

absl::Status Intake::Plan(Coordinator::Submission& submission) const {
  ASSIGN_OR_RETURN(const TrainerPlan plan,
                   parts_.planner->Plan(submission.owner, submission.spec, submission.deadline));
  ASSIGN_OR_RETURN(submission.spec, WithPlan(submission.spec, plan));
  return absl::OkStatus();
}

absl::Status Intake::KeepCode(Coordinator::Submission& submission) const {
  v1::JobSpec& spec = submission.spec;
  if (parts_.accounts == nullptr || !spec.has_workdir() || spec.built_in()) return absl::OkStatus();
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
