#pragma once

#include <string>

#include "absl/container/flat_hash_map.h"
#include "base/process.h"
#include "base/status_macros.h"
#include "server/store/blob_store.h"

namespace trainshed::server {

// The blobs of the manifests that workers are unpacking. A worker reads them one call at a time,
// and a manifest must not be parsed for each, however many are under way. Thread-safe.
class ManifestIndex {
 public:
  // Whether `digest` is that of the manifest, or of a file in it.
  absl::StatusOr<bool> Holds(const BlobStore& blobs, const BlobId& id, const std::string& digest) {
    if (id.digest.empty()) return false;
    const absl::MutexLock lock(mutex_);
    const absl::Time now = MonotonicNow();
    auto found = in_use_.find(id);
    if (found == in_use_.end()) {
      absl::erase_if(in_use_, [&](const auto& pair) { return now - pair.second.asked > kKeepFor; });
      ASSIGN_OR_RETURN(const v1::Manifest manifest, blobs.ReadManifest(id));
      found = in_use_.emplace(id, Entry{{id.digest}}).first;
      for (const v1::ManifestEntry& entry : manifest.entries()) {
        found->second.digests.insert(entry.digest());
      }
    }
    found->second.asked = now;
    return found->second.digests.contains(digest);
  }

 private:
  // A worker that is silent for longer is copying a file that dwarfs one more parse, or is done.
  static constexpr absl::Duration kKeepFor = absl::Seconds(5);

  struct Entry {
    absl::flat_hash_set<std::string> digests;
    absl::Time asked;
  };

  absl::Mutex mutex_;
  absl::flat_hash_map<BlobId, Entry> in_use_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace trainshed::server
