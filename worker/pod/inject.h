#pragma once

#include "absl/status/status.h"
#include "base/file.h"

namespace trainshed::worker {

// These are far larger than the rest, so they go along only on request.
struct Extras {
  bool trainer = false;
  bool uv = false;
};

// Copies the running worker to `tree`, with the guard and the installed libraries that it needs, so
// that it runs in any image that has glibc.
absl::Status Inject(const Path& tree, Extras extras);

}  // namespace trainshed::worker
