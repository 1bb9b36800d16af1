#include "server/jobs/job_files.h"

#include <fcntl.h>

#include <algorithm>
#include <map>
#include <set>

#include "absl/strings/str_cat.h"
#include "base/rpc/job_files.h"
#include "base/rpc/manifest.h"
#include "base/status_macros.h"
#include "base/text.h"

namespace trainshed::server {
namespace {

v1::JobFile& AddFile(const JobRecord& record, v1::ManifestEntry entry, v1::FileArea area,
                     v1::ListFilesResponse& listing) {
  v1::JobFile& file = *listing.add_files();
  file.mutable_location()->set_job(record.job().id());
  file.mutable_location()->set_area(area);
  file.mutable_location()->set_path(entry.path());
  *file.mutable_entry() = std::move(entry);
  return file;
}

void AddResult(const JobRecord& record, v1::ManifestEntry entry, v1::ListFilesResponse& listing) {
  const v1::FileArea area = entry.in_output() ? v1::FILE_AREA_OUTPUT : v1::FILE_AREA_FOLDER;
  AddFile(record, std::move(entry), area, listing);
}

// Two of a job's folders may each have a file of one name. The later gets a longer one.
void RenameClashes(v1::ListFilesResponse& listing) {
  std::set<std::string> taken;
  for (v1::JobFile& file : *listing.mutable_files()) {
    std::string& path = *file.mutable_entry()->mutable_path();
    while (!taken.insert(path).second) path += ".2";
  }
}

bool HoldsWork(const absl::StatusOr<v1::ListFilesResponse>& listing,
               std::string_view apart_from_folder = "") {
  return listing.ok() && std::ranges::any_of(listing->files(), [&](const v1::JobFile& file) {
           const std::string& path = file.entry().path();
           return file.entry().has_digest() && !IsLog(path) && !IsTemporary(path) &&
                  path.substr(0, path.find('/')) != apart_from_folder;
         });
}

}  // namespace

std::optional<std::string> CheckpointPrefix(const v1::JobSpec& spec) {
  if (spec.checkpoint_dir().empty()) return std::nullopt;
  Path below = Path(spec.checkpoint_dir()).lexically_normal();
  if (below.is_absolute()) below = below.lexically_relative(spec.workdir());
  if (below.empty() || *below.begin() == "..") return std::nullopt;
  return below == "." ? "" : (below / "").native();
}

absl::StatusOr<std::optional<Account>> JobFiles::AccountOf(const JobRecord& record) const {
  if (accounts_ == nullptr) return std::nullopt;
  ASSIGN_OR_RETURN(Accounts::Place place, accounts_->PlaceOf(record.job().owner()));
  return std::move(place.account);
}

absl::StatusOr<v1::Manifest> JobFiles::ManifestOf(const JobRecord& record,
                                                  const std::string& digest) const {
  return digest.empty() ? v1::Manifest() : blobs_->ReadManifest({record.job().owner(), digest});
}

absl::StatusOr<Fd> JobFiles::OpenRoot(const JobRecord& record, v1::FileArea area,
                                      int attempt) const {
  const JobFolders folders = FoldersOf(record);
  const Path root = area == v1::FILE_AREA_HISTORY ? folders.history()
                    : attempt != 0                ? KeptFolder(folders, attempt, area)
                                                  : AreaFolder(folders, record.job().spec(), area);
  if (accounts_ != nullptr) return OpenFile(root, O_RDONLY | O_NONBLOCK);
  // A pod's paths and links mean nothing here, and must not lead to the server's own files.
  const Path below = (root / "").lexically_normal().parent_path().lexically_relative(folders.root);
  const v1::JobSpec& spec = record.job().spec();
  const bool is_named =
      attempt == 0 && (area == v1::FILE_AREA_CHECKPOINTS
                           ? spec.checkpoint_dir().starts_with('/') ||
                                 (spec.has_workdir() && !spec.checkpoint_dir().empty())
                           : area == v1::FILE_AREA_FOLDER && spec.has_workdir());
  if (is_named || !CheckRelativePath(below.native()).ok()) {
    return absl::FailedPreconditionError(
        absl::StrCat("job ", record.job().id(), " has those files in ", Printable(root.native()),
                     ", on a volume that only its pods have"));
  }
  ASSIGN_OR_RETURN(const Folder top, Folder::OpenExisting(folders.root));
  return top.OpenBelow(below.native(), O_RDONLY | O_NONBLOCK);
}

absl::Status JobFiles::AddArea(const JobRecord& record, v1::FileArea area, int attempt,
                               const std::string& prefix, v1::ListFilesResponse& listing) const {
  ASSIGN_OR_RETURN(const std::optional<Account> account, AccountOf(record));
  const AccountRights rights(account);
  const absl::StatusOr<Fd> opened = OpenRoot(record, area, attempt);
  if (!opened.ok()) return absl::IsNotFound(opened.status()) ? absl::OkStatus() : opened.status();
  std::error_code ignored;
  const Path root =
      std::filesystem::read_symlink(absl::StrCat("/proc/self/fd/", opened->get()), ignored);
  if (!std::filesystem::is_directory(root, ignored)) {
    ASSIGN_OR_RETURN(v1::ManifestEntry entry, OutlineEntry(root.parent_path(), root.filename()));
    v1::JobFile& file = AddFile(record, std::move(entry), area, listing);
    file.mutable_location()->clear_path();
    file.mutable_entry()->mutable_path()->insert(0, prefix);
    return absl::OkStatus();
  }
  FoundFiles found = FindFiles(root);
  for (FoundFiles::File& one : found.files) {
    v1::JobFile& file = AddFile(record, std::move(one.entry), area, listing);
    file.mutable_location()->set_attempt(attempt);
    file.mutable_entry()->mutable_path()->insert(0, prefix);
  }
  listing.mutable_missing()->Add(found.missing.begin(), found.missing.end());
  return absl::OkStatus();
}

absl::StatusOr<v1::ListFilesResponse> JobFiles::ListResults(const JobRecord& record,
                                                            bool now) const {
  const v1::Job& job = record.job();
  v1::ListFilesResponse listing;
  ASSIGN_OR_RETURN(v1::Manifest stored, ManifestOf(record, job.results().manifest()));
  if ((HasEnded(job) ? record.results_whole() : !now) || !Exists(FoldersOf(record).output())) {
    for (v1::ManifestEntry& entry : *stored.mutable_entries())
      AddResult(record, std::move(entry), listing);
    *listing.mutable_missing() = job.results().left_behind();
    if (const int64_t count = job.results().unstored_count(); count > 0) {
      listing.add_missing(
          absl::StrCat(Count(count, "file"), " that can be fetched once the job has ended"));
    }
    return listing;
  }
  ASSIGN_OR_RETURN(const std::optional<Account> account, AccountOf(record));
  const AccountRights rights(account);
  RETURN_IF_ERROR(OpenRoot(record, v1::FILE_AREA_OUTPUT, 0).status());
  if (Exists(FoldersOf(record).work()))
    RETURN_IF_ERROR(OpenRoot(record, v1::FILE_AREA_FOLDER, 0).status());
  FoundFiles found = FindResults(FoldersOf(record), job.spec());
  for (FoundFiles::File& file : found.files) {
    const bool as_uploaded =
        !file.uploaded_digest.empty() &&
        file.uploaded_digest == DescribeEntry(FoldersOf(record).work(), file.entry.path())
                                    .value_or(file.entry)
                                    .digest();
    if (!as_uploaded) AddResult(record, std::move(file.entry), listing);
  }
  listing.mutable_missing()->Add(found.missing.begin(), found.missing.end());
  return listing;
}

absl::StatusOr<v1::ListFilesResponse> JobFiles::ListCheckpoints(const JobRecord& record,
                                                                int attempt) const {
  const v1::JobSpec& spec = record.job().spec();
  v1::ListFilesResponse listing;
  const std::optional<std::string> prefix = CheckpointPrefix(spec);
  if (attempt != 0 || !prefix || spec.has_workdir() || !HasEnded(record.job()) ||
      !record.results_whole()) {
    RETURN_IF_ERROR(AddArea(record, v1::FILE_AREA_CHECKPOINTS, attempt, "", listing));
    return listing;
  }
  // The private copy that held them is gone, and they are among the results.
  ASSIGN_OR_RETURN(v1::ListFilesResponse results, ListResults(record));
  for (v1::JobFile& file : *results.mutable_files()) {
    std::string& path = *file.mutable_entry()->mutable_path();
    if (file.entry().in_output() || !(path + "/").starts_with(*prefix)) continue;
    path =
        path.size() < prefix->size() ? Path(path).filename().native() : path.substr(prefix->size());
    *listing.add_files() = std::move(file);
  }
  return listing;
}

absl::StatusOr<v1::ListFilesResponse> JobFiles::ListAttempt(const JobRecord& record,
                                                            int attempt) const {
  const v1::Job& job = record.job();
  const JobFolders folders = FoldersOf(record);
  const bool is_last = attempt == job.attempts_size();
  const std::string checkpoints = CheckpointPrefix(job.spec()).value_or("checkpoints/");
  v1::ListFilesResponse listing;
  if (is_last && !Exists(KeptFolder(folders, attempt, v1::FILE_AREA_OUTPUT))) {
    ASSIGN_OR_RETURN(listing, ListResults(record));
  } else {
    RETURN_IF_ERROR(AddArea(record, v1::FILE_AREA_OUTPUT, attempt, "", listing));
  }
  if (!Exists(folders.attempt(attempt))) {
    if (is_last && job.spec().checkpoint_dir().empty()) {
      RETURN_IF_ERROR(AddArea(record, v1::FILE_AREA_CHECKPOINTS, 0, checkpoints, listing));
    } else if (!is_last && job.attempts(attempt - 1).kept_file_count() > 0) {
      return absl::NotFoundError(absl::StrCat(
          "the files of attempt ", attempt,
          " made room for newer ones, as a later attempt had gone on from its checkpoints"));
    }
  } else {
    // The copy has those too, as they were then.
    auto& files = *listing.mutable_files();
    files.erase(std::remove_if(files.begin(), files.end(),
                               [](const v1::JobFile& file) {
                                 return file.location().area() == v1::FILE_AREA_FOLDER;
                               }),
                files.end());
    RETURN_IF_ERROR(AddArea(record, v1::FILE_AREA_FOLDER, attempt, "", listing));
    RETURN_IF_ERROR(AddArea(record, v1::FILE_AREA_CHECKPOINTS, attempt, checkpoints, listing));
  }
  RenameClashes(listing);
  return listing;
}

void JobFiles::AddEarlierForms(const JobRecord& record, int attempt,
                               v1::ListFilesResponse& listing) const {
  std::map<std::string, v1::JobFile*> files;
  for (v1::JobFile& file : *listing.mutable_files()) files[file.entry().path()] = &file;
  const auto add = [&](const v1::ManifestEntry& entry) {
    if (const auto found = files.find(entry.path()); found != files.end()) {
      *found->second->add_replaces() = entry;
    }
  };
  const auto add_all = [&](const absl::StatusOr<v1::ListFilesResponse>& earlier) {
    for (int index = 0; earlier.ok() && index < earlier->files_size(); ++index)
      add(earlier->files(index).entry());
  };
  const v1::Manifest upload =
      ManifestOf(record, record.job().spec().upload()).value_or(v1::Manifest());
  std::ranges::for_each(upload.entries(), add);
  for (const JobRecord& source : SourcesOf(record)) add_all(ListResults(source));
  const int latest = attempt == 0 ? record.job().attempts_size() : attempt;
  for (int earlier = 1; earlier < latest; ++earlier) add_all(ListAttempt(record, earlier));
}

absl::StatusOr<Fd> JobFiles::Open(const JobRecord& record, const v1::FileLocation& location) const {
  ASSIGN_OR_RETURN(const std::optional<Account> account, AccountOf(record));
  const AccountRights rights(account);
  ASSIGN_OR_RETURN(Fd root, OpenRoot(record, location.area(), location.attempt()));
  if (location.path().empty()) return root;
  ASSIGN_OR_RETURN(const Folder folder,
                   Folder::OpenExisting(absl::StrCat("/proc/self/fd/", root.get())));
  absl::StatusOr<Fd> file = folder.OpenBelow(location.path(), O_RDONLY | O_NONBLOCK);
  if (!absl::IsNotFound(file.status())) return file;
  return absl::DataLossError(Printable(location.path()) + " is gone since it was listed");
}

std::string JobFiles::WorkAtStake(const JobRecord& record) const {
  const v1::Job& job = record.job();
  const bool succeeded = job.state() == v1::JOB_STATE_SUCCEEDED;
  // Those in a folder of the user's own would stay.
  const bool are_private = job.spec().checkpoint_dir().empty() ||
                           (!job.spec().has_workdir() && CheckpointPrefix(job.spec()));
  // Every notebook that was closed leaves its kernel's variables, which would pile up for ever.
  const std::string_view given_up = job.spec().retry().on_demand() ? "kernel" : "";
  if (are_private && (!succeeded || !job.has_results()) &&
      HoldsWork(ListCheckpoints(record, 0), given_up)) {
    return absl::StrCat(
        succeeded ? "has checkpoints and no other results" : "has checkpoints to resume from",
        "; `trainshed fetch --checkpoints ", job.id(), "` copies them");
  }
  if (!record.results_whole() && !job.results().fetched() && HoldsWork(ListResults(record))) {
    return "has results that were never fetched; fetch them";
  }
  for (int attempt = 1; !succeeded && attempt < job.attempts_size(); ++attempt) {
    if (!job.attempts(attempt).resumed() && HoldsWork(ListAttempt(record, attempt))) {
      return absl::StrCat("has files of attempt ", attempt,
                          " that no later one went on from; `trainshed fetch --attempt ", attempt,
                          " ", job.id(), "` copies them");
    }
  }
  return "";
}

}  // namespace trainshed::server
