// The functions that inspect, make, move and remove names.
#include <sys/sysmacros.h>
#include <unistd.h>

#include <optional>

#include "worker/tracer/preload/journal.h"
#include "worker/tracer/preload/pins.h"
#include "worker/tracer/preload/wrap.h"

namespace trainshed::tracer {
namespace {

// `call` takes the path and the flags to use.
template <typename Function>
int Inspect(int folder, const char* path, int flags, Function call) {
  Copy copy;
  const char* shown = PathToRead(folder, path, copy);
  if (shown == nullptr && path != nullptr) return -1;
  if (struct stat link{}; shown != path && (flags & AT_SYMLINK_NOFOLLOW) != 0) {
    const KeepErrno keep;
    if (RawStat(folder, path, link, AT_SYMLINK_NOFOLLOW) && S_ISLNK(link.st_mode)) shown = path;
  }
  return call(shown, shown == path ? flags : flags & ~AT_SYMLINK_NOFOLLOW);
}

// `call` inspects `path` itself.
template <typename Function>
int Stat(int folder, const char* path, int flags, struct stat* info, Function call) {
  const int result = Inspect(folder, path, flags, [&](const char* shown, int used) {
    if (shown == path) return call();
    return RawStat(folder, shown, *info, used) ? 0 : -1;
  });
  if (result == 0) NoteLookedAt(info->st_dev, info->st_ino);
  return result;
}

template <typename Function>
int Access(int folder, const char* path, int flags, Function call) {
  const int result = Inspect(folder, path, flags, call);
  if (result == 0) NoteInTheWay(folder, path);
  return result;
}

int Made(Record::Kind kind, int folder, const char* path, int result) {
  if (result == 0) NoteName(kind, folder, path);
  if (result != 0 && errno == EEXIST) NoteInTheWay(folder, path);
  return result;
}

template <typename Function>
int Remove(int folder, const char* path, Function call) {
  const std::optional<Pin*> pin = BeforeChange(folder, path);
  if (!pin) return -1;
  // A file that only this job still saw is gone for it too.
  if (call() != 0 && (*pin == nullptr || errno != ENOENT)) return -1;
  Release(*pin);
  NoteName(Record::kRemoved, folder, path);
  return 0;
}

// `call` takes the old path to use.
template <typename Function>
int Rename(int old_folder, const char* old_path, int new_folder, const char* new_path,
           Function call) {
  const std::optional<Pin*> from = BeforeChange(old_folder, old_path);
  if (!from) return -1;
  const std::optional<Pin*> to = BeforeChange(new_folder, new_path);
  if (!to) return -1;
  int result = call(old_path);
  if (Copy copy; result != 0 && errno == ENOENT && *from != nullptr) {
    if (const char* shown = PathToRead(old_folder, old_path, copy)) result = call(shown);
  }
  if (result != 0) return result;
  Release(*from);
  Release(*to);
  NoteRenamed(old_folder, old_path, new_folder, new_path);
  return 0;
}

}  // namespace

// Programs that were built for a C library older than 2.33 call the forms with a version.
#define TRAINSHED_WRAP_STAT(name, versioned, flags)                                    \
  TRAINSHED_WRAP(int, name, const char* path, struct stat* info) {                     \
    return Stat(AT_FDCWD, path, flags, info, [&] { return next_##name(path, info); }); \
  }                                                                                    \
  TRAINSHED_WRAP(int, versioned, int version, const char* path, struct stat* info) {   \
    return Stat(AT_FDCWD, path, flags, info,                                           \
                [&] { return next_##versioned(version, path, info); });                \
  }
#define TRAINSHED_WRAP_STAT_AT(name, versioned)                                                \
  TRAINSHED_WRAP(int, name, int folder, const char* path, struct stat* info, int flags) {      \
    return Stat(folder, path, flags, info,                                                     \
                [&] { return next_##name(folder, path, info, flags); });                       \
  }                                                                                            \
  TRAINSHED_WRAP(int, versioned, int version, int folder, const char* path, struct stat* info, \
                 int flags) {                                                                  \
    return Stat(folder, path, flags, info,                                                     \
                [&] { return next_##versioned(version, folder, path, info, flags); });         \
  }

TRAINSHED_WRAP_STAT(stat, __xstat, 0)
TRAINSHED_WRAP_STAT(stat64, __xstat64, 0)
TRAINSHED_WRAP_STAT(lstat, __lxstat, AT_SYMLINK_NOFOLLOW)
TRAINSHED_WRAP_STAT(lstat64, __lxstat64, AT_SYMLINK_NOFOLLOW)
TRAINSHED_WRAP_STAT_AT(fstatat, __fxstatat)
TRAINSHED_WRAP_STAT_AT(fstatat64, __fxstatat64)

TRAINSHED_WRAP(int, statx, int folder, const char* path, int flags, unsigned mask,
               struct statx* info) {
  const int result = Inspect(folder, path, flags, [&](const char* shown, int used) {
    return next_statx(folder, shown, used, mask, info);
  });
  if (result == 0) NoteLookedAt(makedev(info->stx_dev_major, info->stx_dev_minor), info->stx_ino);
  return result;
}

TRAINSHED_WRAP(int, access, const char* path, int mode) {
  return Access(AT_FDCWD, path, 0,
                [&](const char* shown, int) { return next_access(shown, mode); });
}
TRAINSHED_WRAP(int, eaccess, const char* path, int mode) {
  return Access(AT_FDCWD, path, 0,
                [&](const char* shown, int) { return next_eaccess(shown, mode); });
}
TRAINSHED_WRAP(int, faccessat, int folder, const char* path, int mode, int flags) {
  return Access(folder, path, flags, [&](const char* shown, int used) {
    return next_faccessat(folder, shown, mode, used);
  });
}

// Copying a file with its attributes asks for them by path.
TRAINSHED_WRAP(ssize_t, listxattr, const char* path, char* list, size_t size) {
  Copy copy;
  const char* shown = PathToRead(AT_FDCWD, path, copy);
  return next_listxattr(shown == nullptr ? path : shown, list, size);
}

TRAINSHED_WRAP(int, mkdir, const char* path, mode_t mode) {
  return Made(Record::kMadeFolder, AT_FDCWD, path, next_mkdir(path, mode));
}
TRAINSHED_WRAP(int, mkdirat, int folder, const char* path, mode_t mode) {
  return Made(Record::kMadeFolder, folder, path, next_mkdirat(folder, path, mode));
}
TRAINSHED_WRAP(char*, mkdtemp, char* name) {
  char* made = next_mkdtemp(name);
  if (made != nullptr) NoteName(Record::kMadeFolder, AT_FDCWD, made);
  return made;
}
TRAINSHED_WRAP(int, link, const char* target, const char* path) {
  return Made(Record::kMadeLink, AT_FDCWD, path, next_link(target, path));
}
TRAINSHED_WRAP(int, linkat, int from, const char* target, int folder, const char* path, int flags) {
  return Made(Record::kMadeLink, folder, path, next_linkat(from, target, folder, path, flags));
}
TRAINSHED_WRAP(int, symlink, const char* target, const char* path) {
  return Made(Record::kMadeLink, AT_FDCWD, path, next_symlink(target, path));
}
TRAINSHED_WRAP(int, symlinkat, const char* target, int folder, const char* path) {
  return Made(Record::kMadeLink, folder, path, next_symlinkat(target, folder, path));
}

TRAINSHED_WRAP(int, unlink, const char* path) {
  return Remove(AT_FDCWD, path, [&] { return next_unlink(path); });
}
TRAINSHED_WRAP(int, rmdir, const char* path) {
  return Remove(AT_FDCWD, path, [&] { return next_rmdir(path); });
}
TRAINSHED_WRAP(int, remove, const char* path) {
  return Remove(AT_FDCWD, path, [&] { return next_remove(path); });
}
TRAINSHED_WRAP(int, unlinkat, int folder, const char* path, int flags) {
  return Remove(folder, path, [&] { return next_unlinkat(folder, path, flags); });
}

TRAINSHED_WRAP(int, rename, const char* from, const char* to) {
  return Rename(AT_FDCWD, from, AT_FDCWD, to,
                [&](const char* shown) { return next_rename(shown, to); });
}
TRAINSHED_WRAP(int, renameat, int old_folder, const char* from, int new_folder, const char* to) {
  return Rename(old_folder, from, new_folder, to, [&](const char* shown) {
    return next_renameat(old_folder, shown, new_folder, to);
  });
}
TRAINSHED_WRAP(int, renameat2, int old_folder, const char* from, int new_folder, const char* to,
               unsigned flags) {
  return Rename(old_folder, from, new_folder, to, [&](const char* shown) {
    return next_renameat2(old_folder, shown, new_folder, to, flags);
  });
}

}  // namespace trainshed::tracer
