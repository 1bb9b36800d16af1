// What a job starts with from the job that it resumes, and from those that it runs after.
#include <algorithm>
#include <map>
#include <set>

#include "absl/strings/str_cat.h"
#include "base/rpc/job_files.h"
#include "base/status_macros.h"
#include "server/jobs/job_files.h"

namespace trainshed::server {
namespace {

constexpr size_t kMostSourceJobs = 2000;

// An upload, by path.
class Upload {
 public:
  explicit Upload(v1::Manifest manifest) : manifest_(std::move(manifest)) {
    for (const v1::ManifestEntry& entry : manifest_.entries()) entries_[entry.path()] = &entry;
  }

  const v1::ManifestEntry& operator[](const std::string& path) const {
    const auto found = entries_.find(path);
    return found == entries_.end() ? v1::ManifestEntry::default_instance() : *found->second;
  }

  // Whether a file at `path` would have to replace a folder, or lie below a file or a link.
  bool Blocks(const std::string& path) const {
    const auto below = entries_.lower_bound(path + "/");
    if ((*this)[path].has_directory() ||
        (below != entries_.end() && below->first.starts_with(path + "/")))
      return true;
    for (Path parent = Path(path).parent_path(); !parent.empty(); parent = parent.parent_path()) {
      if ((*this)[parent].has_digest() || (*this)[parent].has_link_target()) return true;
    }
    return false;
  }

 private:
  const v1::Manifest manifest_;
  std::map<std::string, const v1::ManifestEntry*> entries_;
};

bool IsBelowMount(const v1::JobSpec& spec, const std::string& path) {
  return std::ranges::any_of(spec.mounts(), [&](const v1::Mount& mount) {
    return (path + "/").starts_with(mount.name() + "/");
  });
}

}  // namespace

std::vector<JobRecord> JobFiles::SourcesOf(const JobRecord& record) const {
  // A job is always younger than its sources.
  std::map<JobId, JobRecord> sources;
  std::set<JobId> seen;
  // With whether its own files are wanted, and not only those of the jobs that it ran after.
  std::vector<std::pair<std::string, bool>> pending;
  const auto follow = [&](const v1::JobSpec& spec, bool resumed_is_wanted) {
    for (const std::string& id : spec.after()) pending.emplace_back(id, true);
    pending.emplace_back(spec.resume_from(), resumed_is_wanted);
  };
  follow(record.job().spec(), true);
  while (!pending.empty() && seen.size() < kMostSourceJobs) {
    const auto [text, wanted] = pending.back();
    pending.pop_back();
    const absl::StatusOr<JobId> id = ParseJobId(text);
    if (!id.ok() || !seen.insert(*id).second) continue;
    absl::StatusOr<JobRecord> source = store_->GetJob(*id);
    if (!source.ok() || source->job().owner() != record.job().owner()) continue;
    // Its results hold all that it had from the job which it resumed.
    follow(source->job().spec(), false);
    if (wanted) sources.emplace(*id, *std::move(source));
  }
  std::vector<JobRecord> ordered;
  ordered.reserve(sources.size());
  for (auto& [id, source] : sources) ordered.push_back(std::move(source));
  return ordered;
}

std::string JobFiles::ResumePoint(const JobRecord& record) const {
  const std::string& earlier = record.job().spec().resume_from();
  return earlier.empty() || Exists(FoldersOf(record).inherited()) ? record.job().id() : earlier;
}

absl::StatusOr<v1::ListFilesResponse> JobFiles::ListInherited(const JobRecord& record) const {
  const v1::JobSpec& spec = record.job().spec();
  v1::ListFilesResponse listing;
  bool has_resumed = spec.resume_from().empty();
  for (const JobRecord& source : SourcesOf(record)) {
    const bool resumes = source.job().id() == spec.resume_from();
    if (resumes || (!spec.has_workdir() && source.job().state() == v1::JOB_STATE_SUCCEEDED)) {
      RETURN_IF_ERROR(InheritResults(record, source, resumes, listing));
    }
    if (resumes) RETURN_IF_ERROR(InheritCheckpoints(record, source, listing));
    has_resumed = has_resumed || resumes;
  }
  if (has_resumed) return listing;
  return absl::FailedPreconditionError(
      absl::StrCat("job ", spec.resume_from(), ", which it resumes, has been removed"));
}

absl::Status JobFiles::InheritResults(const JobRecord& heir, const JobRecord& source, bool resumes,
                                      v1::ListFilesResponse& listing) const {
  const v1::JobSpec& spec = heir.job().spec();
  ASSIGN_OR_RETURN(v1::ListFilesResponse results, ListResults(source));
  if (results.files().empty()) return absl::OkStatus();
  ASSIGN_OR_RETURN(v1::Manifest earlier_manifest, ManifestOf(source, source.job().spec().upload()));
  ASSIGN_OR_RETURN(v1::Manifest later_manifest, ManifestOf(heir, spec.upload()));
  const Upload earlier(std::move(earlier_manifest));
  const Upload later(std::move(later_manifest));
  for (v1::JobFile& file : *results.mutable_files()) {
    const v1::ManifestEntry& entry = file.entry();
    const std::string& path = entry.path();
    // There the Python client leaves what a function returned or raised.
    if (path.starts_with(".trainshed/") || path == ".trainshed") continue;
    const bool to_output = resumes && entry.in_output();
    if (!to_output) {
      const v1::ManifestEntry& now = later[path];
      const bool edited = now.digest() != earlier[path].digest() ||
                          now.link_target() != earlier[path].link_target();
      // What was fetched from an earlier attempt is no edit, and has that attempt's time.
      const bool is_kept = resumes ? edited && now.modify_time_ns() >= entry.modify_time_ns()
                                   : edited || (entry.in_output() && !now.path().empty());
      if (spec.has_workdir() || is_kept || later.Blocks(path) || IsBelowMount(spec, path)) continue;
    }
    file.set_destination(to_output ? v1::FILE_AREA_OUTPUT : v1::FILE_AREA_FOLDER);
    file.set_own(resumes);
    *listing.add_files() = std::move(file);
  }
  return absl::OkStatus();
}

absl::Status JobFiles::InheritCheckpoints(const JobRecord& heir, const JobRecord& source,
                                          v1::ListFilesResponse& listing) const {
  const v1::JobSpec& now = heir.job().spec();
  const v1::JobSpec& then = source.job().spec();
  const bool are_there = !now.checkpoint_dir().empty() &&
                         now.checkpoint_dir() == then.checkpoint_dir() &&
                         (now.checkpoint_dir().starts_with('/') || now.workdir() == then.workdir());
  v1::ListFilesResponse files;
  if (!are_there) {
    ASSIGN_OR_RETURN(files, ListCheckpoints(source, 0));
  }
  for (v1::JobFile& file : *files.mutable_files()) file.set_destination(v1::FILE_AREA_CHECKPOINTS);
  const int count = files.files_size();
  RETURN_IF_ERROR(AddArea(source, v1::FILE_AREA_HISTORY, 0, "", files));
  if (files.files_size() > count) {
    files.mutable_files(count)->set_destination(v1::FILE_AREA_HISTORY);
    files.mutable_files(count)->mutable_entry()->set_path(
        JobFolders().inherited_history().native());
  }
  for (v1::JobFile& file : *files.mutable_files()) {
    file.set_own(true);
    *listing.add_files() = std::move(file);
  }
  return absl::OkStatus();
}

}  // namespace trainshed::server
