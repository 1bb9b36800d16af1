#include "server/jobs/log_tail.h"

#include <algorithm>
#include <ranges>
#include <utility>
#include <vector>

#include "base/log_frame.h"
#include "base/rpc/ranks.h"
#include "base/status_macros.h"

namespace trainshed::server {
namespace {

// It holds several frames wherever it starts.
constexpr Bytes kTailWindow = KiB(256);

// Counts lines from the end of the text, in pieces that come last first.
class LineCounter {
 public:
  explicit LineCounter(int64_t lines) : left_(lines) {}

  // Where in this piece the first of the wanted lines starts, if it does.
  std::optional<size_t> Feed(std::string_view piece) {
    if (left_ == 0) return piece.size();
    // The last line's own end is not the start of another.
    if (std::exchange(is_last_, false) && piece.ends_with('\n')) piece.remove_suffix(1);
    for (size_t end = 0; (end = piece.rfind('\n')) != std::string_view::npos;
         piece = piece.substr(0, end)) {
      if (--left_ == 0) return end + 1;
    }
    return std::nullopt;
  }

 private:
  int64_t left_;
  bool is_last_ = true;
};

}  // namespace

absl::StatusOr<v1::LogPosition> FindLogTail(const LogStore& logs, JobId id, const v1::Job& job,
                                            const v1::FindLogTailRequest& request) {
  if (request.lines() < 0) return absl::InvalidArgumentError("the number of lines is negative");
  RETURN_IF_ERROR(CheckRank(job, request.rank()));
  v1::LogPosition start;
  start.set_attempt(request.attempt());
  LineCounter counter(request.lines());
  for (const v1::Attempt& attempt : std::views::reverse(job.attempts())) {
    if (request.attempt() != 0 && attempt.number() != request.attempt()) continue;
    const auto counts = [&](LogStream stream) {
      if (stream == LogStream::kObserved && !attempt.progress().reported())
        stream = LogStream::kMetrics;
      return std::ranges::count(request.streams(), static_cast<int>(stream)) > 0;
    };
    const WorkerId worker{{id, attempt.number()}, request.rank()};
    for (Bytes end = logs.Size(worker); end > 0;) {
      const Bytes from = std::max<Bytes>(0, end - kTailWindow);
      ASSIGN_OR_RETURN(const std::string bytes, logs.Read(worker, from, end - from));
      std::vector<std::pair<Bytes, LogFrame>> frames;
      ScanFrames(bytes, from,
                 [&](Bytes offset, const LogFrame& frame) { frames.emplace_back(offset, frame); });
      for (const auto& [offset, frame] : std::views::reverse(frames)) {
        const std::optional<size_t> skip =
            counts(frame.stream) ? counter.Feed(frame.payload) : std::nullopt;
        if (!skip) continue;
        start.set_attempt(attempt.number());
        start.set_offset(offset);
        start.set_skip_bytes(static_cast<int>(*skip));
        return start;
      }
      end = frames.empty() ? from : frames.front().first;
    }
  }
  return start;
}

absl::StatusOr<std::string> ReadLastLines(const LogStore& logs, WorkerId worker, int lines) {
  const Bytes from = std::max<Bytes>(0, logs.Size(worker) - kTailWindow);
  ASSIGN_OR_RETURN(const std::string bytes, logs.Read(worker, from, kTailWindow));
  std::string text;
  ScanFrames(bytes, from, [&](Bytes /*offset*/, const LogFrame& frame) {
    if (frame.stream == LogStream::kStdout || frame.stream == LogStream::kStderr) {
      text += frame.payload;
    }
  });
  text.erase(0, LineCounter(lines).Feed(text).value_or(0));
  return text.empty() || text.ends_with('\n') ? text : text + "\n";
}

}  // namespace trainshed::server
