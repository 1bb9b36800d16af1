#include "worker/cache/shared_results.h"

#include <sys/stat.h>

#include <set>
#include <vector>

#include "absl/strings/str_cat.h"
#include "base/file_copy.h"
#include "base/rpc/manifest.h"
#include "base/status_macros.h"

namespace trainshed::worker {
namespace {

constexpr mode_t kWriteBits = 0222;

// Root writes whatever the modes say, and so may a job that has changed them.
bool IsAsListed(const v1::ManifestEntry& entry, const Folder& folder) {
  const std::optional<struct stat> info = folder.Inspect(entry.path());
  return info &&
         (!entry.has_digest() || (S_ISREG(info->st_mode) && info->st_size == entry.size_bytes() &&
                                  Nanoseconds(info->st_mtim) == entry.modify_time_ns()));
}

void ForEachBelow(const Path& root,
                  absl::FunctionRef<void(const std::string&, const struct stat&)> visit) {
  if (struct stat info{}; stat(root.c_str(), &info) == 0) visit("", info);
  WalkFolder(
      root,
      [&](const std::string& path, const struct stat& info) {
        visit(path, info);
        return true;
      },
      [](const std::string&, const absl::Status&) {});
}

}  // namespace

absl::StatusOr<SharedResults> ShareResults(const std::string& job, const CacheLayout& cache,
                                           const FileClient& files, Chore& chore) {
  chore.Begin(absl::StrCat("getting the results of job ", job));
  v1::ListFilesRequest request;
  request.set_id(job);
  ASSIGN_OR_RETURN(const v1::ListFilesResponse listing, files.List(request));
  if (!listing.missing().empty()) {
    return absl::FailedPreconditionError(
        absl::StrCat("job ", job, " has results that cannot be read: ", listing.missing(0)));
  }
  ASSIGN_OR_RETURN(CacheEntry held, CacheEntry::Hold(cache.results(job), chore));
  SharedResults shared{std::move(held)};
  ASSIGN_OR_RETURN(const Fd filling, shared.entry.LockToFill(chore));
  const Path& root = shared.entry.folder();
  ASSIGN_OR_RETURN(const Folder folder, Folder::Open(root));

  std::set<std::string_view> paths;
  std::vector<const v1::JobFile*> lacking;
  for (const v1::JobFile& file : listing.files()) {
    // There the Python client leaves what a function returned.
    if ((file.entry().path() + "/").starts_with(".trainshed/")) continue;
    paths.insert(file.entry().path());
    if (!IsAsListed(file.entry(), folder)) lacking.push_back(&file);
  }
  shared.file_count = std::ssize(paths);
  shared.copied = !lacking.empty();
  std::vector<Path> strays;
  ForEachBelow(root, [&](const std::string& path, const struct stat& info) {
    if (!S_ISDIR(info.st_mode) && !paths.contains(path)) strays.push_back(root / path);
  });
  if (shared.copied || !strays.empty()) {
    ForEachBelow(root, [&](const std::string& path, const struct stat& info) {
      if (S_ISDIR(info.st_mode)) chmod((root / path).c_str(), S_IRWXU);
    });
    for (const Path& stray : strays) RETURN_IF_ERROR(RemoveTree(stray));
    std::vector<const v1::ManifestEntry*> placed;
    std::vector<Path> written;
    for (const v1::JobFile* file : lacking) {
      RETURN_IF_ERROR(files.Receive(*file, folder, [&](Bytes size) { return chore.Step(size); }));
      placed.push_back(&file->entry());
      if (file->entry().has_digest()) written.push_back(root / file->entry().path());
    }
    DateFolders(folder, placed);
    RETURN_IF_ERROR(SyncAll(written));
  }
  ForEachBelow(root, [&](const std::string& path, const struct stat& info) {
    if (!S_ISLNK(info.st_mode) && (info.st_mode & kWriteBits) != 0)
      chmod((root / path).c_str(), info.st_mode & ~kWriteBits);
  });
  return shared;
}

}  // namespace trainshed::worker
