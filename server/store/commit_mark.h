// How far the store has got, noted outside it.
//
// RocksDB takes a log or a manifest that has lost its end for one that a crash cut short, and opens
// without what was there. Only a witness can tell the two apart.
#pragma once

#include <cstdint>
#include <optional>

#include "base/file.h"

namespace trainshed::server {

// Neither figure ever falls in a store that is whole.
struct StoreProgress {
  // RocksDB's sequence number of the last commit.
  uint64_t sequence = 0;
  // The oldest write-ahead log that the manifest still needs.
  uint64_t first_log = 0;

  bool IsBehind(const StoreProgress& other) const {
    return sequence < other.sequence || first_log < other.first_log;
  }
};

// Nothing if the file is missing or torn.
std::optional<StoreProgress> ReadCommitMark(const Path& file);

// Thread-safe.
class CommitMark {
 public:
  explicit CommitMark(const Path& file);

  // Only for progress that is synced. The mark itself never is, and a failure to write it is
  // ignored: it may lag behind the store, but can never be ahead.
  void Note(const StoreProgress& progress) const;

 private:
  const Fd file_;
};

}  // namespace trainshed::server
