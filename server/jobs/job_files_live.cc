// Which of a job's files a caller gets, and what is known of them while the job runs.
#include <fcntl.h>
#include <fnmatch.h>

#include <algorithm>
#include <map>
#include <set>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_split.h"
#include "base/rpc/job_files.h"
#include "base/rpc/manifest.h"
#include "base/text.h"
#include "server/jobs/job_files.h"
#include "trainshed/store/v1/job_files.pb.h"

namespace trainshed::server {
namespace {

bool Names(const std::string& pattern, const std::string& path) {
  if (pattern.empty() || (path + "/").starts_with(pattern + "/")) return true;
  if (pattern.find('/') != std::string::npos)
    return fnmatch(pattern.c_str(), path.c_str(), FNM_LEADING_DIR) == 0;
  const std::vector<std::string> parts = absl::StrSplit(path, '/');
  return std::ranges::any_of(parts, [&](const std::string& part) {
    return fnmatch(pattern.c_str(), part.c_str(), 0) == 0;
  });
}

// Without "./" before it, or a slash after it.
std::string PlainPattern(const std::string& pattern) {
  std::string plain = Path(pattern).lexically_normal();
  if (plain.size() > 1 && plain.ends_with('/')) plain.pop_back();
  return plain == "." ? "" : plain;
}

}  // namespace

absl::Status KeepOnly(const std::vector<std::string>& patterns, v1::ListFilesResponse& listing) {
  if (patterns.empty()) return absl::OkStatus();
  std::set<const v1::JobFile*> named;
  for (const std::string& pattern : patterns) {
    const std::string plain = PlainPattern(pattern);
    bool any = plain.empty();
    for (const v1::JobFile& file : listing.files()) {
      if (!Names(plain, file.entry().path())) continue;
      named.insert(&file);
      any = true;
    }
    if (!any)
      return absl::NotFoundError(
          absl::StrCat("none of the job's files matches '", Printable(pattern), "'"));
  }
  v1::ListFilesResponse kept;
  for (v1::JobFile& file : *listing.mutable_files()) {
    if (named.contains(&file)) *kept.add_files() = std::move(file);
  }
  listing = std::move(kept);
  return absl::OkStatus();
}

void JobFiles::MarkUnfinished(const JobRecord& record, const v1::OpenFiles& open,
                              v1::ListFilesResponse& listing) const {
  std::set<std::pair<int, std::string>> open_paths;
  for (const v1::FileLocation& location : open.files())
    open_paths.emplace(location.area(), location.path());

  v1::FileLocation of_history;
  of_history.set_area(v1::FILE_AREA_HISTORY);
  store::v1::WriteHistory history;
  if (const absl::StatusOr<Fd> file = Open(record, of_history); file.ok()) {
    const Bytes size = std::min(FileSize(*file).value_or(0), kMaxManifestSize);
    (void)history.ParseFromString(ReadAt(*file, 0, size).value_or(""));
  }
  // The history may know a file by another of the job's folders, so its name and time must do.
  std::set<std::pair<Path, int64_t>> torn;
  for (const store::v1::WrittenFile& file : history.files()) {
    if (file.torn()) torn.emplace(Path(file.path()).filename(), file.modify_time_ns());
  }

  for (v1::JobFile& file : *listing.mutable_files()) {
    const v1::ManifestEntry& entry = file.entry();
    if (!entry.has_digest() || !entry.digest().empty()) continue;
    file.set_being_written(open_paths.contains({file.location().area(), file.location().path()}) ||
                           torn.contains({Path(entry.path()).filename(), entry.modify_time_ns()}));
    // A writer of logs may open its file again for each line.
    file.set_growing_log(IsLog(entry.path()));
  }
}

void JobFiles::NoteHandedOut(const JobRecord& record, const v1::ManifestEntry& entry) const {
  const Path path = layout_.handed_out(JobId{record.id()});
  // Manifests that follow each other are one manifest.
  v1::Manifest one;
  *one.add_entries() = entry;
  // Without the note, a later fetch only needs --overwrite.
  MakeFolders(path.parent_path()).IgnoreError();
  const absl::StatusOr<Fd> file = OpenFile(path, O_WRONLY | O_APPEND | O_CREAT);
  if (file.ok()) WriteAll(file->get(), one.SerializeAsString()).IgnoreError();
}

void JobFiles::AddHandedOutForms(const JobRecord& record, v1::ListFilesResponse& listing) const {
  constexpr int kMostForms = 1000;
  v1::Manifest forms;
  (void)forms.ParseFromString(ReadFile(layout_.handed_out(JobId{record.id()})).value_or(""));
  if (forms.entries().empty()) return;
  std::map<std::string_view, v1::JobFile*> files;
  for (v1::JobFile& file : *listing.mutable_files()) files[file.entry().path()] = &file;
  for (auto form = forms.entries().rbegin(); form != forms.entries().rend(); ++form) {
    const auto found = files.find(form->path());
    if (found != files.end() && found->second->replaces_size() < kMostForms)
      *found->second->add_replaces() = *form;
  }
}

}  // namespace trainshed::server
