#pragma once

#include <utility>

#include "absl/status/statusor.h"
#include "base/cache_layout.h"
#include "base/file.h"
#include "worker/files/chore.h"

namespace trainshed::worker {

// A folder of the owner's cache, which is not removed to make room while this object lives. Every
// wait in here ends with CANCELLED when `chore` must end.
class CacheEntry {
 public:
  // The folder need not exist.
  static absl::StatusOr<CacheEntry> Hold(const Path& folder, Chore& chore);

  const Path& folder() const { return folder_; }

  // Waits until no other worker is filling the folder, and keeps them out while the result lives.
  absl::StatusOr<Fd> LockToFill(Chore& chore) const;

 private:
  CacheEntry(Path folder, Fd lock) : folder_(std::move(folder)), lock_(std::move(lock)) {}

  Path folder_;
  Fd lock_;
};

// Removes what nobody holds until the cache takes at most `limit`: uv's downloads, and then what
// was last used longest ago. Returns what it takes then.
absl::StatusOr<Bytes> TrimCache(const CacheLayout& cache, Bytes limit, Chore& chore);

}  // namespace trainshed::worker
