#pragma once

#include <algorithm>
#include <string>
#include <utility>
#include <vector>

#include "base/status_macros.h"
#include "server/store/blob_store.h"

namespace trainshed::server {

// The blobs of the manifests that workers last asked about. A worker reads them one call at a time,
// and a large manifest must not be parsed for each. Thread-safe.
class ManifestIndex {
 public:
  // Whether `digest` is that of the manifest, or of a file in it.
  absl::StatusOr<bool> Holds(const BlobStore& blobs, const BlobId& id, const std::string& digest) {
    if (id.digest.empty()) return false;
    const absl::MutexLock lock(mutex_);
    auto found = std::ranges::find(recent_, id, &Entry::first);
    if (found == recent_.end()) {
      ASSIGN_OR_RETURN(const v1::Manifest manifest, blobs.ReadManifest(id));
      if (recent_.size() == kSize) recent_.pop_back();
      found = recent_.emplace(recent_.begin(), id, Digests{id.digest});
      for (const v1::ManifestEntry& entry : manifest.entries())
        found->second.insert(entry.digest());
    }
    return found->second.contains(digest);
  }

 private:
  static constexpr size_t kSize = 4;
  using Digests = absl::flat_hash_set<std::string>;
  using Entry = std::pair<BlobId, Digests>;

  absl::Mutex mutex_;
  std::vector<Entry> recent_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace trainshed::server
