#pragma once

#include <string>

#include "absl/status/statusor.h"
#include "base/rpc/file_client.h"
#include "worker/cache/cache_entry.h"

namespace trainshed::worker {

struct SharedResults {
  CacheEntry entry;
  int64_t file_count = 0;
  // This call has added to the cache.
  bool copied = false;
};

// Makes sure that the cache holds a read-only copy of the results of `job`, which all their readers
// share. Only what is missing or has been changed is copied.
absl::StatusOr<SharedResults> ShareResults(const std::string& job, const CacheLayout& cache,
                                           const FileClient& files, Chore& chore);

}  // namespace trainshed::worker
