#include "server/jobs/log_cursor.h"

#include <algorithm>

#include "absl/strings/str_cat.h"
#include "base/log_frame.h"
#include "base/rpc/ranks.h"
#include "base/status_macros.h"
#include "server/jobs/log_tail.h"
#include "server/store/store.h"

namespace trainshed::server {
namespace {

constexpr Bytes kReadSize = KiB(256);
// Enough for a traceback or a dump of stacks, and a launcher's report below it.
constexpr int kLinesOfFailedRank = 150;

static_assert(static_cast<int>(LogStream::kObserved) == v1::LOG_STREAM_OBSERVED);

}  // namespace

LogCursor::LogCursor(const LogStore* logs, JobId job, const v1::FollowJobRequest& request)
    : logs_(logs),
      request_(request),
      attempt_{job, request.start().attempt() == 0 ? 1 : request.start().attempt()},
      offset_(request.start().offset()),
      offset_in_doubt_(offset_ != 0),
      skip_(std::max(request.start().skip_bytes(), 0)) {}

absl::StatusOr<std::optional<v1::FollowJobResponse>> LogCursor::Next(v1::Job job) {
  const int attempts = job.attempts_size();
  RETURN_IF_ERROR(CheckRank(job, request_.rank()));
  if (attempt_.number < 1 || offset_ < 0 || (offset_in_doubt_ && offset_ > logs_->Size(worker()))) {
    return absl::OutOfRangeError(
        absl::StrCat("attempt ", attempt_.number, " has no log at offset ", offset_));
  }
  if (request_.snapshot() && !snapshot_end_) {
    snapshot_end_ = {attempts, logs_->Size({{attempt_.job, attempts}, request_.rank()})};
  }

  v1::FollowJobResponse response;
  bool advanced = false;
  bool attempt_finished = false;
  while (attempt_.number <= attempts && !(attempt_finished && request_.single_attempt())) {
    const bool ended = job.attempts(attempt_.number - 1).has_end_time();
    // An ended attempt's log has nothing past that end, but for the lines of its failed rank.
    if (snapshot_end_ && (attempt_.number > snapshot_end_->first ||
                          (!ended && std::pair(attempt_.number, offset_) >= *snapshot_end_))) {
      break;
    }
    observed_for_metrics_ = !job.attempts(attempt_.number - 1).progress().reported();
    ASSIGN_OR_RETURN(advanced, ReadChunks(ended, response));
    if (advanced || !ended) break;
    RETURN_IF_ERROR(AddFailedRank(job, response));
    attempt_finished = true;
    ++attempt_.number;
    offset_ = 0;
    offset_in_doubt_ = false;
    advanced = !response.chunks().empty();
    if (advanced) break;
  }
  done_ = (attempt_finished && request_.single_attempt()) ||
          (!advanced && (HasEnded(job) || request_.snapshot()));

  if (std::string bytes = job.SerializeAsString(); bytes != last_job_sent_) {
    last_job_sent_ = std::move(bytes);
    *response.mutable_job() = std::move(job);
  }
  if (!advanced && !attempt_finished && !response.has_job()) return std::nullopt;
  response.mutable_next()->set_attempt(attempt_.number);
  response.mutable_next()->set_offset(offset_);
  response.mutable_next()->set_skip_bytes(skip_);
  return response;
}

absl::StatusOr<bool> LogCursor::ReadChunks(bool attempt_ended, v1::FollowJobResponse& response) {
  if (request_.streams().empty()) return false;
  ASSIGN_OR_RETURN(const std::string bytes, logs_->Read(worker(), offset_, kReadSize));
  const Bytes start = offset_;
  while (true) {
    const auto frame = DecodeFrame(std::string_view(bytes).substr(offset_ - start), offset_);
    if (!frame.ok() && offset_in_doubt_) return frame.status();
    if (!frame.ok() && attempt_ended) {
      // What was not yet synced when the power failed can read back as zeros.
      Add(v1::LOG_STREAM_NOTICE, "The rest of this attempt's log is damaged.\n", response);
      offset_ = logs_->Size(worker());
    }
    const std::optional<LogFrame> whole = frame.value_or(std::nullopt);
    if (!whole) return offset_ > start;
    const size_t skipped = std::min<size_t>(std::exchange(skip_, 0), whole->payload.size());
    Add(static_cast<v1::LogStream>(whole->stream), whole->payload.substr(skipped), response);
    offset_ += whole->size();
    offset_in_doubt_ = false;
  }
}

absl::Status LogCursor::AddFailedRank(const v1::Job& job, v1::FollowJobResponse& response) const {
  const int rank = job.attempts(attempt_.number - 1).failed_rank();
  if (rank == 0 || request_.has_rank()) return absl::OkStatus();
  ASSIGN_OR_RETURN(const std::string lines,
                   ReadLastLines(*logs_, {attempt_, rank}, kLinesOfFailedRank));
  if (lines.empty()) return absl::OkStatus();
  Add(v1::LOG_STREAM_NOTICE,
      absl::StrCat("The last lines of rank ", rank,
                   " follow; for all of them: trainshed logs --rank ", rank, " ", job.id(), "\n"),
      response);
  Add(v1::LOG_STREAM_STDERR, lines, response);
  return absl::OkStatus();
}

void LogCursor::Add(v1::LogStream stream, std::string_view data,
                    v1::FollowJobResponse& response) const {
  const auto is_wanted = [&] { return std::ranges::count(request_.streams(), stream) > 0; };
  if (stream == v1::LOG_STREAM_OBSERVED && observed_for_metrics_ && !is_wanted())
    stream = v1::LOG_STREAM_METRICS;
  if (!is_wanted()) return;
  auto& chunks = *response.mutable_chunks();
  if (chunks.empty() || chunks.rbegin()->stream() != stream) chunks.Add()->set_stream(stream);
  chunks.rbegin()->mutable_data()->append(data);
}

}  // namespace trainshed::server
