#include "server/web/log_window.h"

#include <algorithm>

#include "base/status_macros.h"

namespace trainshed::server::web {
namespace {

// It holds a whole frame wherever it starts.
constexpr Bytes kReadSize = 2 * (kFrameHeaderSize + kMaxFramePayload);
// Metrics may be few and far between, so a request looks through much more than it returns.
constexpr Bytes kMetricsSearch = MiB(32);
constexpr Bytes kMetricsReturned = MiB(1);

// Adds the whole frames of `bytes`, which were read at the window's end. Returns where the first
// of them starts.
Bytes Extend(LogWindow& window, std::string_view bytes, LogPart part) {
  const Bytes origin = window.end;
  std::optional<Bytes> first;
  window.end = ScanFrames(bytes, origin, [&](Bytes offset, const LogFrame& frame) {
    first = first.value_or(offset);
    const LogPart its = frame.stream == LogStream::kMetrics    ? LogPart::kMetrics
                        : frame.stream == LogStream::kObserved ? LogPart::kObserved
                                                               : LogPart::kText;
    if (its != part) return;
    if (window.chunks.empty() || window.chunks.back().stream != frame.stream) {
      window.chunks.push_back({.stream = frame.stream});
    }
    window.chunks.back().data.append(frame.payload);
  });
  return first.value_or(origin);
}

}  // namespace

absl::StatusOr<LogWindow> ReadLogFrom(const LogStore& logs, WorkerId worker, Bytes start,
                                      LogPart part) {
  LogWindow window{.start = start, .end = start, .size = logs.Size(worker)};
  while (true) {
    const Bytes before = window.end;
    ASSIGN_OR_RETURN(const std::string bytes, logs.Read(worker, before, kReadSize));
    Extend(window, bytes, part);
    if (part == LogPart::kText || window.end == before || window.end - start >= kMetricsSearch ||
        (!window.chunks.empty() && std::ssize(window.chunks[0].data) >= kMetricsReturned)) {
      return window;
    }
  }
}

absl::StatusOr<LogWindow> ReadLogUpTo(const LogStore& logs, WorkerId worker, Bytes end) {
  LogWindow window{.size = logs.Size(worker)};
  end = std::min(end, window.size);
  window.end = std::max<Bytes>(0, end - kReadSize);
  ASSIGN_OR_RETURN(const std::string bytes, logs.Read(worker, window.end, end - window.end));
  window.start = Extend(window, bytes, LogPart::kText);
  return window;
}

}  // namespace trainshed::server::web
