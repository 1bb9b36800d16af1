#include "base/file_copy.h"

#include <fcntl.h>
#include <linux/fs.h>
#include <sys/ioctl.h>
#include <sys/sendfile.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <cerrno>

#include "absl/time/time.h"
#include "base/status_macros.h"

namespace trainshed {

Bytes SizeOnDisk(const struct stat& info) {
  constexpr Bytes kBlockSize = 512;
  // Some file systems count a small file's blocks late, or not at all.
  return std::min<Bytes>(info.st_size, std::max(info.st_blocks * kBlockSize, KiB(4)));
}

absl::Status ForEachPiece(const Fd& file, Bytes offset, Bytes size, Bytes largest_piece,
                          absl::FunctionRef<absl::Status(Bytes, Bytes)> visit) {
  while (offset < size) {
    const off_t data = lseek(file.get(), offset, SEEK_DATA);
    if (data < 0 && errno == ENXIO) break;
    const off_t hole = data < 0 ? -1 : lseek(file.get(), data, SEEK_HOLE);
    const Bytes end = hole <= data ? size : std::min<Bytes>(hole, size);
    for (offset = std::max<Bytes>(offset, data); offset < end;) {
      const Bytes piece = std::min(largest_piece, end - offset);
      RETURN_IF_ERROR(visit(offset, piece));
      offset += piece;
    }
  }
  return absl::OkStatus();
}

absl::Status SetModifyTime(const Fd& file, int64_t time_ns) {
  const std::array<timespec, 2> times = {
      {{.tv_nsec = UTIME_OMIT}, absl::ToTimespec(absl::FromUnixNanos(time_ns))}};
  // Only its owner may choose a file's time, and a network volume may name another.
  return futimens(file.get(), times.data()) == 0 || errno == EPERM
             ? absl::OkStatus()
             : ErrnoError("set a file's time");
}

absl::Status CopyContent(const Fd& from, const Fd& to,
                         absl::FunctionRef<absl::Status(Bytes)> may_copy) {
  struct stat info{};
  if (fstat(from.get(), &info) != 0) return ErrnoError("inspect a file");
  if (ioctl(to.get(), FICLONE, from.get()) != 0) {
    RETURN_IF_ERROR(may_copy(SizeOnDisk(info)));
    RETURN_IF_ERROR(ForEachPiece(from, 0, info.st_size, MiB(16), [&](off_t offset, Bytes size) {
      lseek(to.get(), offset, SEEK_SET);
      for (const off_t end = offset + size; offset < end;) {
        const ssize_t sent = sendfile(to.get(), from.get(), &offset, end - offset);
        if (sent == 0) return absl::DataLossError("the file shrank while it was being copied");
        if (sent < 0 && errno != EINTR) return ErrnoError("copy a file");
      }
      return may_copy(0);
    }));
    if (ftruncate(to.get(), info.st_size) != 0) return ErrnoError("copy a file");
  }
  return SetModifyTime(to, Nanoseconds(info.st_mtim));
}

bool HaveSameContent(const Path& a, const Path& b) {
  const absl::StatusOr<Fd> first = OpenFile(a, O_RDONLY | O_NONBLOCK);
  const absl::StatusOr<Fd> second = OpenFile(b, O_RDONLY | O_NONBLOCK);
  if (!first.ok() || !second.ok()) return false;
  const Bytes size = FileSize(*first).value_or(-1);
  if (size != FileSize(*second).value_or(-2)) return false;
  const auto compare = [&](Bytes offset, Bytes piece) {
    const absl::StatusOr<std::string> data = ReadAt(*first, offset, piece);
    return data.ok() && data == ReadAt(*second, offset, piece) ? absl::OkStatus()
                                                               : absl::CancelledError();
  };
  // Only a sparse file needs the second pass, over what may be data in the other alone.
  Bytes compared = 0;
  const auto count = [&](Bytes offset, Bytes piece) {
    compared += piece;
    return compare(offset, piece);
  };
  return ForEachPiece(*first, 0, size, KiB(64), count).ok() &&
         (compared == size || ForEachPiece(*second, 0, size, KiB(64), compare).ok());
}

}  // namespace trainshed
