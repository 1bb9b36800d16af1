#include "client/cli/console.h"

#include <poll.h>
#include <sys/stat.h>

#include <array>
#include <string>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_replace.h"
#include "absl/strings/str_split.h"
#include "base/file.h"
#include "base/text.h"

namespace trainshed {
namespace {

constexpr std::string_view kPrefix = "trainshed: ";
constexpr size_t kMaxLineSize = 8000;

bool IsSameFile(int first, int second) {
  struct stat a{};
  struct stat b{};
  return fstat(first, &a) == 0 && fstat(second, &b) == 0 && a.st_dev == b.st_dev &&
         a.st_ino == b.st_ino;
}

int PollForWriting(int fd) {
  pollfd state{.fd = fd, .events = POLLOUT};
  return poll(&state, 1, 0) == 1 ? state.revents : 0;
}

}  // namespace

Console::Console(int out, int err)
    : out_(out), err_(err), same_destination_(IsSameFile(out, err)) {}

absl::Status Console::WriteOut(std::string_view bytes) { return Write(out_, bytes); }

absl::Status Console::WriteErr(std::string_view bytes) { return Write(err_, bytes); }

void Console::Say(std::string_view text) {
  std::string lines;
  for (const std::string_view line : absl::StrSplit(text, '\n', absl::SkipEmpty())) {
    absl::StrAppend(&lines, kPrefix, Printable(line, kMaxLineSize), "\n");
  }
  if (lines.empty()) return;
  if (mid_line_) lines.insert(0, "\n");
  if (raw_ && isatty(err_) == 1) absl::StrReplaceAll({{"\n", "\r\n"}}, &lines);
  // There is nowhere left to report that standard error has failed.
  WriteErr(lines).IgnoreError();
}

void Console::SayWithoutWaiting(std::string_view line) {
  std::array<char, 512> buffer{};
  size_t size = 0;
  const std::string_view line_end = "\n";
  for (const std::string_view piece :
       {line_end.substr(mid_line_ ? 0 : 1), kPrefix, line, line_end}) {
    size += piece.copy(buffer.data() + size, buffer.size() - size);
  }
  if (PollForWriting(err_) == POLLOUT && write(err_, buffer.data(), size) > 0) mid_line_ = false;
}

void Console::NoteEcho() {
  if (isatty(err_) == 1) mid_line_ = true;
}

absl::Status Console::Write(int fd, std::string_view bytes) {
  if (bytes.empty()) return absl::OkStatus();
  if (fd == err_ || same_destination_) mid_line_ = bytes.back() != '\n';
  absl::Status status = WriteAll(fd, bytes);
  if (!status.ok() && (PollForWriting(fd) & (POLLERR | POLLHUP)) != 0) reader_gone_ = true;
  return status;
}

}  // namespace trainshed
