#include "worker/tracer/preload/pins.h"

#include <sys/syscall.h>
#include <unistd.h>

#include <algorithm>
#include <cstdlib>
#include <cstring>

#include "worker/tracer/preload/python.h"
#include "worker/tracer/preload/table.h"
#include "worker/tracer/preload/wrap.h"

namespace trainshed::tracer {
namespace {

bool HasPins() { return Table() != nullptr && Table()->pin_count > 0; }

Pin* LowerBound(std::string_view path) {
  return std::to_address(std::ranges::lower_bound(Pins(), path, {}, PathOf));
}

bool IsPin(const Pin* pin) { return pin != std::to_address(Pins().end()); }

// `buffer` is for its own use.
Pin* FindPin(int folder, std::string_view path, Text& buffer) {
  const size_t bit = FilterBit(LastPart(path));
  if ((Table()->name_filter[bit / CHAR_BIT] >> (bit % CHAR_BIT) & 1) == 0 ||
      !buffer.SetToResolved(folder, path)) {
    return nullptr;
  }
  Pin* pin = LowerBound(buffer.view());
  return IsPin(pin) && PathOf(*pin) == buffer.view() && pin->released == 0 ? pin : nullptr;
}

[[gnu::noinline]] bool HasSubmittedContent(const Pin& pin) {
  const RawFile file(AT_FDCWD, CPathOf(pin), O_RDONLY | O_NONBLOCK);
  PathBuffer buffer;
  for (std::string_view rest = ContentOf(pin); !rest.empty();) {
    const std::string_view piece = file.Read(pin.size - std::ssize(rest), buffer);
    if (piece.empty() || !rest.starts_with(piece)) return false;
    rest.remove_prefix(piece.size());
  }
  return true;
}

// Another job may be keeping its results or its state in the file.
[[gnu::noinline]] bool WasWrittenByAJob(const Pin& pin) {
  const RawFile file(AT_FDCWD, Table()->shared_writes.data(), O_RDONLY);
  const uint64_t hash = Hash(PathOf(pin));
  PathBuffer buffer;
  for (int64_t offset = 0; file; offset += std::ssize(buffer)) {
    const std::string_view piece = file.Read(offset, buffer);
    for (size_t at = 0; at + sizeof(SharedWrite) <= piece.size(); at += sizeof(SharedWrite)) {
      SharedWrite write;
      std::memcpy(&write, &buffer[at], sizeof write);
      if (write.path_hash == hash && write.time > pin.change_time) return true;
    }
    if (piece.size() < buffer.size()) break;
  }
  return false;
}

// Whether the real file is no longer what the job must see.
bool HasChanged(Pin& pin) {
  struct stat info{};
  const bool exists = RawStat(AT_FDCWD, CPathOf(pin), info);
  if (pin.kind == Pin::kFolder) return !exists || !S_ISDIR(info.st_mode);
  const int64_t changed = exists ? Nanoseconds(info.st_ctim) : FileClockNow();
  if (exists && S_ISREG(info.st_mode) && info.st_size == pin.size) {
    const bool untouched = !pin.fresh && changed == pin.change_time && info.st_ino == pin.inode;
    if (untouched || HasSubmittedContent(pin)) return false;
  }
  const int64_t untraced_since = Table()->untraced_since;
  if (pin.kind == Pin::kConfig &&
      ((untraced_since != 0 && changed >= untraced_since) || WasWrittenByAJob(pin))) {
    SetFlag(pin.released);
    return false;
  }
  return true;
}

bool WriteAsSubmitted(const Pin& pin, const RawFile& file) {
  if (!file.Write(ContentOf(pin))) return false;
  const timespec time{pin.modify_time / 1'000'000'000, pin.modify_time % 1'000'000'000};
  const std::array times = {time, time};
  fchmod(file.get(), (pin.mode & 0777) | S_IRUSR);
  futimens(file.get(), times.data());
  return true;
}

// Puts the path of the pin's copy in `copy`, and makes it if no process has yet.
[[gnu::noinline]] bool CopyToMirror(const Pin& pin, Text& copy) {
  copy.Cut(0);
  copy.Add(Table()->mirror.data()).Add(PathOf(pin));
  if (struct stat info{}; RawStat(AT_FDCWD, copy.c_str(), info)) return true;
  RawMakeFolders(copy.view(), /*parents_only=*/pin.kind != Pin::kFolder);
  if (pin.kind == Pin::kFolder) return true;
  Text partial;
  partial.Add(Table()->mirror.data()).Add(".").AddNumber(syscall(SYS_gettid));
  const RawFile file(AT_FDCWD, partial.c_str(), O_WRONLY | O_CREAT | O_TRUNC);
  // A link, unlike a rename, leaves alone a copy that another process has opened meanwhile.
  const bool placed = WriteAsSubmitted(pin, file) &&
                      (syscall(SYS_link, partial.c_str(), copy.c_str()) == 0 || errno == EEXIST ||
                       syscall(SYS_rename, partial.c_str(), copy.c_str()) == 0);
  syscall(SYS_unlink, partial.c_str());
  return placed;
}

bool CopyToMemory(const Pin& pin, Copy& copy) {
  copy.memory.MakeInMemory();
  copy.path.Cut(0);
  copy.path.Add("/proc/thread-self/fd/").AddNumber(copy.memory.get());
  return WriteAsSubmitted(pin, copy.memory);
}

// A shell reads its script bit by bit as it runs, so a later edit would reach even an open file.
bool IsOwnScript(const Pin& pin) {
  const std::string_view program = program_invocation_short_name;
  return pin.kind == Pin::kSource &&
         (program.ends_with("ash") || program == "sh" || program == "zsh") &&
         (PathOf(pin).ends_with("sh") || ContentOf(pin).starts_with("#!"));
}

// The pin of the source that bytecode at `path` is compiled from.
[[gnu::noinline]] Pin* FindSourcePin(int folder, std::string_view path, Text& buffer) {
  const std::string_view name = LastPart(path);
  std::string_view parent = BeforeLastPart(path);
  const char* cache = std::getenv("PYTHONPYCACHEPREFIX");
  if (LastPart(parent) == "__pycache__") {
    parent = BeforeLastPart(parent);
  } else if (cache != nullptr && parent.starts_with(cache)) {
    parent.remove_prefix(BeforeLastPart(cache).size() + LastPart(cache).size());
  } else {
    return nullptr;
  }
  Text source;
  source.Add(parent).Add(Prefix(name, name.find('.'))).Add(".py");
  return FindPin(folder, source.view(), buffer);
}

// The worker takes the folder of edits for a sign that some were saved, so empty folders go too.
void RemoveUnsavedEdit(Text& copy) {
  const KeepErrno keep;
  syscall(SYS_unlink, copy.c_str());
  for (const size_t top = std::strlen(Table()->edits.data()); copy.view().size() > top;) {
    copy.Cut(copy.view().rfind('/'));
    syscall(SYS_rmdir, copy.c_str());
  }
}

[[gnu::noinline]] bool SaveEdit(const Pin& pin, Text& copy) {
  const RawFile edit(AT_FDCWD, CPathOf(pin), O_RDONLY | O_NONBLOCK);
  if (!edit) return true;
  copy.Cut(0);
  RawMakeFolders(copy.Add(Table()->edits.data()).Add(PathOf(pin)).view(), /*parents_only=*/true);
  const RawFile saved(AT_FDCWD, copy.c_str(), O_WRONLY | O_CREAT | O_TRUNC);
  PathBuffer buffer;
  for (int64_t offset = 0;; offset += std::ssize(buffer)) {
    const std::string_view piece = edit.Read(offset, buffer);
    if (!saved.Write(piece)) break;
    if (piece.size() < buffer.size()) return true;
  }
  RemoveUnsavedEdit(copy);
  return false;
}

}  // namespace

const char* PathToRead(int folder, const char* path, Copy& copy) {
  if (!HasPins() || path == nullptr) return path;
  const int saved = errno;
  Pin* pin = FindPin(folder, path, copy.path);
  if (pin != nullptr && (IsOwnScript(*pin) || HasChanged(*pin))) {
    if (!CopyToMirror(*pin, copy.path) && !CopyToMemory(*pin, copy)) return nullptr;
    path = copy.path.c_str();
  }
  errno = saved;
  return path;
}

const char* PathToOpen(int folder, const char* path, Copy& copy) {
  if (!HasPins() || path == nullptr || !IsPython() || !std::string_view(path).ends_with(".pyc")) {
    return PathToRead(folder, path, copy);
  }
  const KeepErrno keep;
  Pin* source = FindSourcePin(folder, path, copy.path);
  struct stat bytecode{};
  struct stat text{};
  if (source == nullptr || !RawStat(folder, path, bytecode)) return path;
  // Python itself compares only the size and the second, which a quick edit leaves the same.
  const bool fits = !HasChanged(*source) && RawStat(AT_FDCWD, CPathOf(*source), text) &&
                    Nanoseconds(text.st_ctim) < Nanoseconds(bytecode.st_mtim);
  return fits ? path : "/dev/null";
}

bool IsStaleBytecode(int folder, const char* path) {
  // Python writes it as NAME.pyc.NUMBER, and then renames that.
  if (!HasPins() || path == nullptr || !IsPython() ||
      LastPart(path).find(".pyc.") == std::string_view::npos) {
    return false;
  }
  const KeepErrno keep;
  Text buffer;
  Pin* source = FindSourcePin(folder, path, buffer);
  return source != nullptr && HasChanged(*source);
}

std::optional<Pin*> BeforeChange(int folder, const char* path) {
  if (!HasPins() || path == nullptr) return nullptr;
  const int saved = errno;
  Text buffer;
  Pin* pin = FindPin(folder, path, buffer);
  if (pin != nullptr && pin->kind != Pin::kFolder && HasChanged(*pin) && !SaveEdit(*pin, buffer)) {
    return std::nullopt;
  }
  errno = saved;
  return pin != nullptr && pin->released == 0 ? pin : nullptr;
}

void Release(Pin* pin) {
  if (pin == nullptr) return;
  const KeepErrno keep;
  SetFlag(pin->released);
  Text text;
  text.Add(Table()->mirror.data()).Add(PathOf(*pin));
  syscall(SYS_unlinkat, AT_FDCWD, text.c_str(), pin->kind == Pin::kFolder ? AT_REMOVEDIR : 0);
  text.Cut(0);
  text.Add(PathOf(*pin)).Add("/");
  for (Pin* below = LowerBound(text.view());
       IsPin(below) && PathOf(*below).starts_with(text.view()); ++below) {
    SetFlag(below->released);
  }
}

const Pin* NextMissingPin(int folder, size_t& index) {
  if (!HasPins()) return nullptr;
  const KeepErrno keep;
  Text prefix;
  if (!prefix.SetToPathOf(folder)) return nullptr;
  prefix.Add("/");
  for (Pin* pin = std::max(LowerBound(prefix.view()), Pins().data() + index);
       IsPin(pin) && PathOf(*pin).starts_with(prefix.view()); ++pin) {
    const std::string_view name = LastPart(PathOf(*pin));
    struct stat info{};
    if (name.size() + prefix.view().size() != pin->path_size || pin->released != 0 ||
        RawStat(folder, CPathOf(*pin) + prefix.view().size(), info, AT_SYMLINK_NOFOLLOW) ||
        !HasChanged(*pin)) {
      continue;
    }
    index = pin - Pins().data() + 1;
    return pin;
  }
  return nullptr;
}

}  // namespace trainshed::tracer
