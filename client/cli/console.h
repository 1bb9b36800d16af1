#pragma once

#include <unistd.h>

#include <atomic>
#include <string_view>

#include "absl/status/status.h"

namespace trainshed {

// Standard output and standard error, which a job's bytes share with Trainshed's own words.
// Thread-safe, and without a lock: a reader that stalls one stream must not hold up the other.
class Console {
 public:
  // Borrows the descriptors.
  explicit Console(int out = STDOUT_FILENO, int err = STDERR_FILENO);

  absl::Status WriteOut(std::string_view bytes);
  absl::Status WriteErr(std::string_view bytes);

  // Writes each line of `text` to standard error, made printable and behind "trainshed: ". It
  // starts on a fresh line, so an unfinished progress bar stays whole above it.
  void Say(std::string_view text);
  // Say() for one short, printable line, dropped if the reader has stalled. Safe in a signal
  // handler.
  void SayWithoutWaiting(std::string_view line);

  // The terminal has echoed a key, such as ^C.
  void NoteEcho();
  // The terminal is raw, so a new line does not start at the left by itself.
  void SetRaw(bool raw) { raw_ = raw; }

  // A write has failed because its reader is gone, as it is after `| head`.
  bool reader_gone() const { return reader_gone_; }

 private:
  absl::Status Write(int fd, std::string_view bytes);

  int out_;
  int err_;
  bool same_destination_;
  std::atomic<bool> mid_line_ = false;
  std::atomic<bool> raw_ = false;
  std::atomic<bool> reader_gone_ = false;
};

}  // namespace trainshed
