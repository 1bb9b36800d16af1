#pragma once

#include "absl/status/status.h"
#include "trainshed/v1/worker_service.pb.h"

namespace trainshed::worker {

// Posts the assignment's notification, unless another process has, and notes the outcome in the
// owner's cache. An error means that not even that could be done.
absl::Status Notify(const v1::Assignment& assignment);

}  // namespace trainshed::worker
