#include "client/fetch.h"

#include <algorithm>
#include <map>
#include <optional>

#include "absl/time/clock.h"
#include "base/file_copy.h"
#include "base/rpc/manifest.h"
#include "base/rpc/time.h"
#include "base/status_macros.h"
#include "client/job_state.h"

namespace trainshed {
namespace {

// A save that is under way is often over in a moment.
constexpr int kTriesWhileWritten = 5;
constexpr absl::Duration kTimeToFinishWriting = absl::Milliseconds(400);

// Whether the local file at this path holds something that is not to be had from the server.
bool IsEdited(const v1::JobFile& file, const Folder& folder, absl::Time submitted) {
  const std::string& path = file.entry().path();
  const std::optional<struct stat> info = folder.Inspect(path);
  if (!info || S_ISDIR(info->st_mode)) return false;
  // The upload was read a little before the submit, and an edit may fall between the two.
  const bool is_uploaded = !file.replaces().empty();
  if (!is_uploaded && absl::TimeFromTimespec(info->st_ctim) < submitted) return false;
  std::optional<v1::ManifestEntry> local;
  const auto is_same = [&](const v1::ManifestEntry& known) {
    if (known.has_digest() && known.size_bytes() != info->st_size) return false;
    if (known.has_digest() && known.modify_time_ns() == Nanoseconds(info->st_mtim)) return true;
    if (!local) local = DescribeEntry(folder.root(), path).value_or(v1::ManifestEntry());
    return (!known.digest().empty() && known.digest() == local->digest()) ||
           (known.has_link_target() && known.link_target() == local->link_target());
  };
  return !is_same(file.entry()) && std::ranges::none_of(file.replaces(), is_same);
}

// Copies the listed files. Returns the paths of those that a running job was writing, with why.
absl::StatusOr<std::map<std::string, std::string>> CopyListed(const FileClient& files,
                                                              const v1::ListFilesResponse& listing,
                                                              const v1::Job& job,
                                                              const Path& destination,
                                                              bool overwrite, Fetched& fetched) {
  std::map<std::string, std::string> unfinished;
  if (listing.files().empty()) return unfinished;
  const absl::Time submitted =
      absl::Now() - (FromProto(listing.now()) - FromProto(job.submit_time()));
  ASSIGN_OR_RETURN(const Folder folder, Folder::Open(destination));
  std::vector<const v1::ManifestEntry*> placed;
  for (const v1::JobFile& file : listing.files()) {
    if (!overwrite && IsEdited(file, folder, submitted)) {
      fetched.edited.push_back(file.entry().path());
      continue;
    }
    const absl::Status status = files.Receive(file, folder);
    if (absl::IsDataLoss(status)) {
      unfinished[file.entry().path()] = status.message();
      continue;
    }
    RETURN_IF_ERROR(status);
    placed.push_back(&file.entry());
    if (file.growing_log()) fetched.growing.push_back(file.entry().path());
    fetched.file_count += file.entry().has_directory() ? 0 : 1;
    fetched.size += file.entry().size_bytes();
  }
  DateFolders(folder, placed);
  return unfinished;
}

}  // namespace

absl::StatusOr<Fetched> Fetch(const Client& client, const v1::Job& job,
                              v1::ListFilesRequest request, const Path& destination,
                              bool overwrite) {
  request.set_id(job.id());
  request.set_now(true);
  const FileClient files = client.Files();
  ASSIGN_OR_RETURN(v1::ListFilesResponse listing, files.List(request));
  Fetched fetched{.missing = {listing.missing().begin(), listing.missing().end()}};
  if (listing.files().empty()) return fetched;
  ASSIGN_OR_RETURN(auto unfinished,
                   CopyListed(files, listing, job, destination, overwrite, fetched));
  for (int tries = 0; tries < kTriesWhileWritten && !unfinished.empty() && !HasEnded(job);
       ++tries) {
    absl::SleepFor(kTimeToFinishWriting);
    ASSIGN_OR_RETURN(listing, files.List(request));
    // A temporary file has another name by now.
    auto& again = *listing.mutable_files();
    again.erase(std::remove_if(again.begin(), again.end(),
                               [&](const v1::JobFile& file) {
                                 return !unfinished.contains(file.entry().path());
                               }),
                again.end());
    ASSIGN_OR_RETURN(unfinished, CopyListed(files, listing, job, destination, overwrite, fetched));
  }
  for (auto& [path, why] : unfinished) fetched.missing.push_back(std::move(why));
  const bool has_all_results = HasEnded(job) && request.attempt() == 0 && !request.checkpoints() &&
                               request.only().empty() && fetched.edited.empty() &&
                               fetched.missing.empty();
  if (!has_all_results) return fetched;
  // An admin's copy is of no use to the job's owner.
  ASSIGN_OR_RETURN(const v1::ServerInfo server, client.GetServer());
  if (server.user() == job.owner()) RETURN_IF_ERROR(client.MarkFetched(job));
  return fetched;
}

}  // namespace trainshed
