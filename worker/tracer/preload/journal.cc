#include "worker/tracer/preload/journal.h"

#include <sys/resource.h>
#include <sys/syscall.h>
#include <sys/uio.h>
#include <unistd.h>

#include <algorithm>

#include "base/code_names.h"
#include "worker/tracer/preload/paths.h"
#include "worker/tracer/preload/table.h"
#include "worker/tracer/preload/wrap.h"

namespace trainshed::tracer {
namespace {

// A file that is open for writing. A fork inherits these, and its closing them finishes nothing.
struct OpenFile {
  int32_t pid;
  int32_t number;
};

// By descriptor. Others count as closed at once.
std::array<OpenFile, 4096> open_files;
// A shell moves a file to one of the first descriptors.
constexpr int kLowDescriptors = 16;
int32_t last_number = 0;

OpenFile* Slot(int descriptor) {
  return descriptor >= 0 && descriptor < std::ssize(open_files) ? &open_files[descriptor] : nullptr;
}

// A write past `ulimit -f` would kill the process.
bool FitsLimit(int64_t size) {
  rlimit limit{};
  return getrlimit(RLIMIT_FSIZE, &limit) != 0 || static_cast<rlim_t>(size) <= limit.rlim_cur;
}

// The journal is opened each time, since programs close and count their descriptors.
void Append(Record::Kind kind, int32_t number, std::string_view path = "",
            std::string_view second_path = "") {
  Header& table = *Table();
  const size_t gap = second_path.empty() ? 0 : 1;
  Record record{kind, static_cast<uint16_t>(path.size() + gap + second_path.size()), getpid(),
                number};
  const auto size = static_cast<int64_t>(sizeof record + record.path_size);
  const int64_t end = __atomic_add_fetch(&table.journal_size, size, __ATOMIC_RELAXED);
  if (end <= kLargestJournal && FitsLimit(end)) {
    // NOLINTBEGIN(*-const-cast): writev only reads them.
    const std::array<iovec, 3> parts = {
        {{&record, sizeof record},
         {const_cast<char*>(path.data()), path.size() + gap},
         {const_cast<char*>(second_path.data()), second_path.size()}}};
    // NOLINTEND(*-const-cast)
    const RawFile journal(AT_FDCWD, table.journal.data(), O_WRONLY | O_APPEND);
    if (syscall(SYS_writev, journal.get(), parts.data(), parts.size()) == size) return;
  }
  table.journal_has_gaps = 1;
}

void ShareWrite(const Text& path) {
  const char* shared = Table()->shared_writes.data();
  if (*shared == '\0' || !IsConfigName(path.view()) || !FitsLimit(kLargestJournal)) return;
  struct stat info{};
  const SharedWrite write{Hash(path.view()), RawStat(AT_FDCWD, path.c_str(), info)
                                                 ? Nanoseconds(info.st_ctim)
                                                 : FileClockNow()};
  RawFile(AT_FDCWD, shared, O_WRONLY | O_APPEND)
      .Write({reinterpret_cast<const char*>(&write), sizeof write});
}

EarlierFile* FindEarlier(uint64_t device, uint64_t inode) {
  const std::span<EarlierFile> files = EarlierFiles();
  for (auto file = std::ranges::lower_bound(files, inode, {}, &EarlierFile::inode);
       file != files.end() && file->inode == inode; ++file) {
    if (file->device == device) return &*file;
  }
  return nullptr;
}

void NoteRead(const struct stat& info) {
  if (!S_ISREG(info.st_mode)) return NoteLookedAt(info.st_dev, info.st_ino);
  EarlierFile* file = FindEarlier(info.st_dev, info.st_ino);
  // With another time, it holds what this attempt has written.
  if (file != nullptr && file->modify_time == Nanoseconds(info.st_mtim) &&
      !SetFlag(file->was_read)) {
    Append(Record::kRead, file->number);
  }
}

[[gnu::noinline]] void NoteWriting(int descriptor, int flags) {
  Text path;
  if (!path.SetToPathOf(descriptor) || path.view().starts_with("/proc/") ||
      path.view().starts_with("/sys/") || path.view().find("/__pycache__/") != path.view().npos) {
    return;
  }
  const int32_t number = __atomic_add_fetch(&last_number, 1, __ATOMIC_RELAXED);
  Append((flags & O_APPEND) != 0 ? Record::kOpenedToAppend : Record::kOpenedToWrite, number,
         path.view());
  ShareWrite(path);
  if (OpenFile* slot = Slot(descriptor)) {
    *slot = {getpid(), number};
  } else {
    Append(Record::kClosed, number);
  }
}

[[gnu::noinline]] void NoteClosed(int descriptor, int32_t number) {
  Append(Record::kClosed, number);
  if (Text path; path.SetToPathOf(descriptor)) ShareWrite(path);
}

}  // namespace

void NoteOpened(int descriptor, int flags) {
  if (Table() == nullptr || descriptor < 0 || (flags & O_PATH) != 0) return;
  const bool writes = (flags & O_ACCMODE) != O_RDONLY || (flags & O_CREAT) != 0;
  if (!writes && Table()->earlier_count == 0) return;
  const KeepErrno keep;
  struct stat info{};
  if (!RawStat(descriptor, "", info, AT_EMPTY_PATH)) return;
  if ((flags & O_ACCMODE) != O_WRONLY) NoteRead(info);
  if (writes && S_ISREG(info.st_mode) && info.st_nlink > 0) NoteWriting(descriptor, flags);
}

bool IsBeingWritten(int descriptor) {
  const OpenFile* slot = Slot(descriptor);
  return slot != nullptr && slot->pid != 0 && slot->pid == getpid();
}

void NoteClosing(int descriptor) {
  if (!IsBeingWritten(descriptor)) return;
  const KeepErrno keep;
  const int32_t number = open_files[descriptor].number;
  open_files[descriptor] = {};
  const auto holds_it = [&](const OpenFile& other) { return other.number == number; };
  if (std::none_of(open_files.begin(), open_files.begin() + kLowDescriptors, holds_it)) {
    NoteClosed(descriptor, number);
  }
}

void NoteDuplicated(int descriptor, int copy) {
  if (IsBeingWritten(descriptor) && copy >= 0 && copy < kLowDescriptors) {
    open_files[copy] = open_files[descriptor];
  }
}

void NoteExit(int status) {
  if (Table() != nullptr && status == 0) Append(Record::kExited, 0);
}

void NoteLookedAt(uint64_t device, uint64_t inode) {
  if (Table() == nullptr) return;
  const KeepErrno keep;
  EarlierFile* file = FindEarlier(device, inode);
  if (file != nullptr && !SetFlag(file->was_looked_at)) Append(Record::kLookedAt, file->number);
}

void NoteInTheWay(int folder, const char* path) {
  if (Table() == nullptr || Table()->earlier_count == 0) return;
  const KeepErrno keep;
  if (struct stat info{}; RawStat(folder, path, info)) NoteLookedAt(info.st_dev, info.st_ino);
}

void NoteName(Record::Kind kind, int folder, const char* path) {
  if (Table() == nullptr || LastPart(path) == "__pycache__") return;
  const KeepErrno keep;
  Text resolved;
  if (!resolved.SetToResolved(folder, path)) return;
  Append(kind, 0, resolved.view());
  ShareWrite(resolved);
}

void NoteRenamed(int old_folder, const char* old_path, int new_folder, const char* new_path) {
  if (Table() == nullptr || LastPart(new_path).ends_with(".pyc")) return;
  const KeepErrno keep;
  Text from;
  Text to;
  if (!from.SetToResolved(old_folder, old_path) || !to.SetToResolved(new_folder, new_path)) return;
  Append(Record::kRenamed, 0, from.view(), to.view());
  ShareWrite(from);
  ShareWrite(to);
}

}  // namespace trainshed::tracer
