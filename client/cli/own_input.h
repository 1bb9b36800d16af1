#pragma once

#include <optional>
#include <string>

#include "absl/status/statusor.h"
#include "base/doorbell.h"
#include "base/file.h"

namespace trainshed {

// This process's standard input, as a job is to get it. It is looked at without being taken, so
// that what the job never reads is still there for the next command. Not thread-safe.
class OwnInput {
 public:
  struct Piece {
    std::string data;
    bool is_last = false;
  };

  // False for /dev/null, and for a terminal.
  static bool IsPiped();

  // Waits for what follows the part that has been taken. Nothing if `bell` rings first.
  absl::StatusOr<std::optional<Piece>> Peek(const Doorbell& bell);
  // Takes all before `offset`, which must have been peeked at.
  void TakeUpTo(Bytes offset);
  Bytes taken() const { return taken_; }

 private:
  absl::StatusOr<std::string> Copy();

  Bytes taken_ = 0;
  // A device cannot be looked at, so this has been read from it already.
  std::string read_ahead_;
};

}  // namespace trainshed
