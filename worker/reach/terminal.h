#pragma once

#include <string_view>
#include <utility>

#include "absl/status/statusor.h"
#include "base/file.h"
#include "trainshed/v1/spec.pb.h"

namespace trainshed::worker {

// A pseudo-terminal. Thread-safe.
class Terminal {
 public:
  static absl::StatusOr<Terminal> Open(const v1::TerminalSize& size);

  // What a command runs on.
  int device() const { return device_.get(); }
  // A new descriptor that gives what the command writes. It does not block.
  Fd OpenScreen() const;

  void Resize(const v1::TerminalSize& size) const;
  // Keys that the command leaves no room for within a few seconds are dropped.
  void Type(std::string_view keys) const;

 private:
  Terminal(Fd master, Fd device) : master_(std::move(master)), device_(std::move(device)) {}

  Fd master_;
  Fd device_;
};

}  // namespace trainshed::worker
