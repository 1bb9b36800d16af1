#include "client/cli/own_input.h"

#include <fcntl.h>
#include <sys/ioctl.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <array>

#include "base/status_macros.h"

namespace trainshed {
namespace {

// The job gets one piece for each round trip.
constexpr Bytes kInputPiece = MiB(1);

struct stat InspectInput() {
  struct stat info{};
  fstat(STDIN_FILENO, &info);
  return info;
}

}  // namespace

bool OwnInput::IsPiped() {
  const struct stat info = InspectInput();
  struct stat null{};
  const bool is_null =
      S_ISCHR(info.st_mode) && stat("/dev/null", &null) == 0 && info.st_rdev == null.st_rdev;
  // nohup leaves an input that can only be written to.
  return !is_null && !S_ISDIR(info.st_mode) && isatty(STDIN_FILENO) == 0 &&
         (fcntl(STDIN_FILENO, F_GETFL) & O_ACCMODE) != O_WRONLY;
}

absl::StatusOr<std::optional<OwnInput::Piece>> OwnInput::Peek(const Doorbell& bell) {
  if (!read_ahead_.empty()) return Piece{read_ahead_};
  std::array<pollfd, 1> input = {{{.fd = STDIN_FILENO, .events = POLLIN}}};
  bell.Wait(absl::InfiniteDuration(), absl::MakeSpan(input));
  if (input[0].revents == 0) return std::nullopt;
  ASSIGN_OR_RETURN(std::string data, Copy());
  // Saying so now lets the job finish even if this client is gone by then.
  int available = 0;
  const bool has_no_writer = S_ISREG(InspectInput().st_mode) || (input[0].revents & POLLHUP) != 0;
  const bool is_last =
      data.empty() || (has_no_writer && ioctl(STDIN_FILENO, FIONREAD, &available) == 0 &&
                       available == std::ssize(data) && available < kInputPiece);
  return Piece{std::move(data), is_last};
}

absl::StatusOr<std::string> OwnInput::Copy() {
  const mode_t kind = InspectInput().st_mode;
  std::string data(kInputPiece, '\0');
  ssize_t size = 0;
  if (S_ISFIFO(kind)) {
    ASSIGN_OR_RETURN(const Pipe copy, MakePipe());
    // Larger pipes only make it faster, so a refusal does no harm.
    for (const int pipe : {copy.writer.get(), STDIN_FILENO}) {
      if (taken_ >= kInputPiece) fcntl(pipe, F_SETPIPE_SZ, kInputPiece);
    }
    size = TEMP_FAILURE_RETRY(tee(STDIN_FILENO, copy.writer.get(), data.size(), 0));
    if (size > 0) size = read(copy.reader.get(), data.data(), size);
  } else if (S_ISREG(kind)) {
    size = pread(STDIN_FILENO, data.data(), data.size(), lseek(STDIN_FILENO, 0, SEEK_CUR));
  } else if (S_ISSOCK(kind)) {
    size = recv(STDIN_FILENO, data.data(), data.size(), MSG_PEEK);
  } else if (size = read(STDIN_FILENO, data.data(), data.size()); size > 0) {
    read_ahead_ = data.substr(0, size);
  }
  if (size < 0) return ErrnoError("read", "standard input");
  data.resize(size);
  return data;
}

void OwnInput::TakeUpTo(Bytes offset) {
  Bytes count = std::clamp<Bytes>(offset - taken_, 0, kInputPiece);
  taken_ += count;
  if (!read_ahead_.empty()) {
    read_ahead_.erase(0, count);
    return;
  }
  std::string unwanted(count, '\0');
  // Another reader of the same pipe may have been first.
  for (pollfd input{.fd = STDIN_FILENO, .events = POLLIN}; count > 0 && poll(&input, 1, 0) > 0;) {
    const ssize_t size = read(STDIN_FILENO, unwanted.data(), count);
    if (size <= 0) return;
    count -= size;
  }
}

}  // namespace trainshed
