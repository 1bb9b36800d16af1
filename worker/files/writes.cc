#include "worker/files/writes.h"

#include <fcntl.h>
#include <unistd.h>

#include <algorithm>
#include <csignal>
#include <map>
#include <ranges>
#include <set>

#include "base/file_copy.h"
#include "base/rpc/manifest.h"
#include "worker/files/save_names.h"

namespace trainshed::worker {
namespace {

// A file server's clock may be a little behind ours.
constexpr int64_t kClockSlackNs = 2'000'000'000;

class WriteFinder {
 public:
  WriteFinder(const Areas& areas, const WriteHistory& earlier, int attempt, int64_t start_ns)
      : areas_(areas), attempt_(attempt), start_ns_(start_ns) {
    for (const WrittenFile& file : earlier.files()) earlier_[areas.PathOf(file)] = &file;
  }

  void AddTraced(const std::string& path, const Journal::Write& write) {
    struct stat info{};
    if (lstat(path.c_str(), &info) != 0) {
      // A library may rename its temporary file without the C library, as Rust's do.
      if (areas_.Locate(path)) renamed_in_.insert(Path(path).parent_path());
      return;
    }
    if (Nanoseconds(info.st_ctim) < start_ns_ - kClockSlackNs) return;
    if (Add(path, info, &write) && write.moved && S_ISDIR(info.st_mode)) {
      Walk(path, [&](const std::string& below, const struct stat& inside) {
        return Add(below, inside, &write);
      });
    }
  }

  // Adds whatever has changed in the folder since the start.
  void Scan(const Path& folder, bool deep) {
    Walk(folder, [&](const std::string& path, const struct stat& info) {
      const bool is_new = Nanoseconds(info.st_ctim) >= start_ns_;
      if (S_ISDIR(info.st_mode)) return deep && areas_.Locate(path).has_value();
      if (is_new) Add(path, info, nullptr);
      return false;
    });
  }

  std::vector<Write> Finish() && {
    for (const Path& folder : renamed_in_) Scan(folder, /*deep=*/false);
    std::vector<Write> writes;
    writes.reserve(found_.size());
    for (auto& [path, write] : found_) writes.push_back(std::move(write));
    std::ranges::stable_sort(writes, {}, [](const Write& write) {
      return std::pair(write.journal.order, write.file.modify_time_ns());
    });
    return writes;
  }

 private:
  static void Walk(const Path& folder,
                   absl::FunctionRef<bool(const std::string&, const struct stat&)> visit) {
    WalkFolder(
        folder,
        [&](const std::string& path, const struct stat& info) {
          return visit(folder / path, info);
        },
        [](const std::string&, const absl::Status&) {});
  }

  // False if the path is none of the job's work.
  bool Add(const std::string& path, const struct stat& info, const Journal::Write* traced) {
    std::optional<WrittenFile> file = areas_.Locate(path);
    if (!file || !(S_ISREG(info.st_mode) || S_ISDIR(info.st_mode) || S_ISLNK(info.st_mode))) {
      return false;
    }
    file->set_attempt(attempt_);
    file->set_directory(S_ISDIR(info.st_mode));
    file->set_size_bytes(info.st_size);
    file->set_modify_time_ns(Nanoseconds(info.st_mtim));
    file->set_traced(traced != nullptr);
    const auto before = earlier_.find(path);
    const bool unchanged = before != earlier_.end() && !file->directory() &&
                           before->second->size_bytes() == file->size_bytes() &&
                           before->second->modify_time_ns() == file->modify_time_ns();
    if (!unchanged) {
      found_.try_emplace(path, *std::move(file), traced == nullptr ? Journal::Write() : *traced);
    }
    return true;
  }

  const Areas& areas_;
  const int attempt_;
  const int64_t start_ns_;
  std::map<std::string, const WrittenFile*> earlier_;
  std::map<std::string, Write> found_;
  std::set<Path> renamed_in_;
};

bool IsOpenElsewhere(const std::string& path) {
  const absl::StatusOr<Fd> file = OpenFile(path, O_RDONLY | O_NOFOLLOW | O_NONBLOCK);
  if (!file.ok()) return false;
  // Only a file's one opener can lease it. If another opens it meanwhile, we get this signal.
  fcntl(file->get(), F_SETSIG, SIGURG);
  return fcntl(file->get(), F_SETLEASE, F_WRLCK) != 0 && errno == EAGAIN;
}

}  // namespace

std::vector<Write> FindWrites(const Areas& areas, const Journal& journal,
                              const WriteHistory& earlier, int attempt, int64_t start_ns) {
  WriteFinder finder(areas, earlier, attempt, start_ns);
  for (const auto& [path, write] : journal.writes | std::views::reverse) {
    finder.AddTraced(path, write);
  }
  finder.Scan(areas.RootOf(v1::FILE_AREA_OUTPUT), /*deep=*/true);
  if (journal.has_gaps) {
    finder.Scan(areas.RootOf(v1::FILE_AREA_CHECKPOINTS), /*deep=*/true);
    finder.Scan(areas.RootOf(v1::FILE_AREA_FOLDER), /*deep=*/true);
  }
  return std::move(finder).Finish();
}

void FreeSharedMemory(const Areas& areas, const Journal& journal, int64_t start_ns) {
  // In reverse, what is in a folder comes before the folder.
  for (const auto& [path, write] : journal.writes | std::views::reverse) {
    if (!path.starts_with("/dev/shm/") || areas.Locate(path) || IsNamedAsCheckpoint(path)) continue;
    struct statx info{};
    if (statx(AT_FDCWD, path.c_str(), AT_SYMLINK_NOFOLLOW, STATX_BTIME, &info) != 0) continue;
    const bool is_older = (info.stx_mask & STATX_BTIME) != 0 &&
                          Nanoseconds({info.stx_btime.tv_sec, info.stx_btime.tv_nsec}) < start_ns;
    std::error_code ignored;
    if (!is_older && !IsOpenElsewhere(path)) std::filesystem::remove(path, ignored);
  }
}

}  // namespace trainshed::worker
