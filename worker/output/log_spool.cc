#include "worker/output/log_spool.h"

#include <fcntl.h>

#include <algorithm>

#include "absl/strings/str_cat.h"
#include "base/process.h"
#include "base/status_macros.h"

namespace trainshed::worker {
namespace {

constexpr Bytes kMostOverflow = MiB(16);
// Less than this is left for the server, which may have freed it to record how jobs end.
constexpr Bytes kSpaceToResume = MiB(64);

}  // namespace

absl::StatusOr<std::unique_ptr<LogSpool>> LogSpool::Open(const Path& path, Bytes stored) {
  ASSIGN_OR_RETURN(Fd file, OpenFile(path, O_RDWR | O_CREAT));
  ASSIGN_OR_RETURN(const Bytes size, FileSize(file));
  return std::unique_ptr<LogSpool>(new LogSpool(path, std::move(file), size == 0 ? stored : size));
}

void LogSpool::Append(LogStream stream, std::string_view data) {
  const absl::MutexLock lock(mutex_);
  while (!data.empty()) {
    const std::string_view payload = data.substr(0, kMaxFramePayload);
    data.remove_prefix(payload.size());
    const std::string frame = EncodeFrame({stream, payload}, Size());
    if (overflow_.empty() && WriteAt(file_, file_size_, frame).ok()) {
      file_size_ += std::ssize(frame);
    } else {
      overflow_ += frame;
    }
  }
}

void LogSpool::Notice(std::string_view sentence) {
  Append(LogStream::kNotice, absl::StrCat(sentence, "\n"));
}

bool LogSpool::IsBackedUp() {
  const absl::MutexLock lock(mutex_);
  if (overflow_.empty()) return false;
  std::error_code error;
  if (std::filesystem::space(path_, error).available >= kSpaceToResume && !error &&
      WriteAt(file_, file_size_, overflow_).ok()) {
    file_size_ += std::ssize(std::exchange(overflow_, {}));
  }
  return std::ssize(overflow_) >= kMostOverflow;
}

void LogSpool::Close() {
  const absl::MutexLock lock(mutex_);
  closed_ = true;
}

absl::StatusOr<LogSpool::Piece> LogSpool::Read(Bytes offset, Bytes size, absl::Time linger_until) {
  Piece piece;
  {
    const absl::MutexLock lock(mutex_);
    Bytes wanted = 1;
    const auto arrived = [&]() ABSL_SHARED_LOCKS_REQUIRED(mutex_) {
      return closed_ || Size() - offset >= wanted;
    };
    mutex_.Await(absl::Condition(&arrived));
    wanted = size;
    mutex_.AwaitWithTimeout(absl::Condition(&arrived), linger_until - MonotonicNow());
    piece.closed = closed_;
    if (offset >= file_size_) {
      piece.data = overflow_.substr(std::min(offset, Size()) - file_size_, size);
      return piece;
    }
    size = std::min(size, file_size_ - offset);
  }
  ASSIGN_OR_RETURN(piece.data, ReadAt(file_, offset, size));
  piece.data.resize(size);  // What went from memory straight to the server is a hole in the file.
  return piece;
}

void LogSpool::Release(Bytes stored, Bytes synced) {
  const absl::MutexLock lock(mutex_);
  if (const Bytes sent = std::min(stored, Size()) - file_size_; sent > 0) {
    overflow_.erase(0, sent);
    file_size_ += sent;
  }
  if (synced > released_) {
    // Where holes cannot be made, the space comes back when the attempt ends.
    fallocate(file_.get(), FALLOC_FL_PUNCH_HOLE | FALLOC_FL_KEEP_SIZE, released_,
              synced - released_);
    released_ = synced;
  }
}

Bytes LogSpool::size() const {
  const absl::MutexLock lock(mutex_);
  return Size();
}

bool LogSpool::IsOnDisk() const {
  const absl::MutexLock lock(mutex_);
  return overflow_.empty();
}

}  // namespace trainshed::worker
