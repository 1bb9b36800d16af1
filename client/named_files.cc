#include "client/named_files.h"

#include <algorithm>

#include "absl/strings/str_cat.h"
#include "base/folder.h"
#include "base/rpc/manifest.h"
#include "base/status_macros.h"
#include "base/text.h"

namespace trainshed {

absl::StatusOr<std::string> UploadInputs(const Client& client,
                                         const std::map<std::string, Path>& files,
                                         const Notify& notify) {
  Bytes size = 0;
  std::map<std::string, Path> sources;
  for (const auto& [name, path] : files) {
    std::error_code error;
    sources[name] = std::filesystem::canonical(path, error);
    if (!error) size += static_cast<Bytes>(std::filesystem::file_size(path, error));
    if (error) return absl::ErrnoToStatus(error.value(), "cannot send " + Printable(path.native()));
  }
  ASSIGN_OR_RETURN(const v1::ServerInfo server, client.GetServer());
  if (const Bytes limit = server.limits().max_upload_bytes(); size > limit) {
    return absl::InvalidArgumentError(
        absl::StrCat("the upload would be ", FormatSize(size), ", over the server's limit of ",
                     FormatSize(limit), "; keep the data on the server, and use --mount"));
  }
  notify(absl::StrCat("the upload holds ", Count(std::ssize(files), "file"), " (", FormatSize(size),
                      ")"));
  const BlobClient blobs = client.Blobs();
  v1::Manifest manifest;
  for (const auto& [name, source] : sources) {
    ASSIGN_OR_RETURN(v1::ManifestEntry entry,
                     DescribeEntry(source.parent_path(), source.filename().native()));
    entry.set_path(name);
    // Or a mere touch would make it another job, for a repeated submit.
    entry.clear_modify_time_ns();
    ASSIGN_OR_RETURN(const std::vector<std::string> missing, blobs.FindMissing({entry.digest()}));
    if (!missing.empty()) RETURN_IF_ERROR(blobs.SendFile(entry, source));
    *manifest.add_entries() = std::move(entry);
  }
  return blobs.SendManifest(manifest);
}

absl::Status FetchResult(const Client& client, const v1::Job& job, std::string_view name,
                         const Path& destination) {
  v1::ListFilesRequest request;
  request.set_id(job.id());
  ASSIGN_OR_RETURN(v1::ListFilesResponse results, client.Files().List(request));
  const auto found = std::ranges::find_if(*results.mutable_files(), [&](const v1::JobFile& file) {
    return file.entry().path() == name && file.entry().has_digest();
  });
  if (found == results.mutable_files()->end()) {
    return absl::NotFoundError(absl::StrCat("job ", job.id(), " has stored no ", name));
  }
  found->mutable_entry()->set_path(destination.filename().native());
  ASSIGN_OR_RETURN(const Folder folder, Folder::Open(destination.parent_path() / "."));
  return client.Files().Receive(*found, folder);
}

}  // namespace trainshed
