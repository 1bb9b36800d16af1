// The functions that open and close files.
#include <semaphore.h>

#include <cstdio>
#include <cstring>
#include <optional>

#include "worker/tracer/preload/journal.h"
#include "worker/tracer/preload/pins.h"
#include "worker/tracer/preload/wrap.h"

namespace trainshed::tracer {
namespace {

// `open` takes the path and the flags to use, and returns a descriptor or -1.
template <typename Function>
int Open(int folder, const char* path, int flags, Function open) {
  int descriptor = -1;
  if ((flags & O_ACCMODE) == O_RDONLY && (flags & (O_CREAT | O_TRUNC)) == 0) {
    Copy copy;
    const char* shown = PathToOpen(folder, path, copy);
    if (shown != nullptr || path == nullptr) {
      descriptor = open(shown, copy.memory ? flags & ~O_NOFOLLOW : flags);
    }
  } else if (IsStaleBytecode(folder, path)) {
    errno = EACCES;
  } else if (const std::optional<Pin*> pin =
                 (flags & O_TMPFILE) == O_TMPFILE ? nullptr : BeforeChange(folder, path)) {
    descriptor = open(path, flags);
    if (descriptor >= 0) Release(*pin);
    if (descriptor < 0 && errno == EEXIST) NoteInTheWay(folder, path);
  }
  NoteOpened(descriptor, flags);
  return descriptor;
}

int FlagsOf(const char* mode) {
  const int access = std::strchr(mode, '+') != nullptr ? O_RDWR
                     : *mode == 'r'                    ? O_RDONLY
                                                       : O_WRONLY;
  return access | (*mode == 'w' ? O_CREAT | O_TRUNC : 0) | (*mode == 'a' ? O_CREAT | O_APPEND : 0);
}

template <typename Function>
FILE* OpenStream(const char* path, const char* mode, Function open) {
  FILE* stream = nullptr;
  Open(AT_FDCWD, path, FlagsOf(mode), [&](const char* shown, int /*flags*/) {
    stream = open(shown);
    return stream == nullptr ? -1 : fileno(stream);
  });
  return stream;
}

int Created(int descriptor) {
  NoteOpened(descriptor, O_WRONLY);
  return descriptor;
}

}  // namespace

// On x86-64 the optional mode is passed as a fixed argument would be.
#define TRAINSHED_WRAP_OPENS(open, openat, open_2, openat_2, creat, fopen, freopen)              \
  TRAINSHED_WRAP(int, open, const char* path, int flags, mode_t mode) {                          \
    return Open(AT_FDCWD, path, flags,                                                           \
                [&](auto shown, int used) { return next_##open(shown, used, mode); });           \
  }                                                                                              \
  TRAINSHED_WRAP(int, openat, int folder, const char* path, int flags, mode_t mode) {            \
    return Open(folder, path, flags,                                                             \
                [&](auto shown, int used) { return next_##openat(folder, shown, used, mode); }); \
  }                                                                                              \
  TRAINSHED_WRAP(int, open_2, const char* path, int flags) {                                     \
    return Open(AT_FDCWD, path, flags,                                                           \
                [&](auto shown, int used) { return next_##open_2(shown, used); });               \
  }                                                                                              \
  TRAINSHED_WRAP(int, openat_2, int folder, const char* path, int flags) {                       \
    return Open(folder, path, flags,                                                             \
                [&](auto shown, int used) { return next_##openat_2(folder, shown, used); });     \
  }                                                                                              \
  TRAINSHED_WRAP(int, creat, const char* path, mode_t mode) {                                    \
    return Open(AT_FDCWD, path, O_WRONLY,                                                        \
                [&](auto shown, int) { return next_##creat(shown, mode); });                     \
  }                                                                                              \
  TRAINSHED_WRAP(FILE*, fopen, const char* path, const char* mode) {                             \
    return OpenStream(path, mode, [&](auto shown) { return next_##fopen(shown, mode); });        \
  }                                                                                              \
  TRAINSHED_WRAP(FILE*, freopen, const char* path, const char* mode, FILE* stream) {             \
    return OpenStream(path, mode,                                                                \
                      [&](auto shown) { return next_##freopen(shown, mode, stream); });          \
  }

TRAINSHED_WRAP_OPENS(open, openat, __open_2, __openat_2, creat, fopen, freopen)
TRAINSHED_WRAP_OPENS(open64, openat64, __open64_2, __openat64_2, creat64, fopen64, freopen64)

TRAINSHED_WRAP(int, mkstemp, char* name) { return Created(next_mkstemp(name)); }
TRAINSHED_WRAP(int, mkstemp64, char* name) { return Created(next_mkstemp64(name)); }
TRAINSHED_WRAP(int, mkostemp, char* name, int flags) { return Created(next_mkostemp(name, flags)); }
TRAINSHED_WRAP(int, mkostemp64, char* name, int flags) {
  return Created(next_mkostemp64(name, flags));
}

TRAINSHED_WRAP(int, shm_open, const char* name, int flags, mode_t mode) {
  const int descriptor = next_shm_open(name, flags, mode);
  return (flags & O_CREAT) != 0 ? Created(descriptor) : descriptor;
}

TRAINSHED_WRAP(sem_t*, sem_open, const char* name, int flags, mode_t mode, unsigned value) {
  sem_t* semaphore = next_sem_open(name, flags, mode, value);
  if (semaphore != SEM_FAILED && (flags & O_CREAT) != 0) {
    NoteName(Record::kMadeLink, AT_FDCWD, Text().Add("/dev/shm/sem.").Add(LastPart(name)).c_str());
  }
  return semaphore;
}

TRAINSHED_WRAP(int, close, int descriptor) {
  NoteClosing(descriptor);
  return next_close(descriptor);
}

TRAINSHED_WRAP(int, fclose, FILE* stream) {
  // The file is not whole until its buffer is written.
  const int saved = errno;
  const int descriptor = fileno(stream);
  errno = saved;
  const bool flushed = !IsBeingWritten(descriptor) || fflush(stream) == 0;
  const int error = errno;
  NoteClosing(descriptor);
  const int result = next_fclose(stream);
  if (!flushed) errno = error;
  return flushed ? result : EOF;
}

TRAINSHED_WRAP(int, dup2, int descriptor, int copy) {
  if (descriptor != copy) NoteClosing(copy);
  const int result = next_dup2(descriptor, copy);
  NoteDuplicated(descriptor, result);
  return result;
}

}  // namespace trainshed::tracer
