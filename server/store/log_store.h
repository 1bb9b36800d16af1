#pragma once

#include <string>
#include <string_view>

#include "absl/status/statusor.h"
#include "base/file.h"
#include "server/store/ids.h"

namespace trainshed::server {

// Workers' logs: one file each, in the format of base/log_frame.h. A log that was never written is
// empty. It keeps no state of its own, so it is thread-safe.
class LogStore {
 public:
  struct Extent {
    Bytes size = 0;
    // This much would survive a loss of power.
    Bytes synced = 0;
  };

  explicit LogStore(Path root) : root_(std::move(root)) {}

  // Ignores data that does not start at the log's end. After an error, part of it may be there.
  absl::StatusOr<Extent> Append(WorkerId worker, Bytes offset, std::string_view data) const;
  // Syncs all of it.
  absl::Status Seal(WorkerId worker) const;

  Bytes Size(WorkerId worker) const;
  absl::StatusOr<std::string> Read(WorkerId worker, Bytes offset, Bytes size) const;

 private:
  Path FileOf(WorkerId worker) const;

  Path root_;
};

}  // namespace trainshed::server
