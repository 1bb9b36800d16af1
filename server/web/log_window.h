// Reads pieces of a worker's log from any place in it, so that a page need not start at the top.
#pragma once

#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "base/log_frame.h"
#include "server/store/log_store.h"

namespace trainshed::server::web {

struct LogWindow {
  struct Chunk {
    LogStream stream;
    std::string data;
  };

  // Both are places between frames, so neighbouring windows neither repeat nor lose a byte.
  Bytes start = 0;
  Bytes end = 0;
  // The size of the whole log, and not of the window.
  Bytes size = 0;
  std::vector<Chunk> chunks;
};

// Output and notices, or else one of the two streams of metrics.
enum class LogPart { kText, kMetrics, kObserved };

// Each reads a bounded amount, and passes over what is damaged.
absl::StatusOr<LogWindow> ReadLogFrom(const LogStore& logs, WorkerId worker, Bytes start,
                                      LogPart part);
// Text. An `end` past the log's size means its end.
absl::StatusOr<LogWindow> ReadLogUpTo(const LogStore& logs, WorkerId worker, Bytes end);

}  // namespace trainshed::server::web
