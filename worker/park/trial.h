// Shows whether parking works with this driver, on this GPU and under the guard.
#pragma once

#include <string>

#include "absl/status/status.h"
#include "base/file.h"

namespace trainshed::park {

// The argument with which the trial starts this program again, as the process to be parked.
inline constexpr char kSubject[] = "subject";

// The guard's files go in `folder`.
absl::Status RunTrial(const std::string& gpu, const Path& folder);

// Fills GPU memory, prints a line, waits for a byte of input, and checks that memory.
absl::Status BeSubject();

}  // namespace trainshed::park
