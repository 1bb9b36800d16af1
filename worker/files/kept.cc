#include "worker/files/kept.h"

#include <fcntl.h>
#include <unistd.h>

#include <algorithm>
#include <optional>
#include <ranges>
#include <set>

#include "absl/strings/str_cat.h"
#include "base/file_copy.h"
#include "base/rpc/job_files.h"
#include "base/rpc/manifest.h"
#include "base/status_macros.h"
#include "base/text.h"

namespace trainshed::worker {
namespace {

// Waiting for the disk would take longer than the rest of a restart, so smaller copies are only
// started on their way there.
constexpr Bytes kSmallestSynced = MiB(16);

bool IsAsRecorded(const Path& path, const WrittenFile& file) {
  struct stat info{};
  return lstat(path.c_str(), &info) == 0 && info.st_size == file.size_bytes() &&
         Nanoseconds(info.st_mtim) == file.modify_time_ns();
}

// Copies a file or a link to where there is nothing.
absl::Status Copy(const Path& from, const Path& to,
                  absl::FunctionRef<absl::Status(Bytes)> may_copy) {
  RETURN_IF_ERROR(MakeFolders(to.parent_path(), 0777));
  std::error_code error;
  if (std::filesystem::is_symlink(from, error)) {
    std::filesystem::copy_symlink(from, to, error);
    return absl::ErrnoToStatus(error.value(), "cannot copy " + Printable(from.native()));
  }
  ASSIGN_OR_RETURN(const Fd source, OpenFile(from, O_RDONLY | O_NOFOLLOW | O_NONBLOCK));
  struct stat info{};
  fstat(source.get(), &info);
  ASSIGN_OR_RETURN(const Fd copy,
                   OpenFile(to, O_WRONLY | O_CREAT | O_EXCL, (info.st_mode & 0777) | 0600));
  absl::Status status = CopyContent(source, copy, may_copy);
  if (status.ok() && info.st_size >= kSmallestSynced && fdatasync(copy.get()) != 0) {
    status = ErrnoError("sync", to);
  }
  if (status.ok()) sync_file_range(copy.get(), 0, 0, SYNC_FILE_RANGE_WRITE);
  if (!status.ok()) unlink(to.c_str());
  return status;
}

Bytes SpaceTakenBy(const Path& folder, const std::set<Path>& left_out = {}) {
  Bytes total = 0;
  std::set<ino_t> counted;
  WalkFolder(
      folder,
      [&](const std::string& path, const struct stat& info) {
        if (S_ISREG(info.st_mode) && counted.insert(info.st_ino).second) total += SizeOnDisk(info);
        return !left_out.contains(folder / path);
      },
      [](const std::string&, const absl::Status&) {});
  return total;
}

class Keeper {
 public:
  Keeper(const Areas& areas, const JobFolders& folders, const WriteHistory& history, Bytes limit,
         Chore& chore)
      : areas_(areas), folders_(folders), history_(history), limit_(limit), chore_(chore) {
    superseded_.insert(history.superseded().begin(), history.superseded().end());
  }

  Kept Keep() && {
    const Path own = folders_.attempt(history_.attempt());
    kept_.error = RemoveTree(own);
    kept_.error.Update(MakeFolders(own));
    used_ = SpaceTakenBy(folders_.attempts());
    may_take_ = FreeSpace() / 2;
    std::vector<const WrittenFile*> files;
    for (const WrittenFile& file : history_.files() | std::views::reverse) {
      if (!file.directory() && file.area() != v1::FILE_AREA_UNSPECIFIED) files.push_back(&file);
    }
    // If not all fit: first what is about to be taken away, and last the checkpoints, which the
    // next attempt is to go on from.
    std::ranges::stable_sort(files, {}, [](const WrittenFile* file) {
      return std::pair(!file->set_aside(), file->area() == v1::FILE_AREA_CHECKPOINTS);
    });
    for (const WrittenFile* file : files) {
      absl::Status status = KeepFile(*file);
      if (absl::IsNotFound(status)) continue;
      if (status.ok()) {
        ++kept_.file_count;
        kept_.size += file->size_bytes();
      }
      kept_.error.Update(status);
      if (absl::IsCancelled(status)) break;
    }
    return std::move(kept_);
  }

 private:
  Bytes FreeSpace() const {
    std::error_code error;
    const std::filesystem::space_info space = std::filesystem::space(folders_.root, error);
    return error ? 0 : static_cast<Bytes>(space.available);
  }

  absl::Status KeepFile(const WrittenFile& file) {
    const Path from = areas_.PathOf(file);
    const Path to = areas_.KeptPathOf(file, history_.attempt());
    struct stat info{};
    if (lstat(from.c_str(), &info) != 0) return ErrnoError("inspect", from);
    RETURN_IF_ERROR(chore_.Step(0));
    const Path before = areas_.KeptPathOf(file, history_.attempt() - 1);
    const bool is_moved = file.area() == v1::FILE_AREA_OUTPUT && history_.starts_over();
    if (!is_moved && IsAsRecorded(from, file) && IsAsRecorded(before, file) &&
        MakeFolders(to.parent_path(), 0777).ok() && link(before.c_str(), to.c_str()) == 0) {
      return absl::OkStatus();
    }
    const Bytes size = SizeOnDisk(info);
    while (used_ + size > limit_) {
      if (DropSuperseded(used_ + size - limit_)) continue;
      return absl::ResourceExhaustedError(absl::StrCat(
          Printable(file.path()), " would pass the server's --max-kept of ", FormatSize(limit_)));
    }
    if (!is_moved) {
      RETURN_IF_ERROR(Copy(from, to, [&](Bytes needed) { return TakeRoom(file, needed); }));
    }
    used_ += size;
    return absl::OkStatus();
  }

  absl::Status TakeRoom(const WrittenFile& file, Bytes size) {
    while (size > may_take_) {
      const Bytes before = FreeSpace();
      if (!DropSuperseded(size - may_take_)) {
        return absl::ResourceExhaustedError(absl::StrCat(
            Printable(file.path()), " would take over half of the server's free disk"));
      }
      may_take_ += FreeSpace() - before;
    }
    may_take_ -= size;
    return chore_.Step(size);
  }

  // Drops the oldest superseded copy, unless all of them together would free less than is lacking.
  bool DropSuperseded(Bytes lacking) {
    if (!droppable_.has_value()) {
      std::set<Path> copies;
      for (const int attempt : superseded_) copies.insert(folders_.attempt(attempt));
      droppable_ = SpaceTakenBy(folders_.attempts()) - SpaceTakenBy(folders_.attempts(), copies);
    }
    if (superseded_.empty() || *droppable_ < lacking) return false;
    droppable_.reset();
    RemoveTree(folders_.attempt(superseded_.extract(superseded_.begin()).value())).IgnoreError();
    used_ = SpaceTakenBy(folders_.attempts());
    return true;
  }

  const Areas& areas_;
  const JobFolders& folders_;
  const WriteHistory& history_;
  const Bytes limit_;
  Chore& chore_;
  std::set<int> superseded_;
  // What the superseded copies alone take. It is remembered, as many files in a row may not fit.
  std::optional<Bytes> droppable_;
  Bytes used_ = 0;
  Bytes may_take_ = 0;
  Kept kept_;
};

// Puts back the version that the attempt which tore the file had found there.
absl::Status RestoreEarlierVersion(const Areas& areas, WrittenFile& file, Chore& chore) {
  const Path earlier = areas.KeptPathOf(file, file.attempt() - 1);
  struct stat info{};
  if (lstat(earlier.c_str(), &info) != 0 || IsAsRecorded(earlier, file)) return absl::OkStatus();
  file.set_attempt(file.attempt() - 1);
  return Copy(earlier, areas.PathOf(file), [&](Bytes size) { return chore.Step(size); });
}

}  // namespace

Kept KeepFiles(const Areas& areas, const JobFolders& folders, const WriteHistory& history,
               Bytes limit, Chore& chore) {
  chore.Begin(absl::StrCat("keeping the files of attempt ", history.attempt()));
  return Keeper(areas, folders, history, limit, chore).Keep();
}

absl::Status SetAside(const Areas& areas, WriteHistory& history, Chore& chore) {
  std::set<Path> folders;
  for (WrittenFile& file : *history.mutable_files()) {
    if (!file.set_aside()) continue;
    const Path path = areas.PathOf(file);
    if (file.directory()) {
      folders.insert(path);
    } else if (IsAsRecorded(path, file) &&
               IsAsRecorded(areas.KeptPathOf(file, history.attempt()), file)) {
      RETURN_IF_ERROR(RemoveTree(path));
      RETURN_IF_ERROR(RestoreEarlierVersion(areas, file, chore));
    }
    file.clear_set_aside();
  }
  for (const Path& folder : folders | std::views::reverse) rmdir(folder.c_str());
  return absl::OkStatus();
}

absl::Status MoveOutputAway(const JobFolders& folders, WriteHistory& history) {
  const Path kept = KeptFolder(folders, history.attempt(), v1::FILE_AREA_OUTPUT);
  std::error_code ignored;
  if (!history.starts_over() || std::filesystem::is_empty(folders.output(), ignored) ||
      Exists(kept)) {
    return absl::OkStatus();
  }
  RETURN_IF_ERROR(MakeFolders(kept.parent_path()));
  if (rename(folders.output().c_str(), kept.c_str()) != 0)
    return ErrnoError("move", folders.output());
  history.set_moved_output_attempt(history.attempt());
  return MakeFolders(folders.output());
}

absl::Status RestoreOutput(const JobFolders& folders, WriteHistory& history, Chore& chore) {
  if (history.moved_output_attempt() == 0) return absl::OkStatus();
  const Path kept = KeptFolder(folders, history.moved_output_attempt(), v1::FILE_AREA_OUTPUT);
  history.clear_moved_output_attempt();
  for (const FoundFiles::File& file : FindFiles(kept).files) {
    const Path place = folders.output() / file.entry.path();
    if (file.entry.has_directory() || Exists(place)) continue;
    RETURN_IF_ERROR(
        Copy(kept / file.entry.path(), place, [&](Bytes size) { return chore.Step(size); }));
  }
  return absl::OkStatus();
}

}  // namespace trainshed::worker
