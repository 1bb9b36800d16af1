// Which changes in a job's usage the server should hear of at once.
#pragma once

#include "base/units.h"
#include "trainshed/v1/worker_service.pb.h"

namespace trainshed::worker {

// Whether both wait for the same memory, or for none.
bool SameRequests(const v1::AttendRequest& a, const v1::AttendRequest& b);

// `told` is what the server last heard at once, and `budget` is that of host memory.
bool IsNews(const v1::AttendRequest& usage, const v1::AttendRequest& told, Bytes budget);

}  // namespace trainshed::worker
