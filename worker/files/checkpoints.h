#pragma once

#include "absl/time/time.h"
#include "base/file.h"

namespace trainshed::worker {

// Whether the folder holds a finished file that is no log. `folder` may be one file.
bool HasCheckpoint(const Path& folder);

// When a file in it was last written, even one that is not finished. Logs do not count.
absl::Time LastCheckpointWrite(const Path& folder);

}  // namespace trainshed::worker
