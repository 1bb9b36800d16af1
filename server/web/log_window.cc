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

bool IsStream(char byte) {
  return byte >= static_cast<char>(LogStream::kStdout) &&
         byte <= static_cast<char>(LogStream::kMetrics);
}

// Adds the whole frames of `bytes`, which were read at the window's end. Returns where the first
// of them starts.
Bytes Extend(LogWindow& window, std::string_view bytes, LogPart part) {
  const Bytes origin = window.end;
  std::optional<Bytes> first;
  for (Bytes at = 0; at + kFrameHeaderSize <= std::ssize(bytes); window.end = origin + at) {
    // A header holds a check of its own offset, which is how one is found amid other bytes.
    const absl::StatusOr<std::optional<LogFrame>> frame =
        IsStream(bytes[at]) ? DecodeFrame(bytes.substr(at), origin + at)
                            : absl::OutOfRangeError("");
    if (!frame.ok()) {
      ++at;
      continue;
    }
    const std::optional<LogFrame>& whole = *frame;
    if (!whole) break;
    first = first.value_or(origin + at);
    at += whole->size();
    if ((whole->stream == LogStream::kMetrics) != (part == LogPart::kMetrics)) continue;
    if (window.chunks.empty() || window.chunks.back().stream != whole->stream) {
      window.chunks.push_back({.stream = whole->stream});
    }
    window.chunks.back().data.append(whole->payload);
  }
  return first.value_or(origin);
}

}  // namespace

absl::StatusOr<LogWindow> ReadLogFrom(const LogStore& logs, AttemptId attempt, Bytes start,
                                      LogPart part) {
  LogWindow window{.start = start, .end = start, .size = logs.Size({attempt})};
  while (true) {
    const Bytes before = window.end;
    ASSIGN_OR_RETURN(const std::string bytes, logs.Read({attempt}, before, kReadSize));
    Extend(window, bytes, part);
    if (part == LogPart::kText || window.end == before || window.end - start >= kMetricsSearch ||
        (!window.chunks.empty() && std::ssize(window.chunks[0].data) >= kMetricsReturned)) {
      return window;
    }
  }
}

absl::StatusOr<LogWindow> ReadLogUpTo(const LogStore& logs, AttemptId attempt, Bytes end) {
  LogWindow window{.size = logs.Size({attempt})};
  end = std::min(end, window.size);
  window.end = std::max<Bytes>(0, end - kReadSize);
  ASSIGN_OR_RETURN(const std::string bytes, logs.Read({attempt}, window.end, end - window.end));
  window.start = Extend(window, bytes, LogPart::kText);
  return window;
}

}  // namespace trainshed::server::web
