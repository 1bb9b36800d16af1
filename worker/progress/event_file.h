#pragma once

#include <cstdint>
#include <string_view>
#include <utility>

#include "absl/functional/function_ref.h"
#include "base/file.h"

namespace trainshed::worker {

// Follows a TensorBoard event file as it grows. Nothing in the file is trusted. Not thread-safe.
class EventFile {
 public:
  using Sink = absl::FunctionRef<void(int64_t step, std::string_view tag, double value)>;

  explicit EventFile(Path path) : path_(std::move(path)) {}

  const Path& path() const { return path_; }

  // Passes on the scalars of each new record that is whole. It reads a bounded amount, and returns
  // whether there may be more.
  bool Poll(Sink sink);

 private:
  Path path_;
  Bytes offset_ = 0;
};

}  // namespace trainshed::worker
