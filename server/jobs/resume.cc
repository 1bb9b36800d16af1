#include "server/jobs/resume.h"

#include <algorithm>

#include "base/rpc/trainer_job.h"
#include "base/text.h"

namespace trainshed::server {
namespace {

template <typename List, typename Predicate>
void EraseIf(List& list, Predicate predicate) {
  list.erase(std::remove_if(list.begin(), list.end(), predicate), list.end());
}

// Takes out of `spec` what merging `changes` into it would add to, and must replace.
void MakeRoom(const v1::JobSpec& changes, v1::JobSpec& spec) {
  if (!changes.command().empty()) {
    spec.clear_command();
    spec.clear_built_in();
    spec.clear_likeness();
  }
  // Durations would merge their seconds with the old one's fraction.
  if (changes.has_timeout()) spec.clear_timeout();
  if (changes.has_stop_grace()) spec.clear_stop_grace();
  if (changes.has_hang()) spec.clear_hang();
  if (changes.has_shrink()) spec.clear_shrink();
  if (!changes.python().empty()) spec.clear_default_python();
  if (!changes.packages().pip().empty()) spec.mutable_packages()->clear_pip();
  if (!changes.packages().requirements().empty()) spec.mutable_packages()->clear_requirements();
  if (!changes.packages().for_client().empty()) spec.mutable_packages()->clear_for_client();
  if (changes.has_workdir()) spec.clear_mounts();
  // Only a caller on the socket has those, and it brings its whole environment.
  if (changes.has_process()) {
    spec.clear_process();
    EraseIf(*spec.mutable_environment(), [](const auto& variable) { return variable.inherited(); });
  }
  EraseIf(*spec.mutable_mounts(), [&](const v1::Mount& mount) {
    return std::ranges::count(changes.mounts(), mount.name(), &v1::Mount::name) > 0;
  });
  const bool to_cpu = changes.gpu().kind() == v1::DEVICE_KIND_HOST;
  if (to_cpu || (changes.has_gpu() && spec.gpu().kind() == v1::DEVICE_KIND_HOST)) spec.clear_gpu();
  EraseIf(*spec.mutable_memory(), [&](const v1::MemoryRequest& memory) {
    return (to_cpu && memory.kind() != v1::DEVICE_KIND_HOST) ||
           std::ranges::count(changes.memory(), memory.kind(), &v1::MemoryRequest::kind) > 0;
  });
}

}  // namespace

absl::StatusOr<v1::JobSpec> SpecToResume(v1::JobSpec spec, const v1::ResumeJobRequest& request) {
  v1::JobSpec changes = request.changes();
  changes.clear_code();
  changes.clear_code_fingerprint();
  changes.clear_checkpoint_key();
  changes.clear_run();
  if (request.same_code() && spec.has_workdir() && spec.code().empty() && !IsTrainerAlone(spec)) {
    return absl::FailedPreconditionError("--same-code: the server kept no copy of that job's code");
  }
  if (request.same_code() &&
      (changes.folder_case() != v1::JobSpec::FOLDER_NOT_SET || changes.live_code())) {
    return absl::InvalidArgumentError(
        "--same-code cannot be combined with another folder or with --live-code");
  }
  if (!request.same_code()) spec.clear_code();
  (request.same_code() ? changes : spec).clear_checkout();
  spec.clear_after();
  MakeRoom(changes, spec);
  spec.MergeFrom(changes);
  // The last of a name wins, and one that the user has named must still beat the caller's own.
  std::stable_partition(
      spec.mutable_environment()->begin(), spec.mutable_environment()->end(),
      [](const v1::EnvironmentVariable& variable) { return variable.inherited(); });
  for (const std::string& field : request.cleared()) {
    if (field == "priority") {
      spec.clear_priority();
    } else if (field == "cpus") {
      spec.clear_cpus();
    } else {
      return absl::InvalidArgumentError("the field '" + Printable(field, 100) +
                                        "' cannot be cleared");
    }
  }
  return spec;
}

}  // namespace trainshed::server
