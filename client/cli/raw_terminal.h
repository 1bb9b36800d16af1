#pragma once

#include "absl/status/statusor.h"
#include "base/doorbell.h"
#include "client/cli/console.h"
#include "trainshed/v1/spec.pb.h"

namespace trainshed {

// The size of the terminal on standard input. An error that names -t if there is none.
absl::StatusOr<v1::TerminalSize> SizeOfOwnTerminal();

// While this lives, the terminal on standard input passes on every key as it is, Ctrl-C too. At
// most one may exist at a time.
class RawTerminal {
 public:
  // Both must outlive this object. `resized` is rung when the window's size changes.
  RawTerminal(Console* console, const Doorbell* resized);
  RawTerminal(const RawTerminal&) = delete;
  RawTerminal& operator=(const RawTerminal&) = delete;
  ~RawTerminal();

 private:
  Console& console_;
};

}  // namespace trainshed
