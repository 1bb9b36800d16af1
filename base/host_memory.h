// The machine's memory, as the kernel counts it.
#pragma once

#include "absl/status/statusor.h"
#include "base/file.h"
#include "base/units.h"

namespace trainshed {

absl::StatusOr<Bytes> TotalHostMemory();

// What programs could still be given without swapping. `proc` is for tests.
absl::StatusOr<Bytes> AvailableHostMemory(const Path& proc = "/proc");

}  // namespace trainshed
