#pragma once

#include <map>
#include <vector>

#include "base/process.h"

namespace trainshed::worker {

// Measures how much data a job's processes move, to and from disks and over TCP.
class TrafficMeter {
 public:
  // The bytes since the last call. It takes a millisecond or more.
  Bytes Sample(const std::vector<ProcessInfo>& processes);

 private:
  std::map<ProcessId, Bytes> by_process_;
  // The bytes that each socket has moved, by its inode.
  std::map<uint64_t, Bytes> by_socket_;
};

}  // namespace trainshed::worker
