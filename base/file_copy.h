// Copies files with their holes and times.
#pragma once

#include <sys/stat.h>

#include <cstdint>

#include "absl/functional/function_ref.h"
#include "absl/status/status.h"
#include "base/file.h"

namespace trainshed {

// In nanoseconds since 1970.
inline int64_t Nanoseconds(const timespec& time) {
  return time.tv_sec * 1'000'000'000 + time.tv_nsec;
}

// The disk that the file's content takes, which for a sparse file is less than its size.
Bytes SizeOnDisk(const struct stat& info);

// Calls `visit` for each piece of the file from `offset` on that is no hole, in order.
absl::Status ForEachPiece(const Fd& file, Bytes offset, Bytes size, Bytes largest_piece,
                          absl::FunctionRef<absl::Status(Bytes offset, Bytes size)> visit);

absl::Status SetModifyTime(const Fd& file, int64_t time_ns);

// Makes `to` a reflink of `from`, or else a copy. Before that copy `may_copy` is asked once with
// its size, and then with 0 between pieces. Its error ends the copy.
absl::Status CopyContent(const Fd& from, const Fd& to,
                         absl::FunctionRef<absl::Status(Bytes)> may_copy);

// False too if either cannot be read.
bool HaveSameContent(const Path& a, const Path& b);

}  // namespace trainshed
