#include "client/fetch.h"

#include <algorithm>
#include <optional>

#include "absl/time/clock.h"
#include "base/file_copy.h"
#include "base/rpc/manifest.h"
#include "base/rpc/time.h"
#include "base/status_macros.h"

namespace trainshed {
namespace {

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

}  // namespace

absl::StatusOr<Fetched> Fetch(const Client& client, const v1::Job& job,
                              v1::ListFilesRequest request, const Path& destination,
                              bool overwrite) {
  request.set_id(job.id());
  const FileClient files = client.Files();
  ASSIGN_OR_RETURN(const v1::ListFilesResponse listing, files.List(request));
  const absl::Time submitted =
      absl::Now() - (FromProto(listing.now()) - FromProto(job.submit_time()));
  Fetched fetched{.missing = {listing.missing().begin(), listing.missing().end()}};
  if (listing.files().empty()) return fetched;
  ASSIGN_OR_RETURN(const Folder folder, Folder::Open(destination));
  std::vector<const v1::ManifestEntry*> placed;
  for (const v1::JobFile& file : listing.files()) {
    if (!overwrite && IsEdited(file, folder, submitted)) {
      fetched.edited.push_back(file.entry().path());
      continue;
    }
    const absl::Status status = files.Receive(file, folder);
    if (absl::IsDataLoss(status)) {
      fetched.missing.emplace_back(status.message());
      continue;
    }
    RETURN_IF_ERROR(status);
    placed.push_back(&file.entry());
    fetched.file_count += file.entry().has_directory() ? 0 : 1;
    fetched.size += file.entry().size_bytes();
  }
  DateFolders(folder, placed);
  const bool has_all_results = request.attempt() == 0 && !request.checkpoints() &&
                               fetched.edited.empty() && fetched.missing.empty();
  if (!has_all_results) return fetched;
  // An admin's copy is of no use to the job's owner.
  ASSIGN_OR_RETURN(const v1::ServerInfo server, client.GetServer());
  if (server.user() == job.owner()) RETURN_IF_ERROR(client.MarkFetched(job));
  return fetched;
}

}  // namespace trainshed
