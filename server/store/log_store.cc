#include "server/store/log_store.h"

#include <fcntl.h>

#include <algorithm>

#include "absl/strings/str_cat.h"
#include "base/status_macros.h"

namespace trainshed::server {
namespace {

// A log is synced each time it passes a multiple of this. Until then the worker keeps its copy.
constexpr Bytes kSyncInterval = MiB(16);

Bytes LastSyncPoint(Bytes size) { return size / kSyncInterval * kSyncInterval; }

}  // namespace

absl::StatusOr<LogStore::Extent> LogStore::Append(WorkerId worker, Bytes offset,
                                                  std::string_view data) const {
  Bytes size = Size(worker);
  // A worker that is out of step has seen an error, which may have come between a write and its
  // sync.
  bool sync = size >= kSyncInterval;
  if (offset == size && !data.empty()) {
    const Path path = FileOf(worker);
    if (size == 0) RETURN_IF_ERROR(MakeFolders(path.parent_path()));
    ASSIGN_OR_RETURN(const Fd file, OpenFile(path, O_WRONLY | O_CREAT));
    RETURN_IF_ERROR(WriteAt(file, offset, data));
    size += std::ssize(data);
    sync = LastSyncPoint(size) > LastSyncPoint(offset);
  }
  if (sync) RETURN_IF_ERROR(Seal(worker));
  return Extent{.size = size, .synced = LastSyncPoint(size)};
}

absl::Status LogStore::Seal(WorkerId worker) const {
  const Path path = FileOf(worker);
  if (!Exists(path)) return absl::OkStatus();
  RETURN_IF_ERROR(Sync(path));
  RETURN_IF_ERROR(Sync(path.parent_path()));
  return Sync(root_);
}

Bytes LogStore::Size(WorkerId worker) const {
  std::error_code error;
  const auto size = std::filesystem::file_size(FileOf(worker), error);
  return error ? 0 : static_cast<Bytes>(size);
}

absl::StatusOr<std::string> LogStore::Read(WorkerId worker, Bytes offset, Bytes size) const {
  size = std::min(size, Size(worker) - offset);
  if (size <= 0) return std::string();
  ASSIGN_OR_RETURN(const Fd file, OpenFile(FileOf(worker), O_RDONLY));
  return ReadAt(file, offset, size);
}

Path LogStore::FileOf(WorkerId worker) const {
  return root_ / ToString(worker.attempt.job) /
         absl::StrCat(worker.attempt.number, RankSuffix(worker.rank));
}

}  // namespace trainshed::server
