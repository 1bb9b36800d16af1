#include "worker/guard/preload/seat.h"

#include <fcntl.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#include <atomic>
#include <cerrno>
#include <climits>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <tuple>

#include "worker/guard/ledger.h"
#include "worker/guard/preload/process_state.h"

namespace trainshed::guard {
namespace {

constinit char tally_path[PATH_MAX];
constinit std::atomic<bool> has_looked = false;
constinit std::atomic<Tally*> mapped = nullptr;
constinit std::atomic<int> own_seat = -1;

// At load, since a program may clear its environment before it turns to the GPU.
__attribute__((constructor)) void RememberPath() {
  const char* path = std::getenv(TRAINSHED_GUARD_VARIABLE);
  if (path != nullptr && tally_path[0] == '\0') std::strncpy(tally_path, path, PATH_MAX - 1);
}

// Never one of the standard descriptors, which a program that has closed them may reopen.
int OpenTallyFile() {
  const int file = open(tally_path, O_RDWR | O_CLOEXEC);
  if (file < 0 || file > STDERR_FILENO) return file;
  const int moved = fcntl(file, F_DUPFD_CLOEXEC, STDERR_FILENO + 1);
  close(file);
  return moved;
}

// Every descriptor is opened under this state's lock, so no forked child inherits one unawares and
// keeps a seat's lock alive.
class Files {
 public:
  // Returns what went wrong, or null.
  const char* Map() {
    const int file = OpenTallyFile();
    if (file < 0) return std::strerror(errno);
    struct stat status = {};
    const bool whole = fstat(file, &status) == 0 && status.st_size == sizeof(Tally);
    void* memory =
        whole ? mmap(nullptr, sizeof(Tally), PROT_READ | PROT_WRITE, MAP_SHARED, file, 0) : nullptr;
    const int error = errno;
    close(file);
    if (memory == MAP_FAILED) return std::strerror(error);
    if (!whole || static_cast<Tally*>(memory)->magic != kMagic) {
      if (whole) munmap(memory, sizeof(Tally));
      return "it is not a tally of this version";
    }
    device_ = status.st_dev;
    inode_ = status.st_ino;
    mapped = static_cast<Tally*>(memory);
    return nullptr;
  }

  void Sit() {
    if (own_seat >= 0) return;
    // Not the file that was mapped: a child's mapping would keep that one open, and locked.
    const int file = Reopen();
    if (file < 0) return;
    own_seat = TakeSeat(*mapped, file);
    if (own_seat >= 0) {
      seat_file_ = file;
    } else {
      close(file);
    }
  }

  void SweepOthers() const {
    const int file = Reopen();
    if (file < 0) return;
    Sweep(*mapped, file);
    close(file);
  }

  void Disinherit() {
    if (IsTally(seat_file_)) close(seat_file_);
    seat_file_ = -1;
    own_seat = -1;
  }

 private:
  // A later attempt replaces the file, and a program may close and reuse any descriptor.
  bool IsTally(int file) const {
    struct stat status = {};
    return file >= 0 && fstat(file, &status) == 0 && status.st_dev == device_ &&
           status.st_ino == inode_;
  }

  int Reopen() const {
    const int file = OpenTallyFile();
    if (file < 0 || IsTally(file)) return file;
    close(file);
    return -1;
  }

  dev_t device_ = 0;
  ino_t inode_ = 0;
  int seat_file_ = -1;
};

}  // namespace

Tally* JobTally() {
  if (has_looked) return mapped;
  const Locked<Files> files;
  if (has_looked) return mapped;
  // Another library's constructor may use the GPU before ours has run.
  RememberPath();
  if (const char* problem = tally_path[0] == '\0' ? nullptr : files->Map()) {
    dprintf(STDERR_FILENO,
            "trainshed: this process's GPU memory is not guarded: cannot use %s: %s\n", tally_path,
            problem);
  }
  has_looked = true;
  return mapped;
}

Share* OwnShare(int gpu) {
  if (own_seat < 0) Locked<Files>()->Sit();
  const int seat = own_seat;
  return seat < 0 ? nullptr : &mapped.load()->gpus[gpu].shares[seat];
}

void SweepSiblings() { Locked<Files>()->SweepOthers(); }

void RingWorker() {
  char path[sizeof tally_path + sizeof kBellSuffix];
  std::snprintf(path, sizeof path, "%s%s", tally_path, kBellSuffix);
  // Being a reader too means no SIGPIPE if the worker is gone.
  const int bell = open(path, O_RDWR | O_NONBLOCK | O_CLOEXEC);
  if (bell < 0) return;
  std::ignore = write(bell, "!", 1);
  close(bell);
}

}  // namespace trainshed::guard
