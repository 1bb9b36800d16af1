#include "client/cli/narrator.h"

#include "absl/strings/ascii.h"
#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "base/status_macros.h"
#include "client/cli/format.h"
#include "client/job_state.h"

namespace trainshed {
namespace {

// Free memory changes all the time, and a reason is not worth repeating for that alone.
std::string WithoutNumbers(std::string text) {
  std::erase_if(text, [](char c) { return absl::ascii_isdigit(c) || c == '.'; });
  return text;
}

std::string Outcome(const v1::Job& job) {
  const char* verb = job.state() == v1::JOB_STATE_SUCCEEDED   ? " succeeded"
                     : job.state() == v1::JOB_STATE_CANCELLED ? " was cancelled"
                                                              : " failed";
  return absl::StrCat("job ", job.id(), verb);
}

}  // namespace

absl::Status Narrator::Show(const v1::FollowJobResponse& response) {
  if (response.has_job()) job_ = response.job();
  const v1::LogPosition& next = response.next();
  // At the very start of an attempt's log, the chunks can only be the end of an earlier one.
  ReportAttemptsBelow(next.offset() > 0 ? next.attempt() : next.attempt() - 1);
  const bool waiting = !job_.wait_reason().empty();
  if (!waiting) ReportWaiting();
  for (const v1::LogChunk& chunk : response.chunks()) {
    if (chunk.stream() == v1::LOG_STREAM_NOTICE) {
      console_.Say(chunk.data());
    } else if (chunk.stream() == v1::LOG_STREAM_STDERR) {
      RETURN_IF_ERROR(console_.WriteErr(chunk.data()));
    } else {
      RETURN_IF_ERROR(console_.WriteOut(chunk.data()));
    }
  }
  ReportAttemptsBelow(next.attempt());
  if (waiting) ReportWaiting();
  return absl::OkStatus();
}

void Narrator::Finish() {
  ReportAttemptsBelow(job_.attempts_size() + 1);
  if (only_attempt_ != 0 || !HasEnded(job_) || job_.state() == v1::JOB_STATE_SUCCEEDED) return;
  const v1::Attempt* last = job_.attempts().empty() ? nullptr : &*job_.attempts().rbegin();
  const bool explained =
      last != nullptr && !last->summary().empty() &&
      absl::StrContains(job_.summary(), last->summary().substr(0, last->summary().size() - 1));
  if (!explained) console_.Say(DescribeEnding(job_));
}

void Narrator::ReportAttemptsBelow(int number) {
  while (reported_attempts_ + 1 < number && reported_attempts_ < job_.attempts_size()) {
    const v1::Attempt& attempt = job_.attempts(reported_attempts_);
    if (!attempt.has_end_time()) return;
    ++reported_attempts_;
    if (attempt.cause() == v1::CAUSE_NONE) continue;
    if (only_attempt_ != 0 && attempt.number() != only_attempt_) continue;
    console_.Say(absl::StrCat("job ", job_.id(), ", attempt ", attempt.number(), ": ",
                              CauseWord(attempt.cause()), ": ", attempt.summary(), "\n",
                              attempt.advice(), "\n", attempt.recovery()));
  }
}

void Narrator::ReportWaiting() {
  if (job_.wait_reason().empty()) {
    // An attempt that fails while it is prepared goes straight on to delivering.
    if (!shown_wait_.empty() && job_.state() == v1::JOB_STATE_RUNNING &&
        job_.attempts().rbegin()->phase() != v1::PHASE_DELIVERING) {
      console_.Say(absl::StrCat("job ", job_.id(), ": running"));
    }
    shown_wait_.clear();
    return;
  }
  // The wait comes after every ended attempt, whose output may still be on its way.
  const bool queued = job_.state() == v1::JOB_STATE_QUEUED;
  if (reported_attempts_ < job_.attempts_size() - (queued ? 0 : 1)) return;
  std::string gist = WithoutNumbers(job_.wait_reason());
  if (gist == shown_wait_) return;
  shown_wait_ = std::move(gist);
  console_.Say(absl::StrCat("job ", job_.id(), ": ", job_.wait_reason()));
}

std::string DescribeEnding(const v1::Job& job) {
  return absl::StrCat(Outcome(job), job.summary().empty() ? "" : ": ", job.summary());
}

}  // namespace trainshed
