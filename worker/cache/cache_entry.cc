#include "worker/cache/cache_entry.h"

#include <fcntl.h>
#include <sys/file.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <map>
#include <string>
#include <vector>

#include "absl/time/clock.h"
#include "base/file_copy.h"
#include "base/rpc/manifest.h"
#include "base/status_macros.h"

namespace trainshed::worker {
namespace {

constexpr char kHeldSuffix[] = ".held";
constexpr char kFillingSuffix[] = ".filling";
constexpr absl::Duration kLockInterval = absl::Milliseconds(20);

// Empty if somebody else has the lock.
absl::StatusOr<Fd> TryToLock(const Path& path, int kind) {
  ASSIGN_OR_RETURN(Fd lock, OpenFile(path, O_RDWR | O_CREAT));
  if (flock(lock.get(), kind | LOCK_NB) != 0) {
    if (errno == EWOULDBLOCK) return Fd();
    return ErrnoError("lock", path);
  }
  // Whoever had it last may have removed the entry, with this file.
  struct stat info{};
  return fstat(lock.get(), &info) == 0 && info.st_nlink > 0 ? std::move(lock) : Fd();
}

absl::StatusOr<Fd> AwaitLock(const Path& path, int kind, Chore& chore) {
  while (true) {
    ASSIGN_OR_RETURN(Fd lock, TryToLock(path, kind));
    if (lock) return lock;
    RETURN_IF_ERROR(chore.Step(0));
    absl::SleepFor(kLockInterval);
  }
}

// The disk that folders take. uv links one file into many of them, and it counts once.
class DiskUse {
 public:
  void Add(const Path& folder, Chore& chore) {
    std::vector<ino_t>& own = inodes_[folder];
    WalkFolder(
        folder,
        [&](const std::string&, const struct stat& info) {
          own.push_back(info.st_ino);
          File& file = files_[info.st_ino];
          if (file.links++ == 0) total_ += file.size = SizeOnDisk(info);
          return S_ISDIR(info.st_mode) && chore.Step(0).ok();
        },
        [](const std::string&, const absl::Status&) {});
  }

  void Remove(const Path& folder) {
    for (const ino_t inode : inodes_[folder]) {
      if (File& file = files_[inode]; --file.links == 0) total_ -= file.size;
    }
  }

  Bytes total() const { return total_; }

 private:
  struct File {
    Bytes size = 0;
    int links = 0;
  };

  std::map<Path, std::vector<ino_t>> inodes_;
  std::map<ino_t, File> files_;
  Bytes total_ = 0;
};

}  // namespace

absl::StatusOr<CacheEntry> CacheEntry::Hold(const Path& folder, Chore& chore) {
  RETURN_IF_ERROR(MakeFolders(folder.parent_path()));
  ASSIGN_OR_RETURN(Fd lock, AwaitLock(folder.native() + kHeldSuffix, LOCK_SH, chore));
  // The file's time says when the entry was last used.
  futimens(lock.get(), nullptr);
  return CacheEntry(folder, std::move(lock));
}

absl::StatusOr<Fd> CacheEntry::LockToFill(Chore& chore) const {
  return AwaitLock(folder_.native() + kFillingSuffix, LOCK_EX, chore);
}

absl::StatusOr<Bytes> TrimCache(const CacheLayout& cache, Bytes limit, Chore& chore) {
  ASSIGN_OR_RETURN(const std::vector<std::string> names, ListFolder(cache.root));
  DiskUse use;
  use.Add(cache.pythons(), chore);
  std::vector<std::pair<int64_t, Path>> by_age;
  for (const std::string& name : names) {
    struct stat info{};
    if (!name.ends_with(kHeldSuffix) || stat((cache.root / name).c_str(), &info) != 0) continue;
    const Path folder = cache.root / Path(name).stem();
    // Environments share their files with the downloads, so they free little while those are there.
    by_age.emplace_back(folder == cache.downloads() ? 0 : Nanoseconds(info.st_mtim), folder);
    use.Add(folder, chore);
  }
  std::ranges::sort(by_age);
  for (const auto& [time, folder] : by_age) {
    RETURN_IF_ERROR(chore.Step(0));
    // The locks of a removed job's results are still here.
    if (use.total() <= limit && Exists(folder)) continue;
    ASSIGN_OR_RETURN(const Fd lock, TryToLock(folder.native() + kHeldSuffix, LOCK_EX));
    if (!lock) continue;
    // First, so that a folder which is half removed is not taken for whole.
    unlink((folder / CacheLayout::kWholeMark).c_str());
    for (const char* suffix : {"", kFillingSuffix, kHeldSuffix})
      RETURN_IF_ERROR(RemoveTree(folder.native() + suffix));
    use.Remove(folder);
  }
  return use.total();
}

}  // namespace trainshed::worker
