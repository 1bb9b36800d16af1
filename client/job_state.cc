#include "client/job_state.h"

#include <csignal>

namespace trainshed {

bool HasEnded(const v1::Job& job) {
  return job.state() == v1::JOB_STATE_SUCCEEDED || job.state() == v1::JOB_STATE_FAILED ||
         job.state() == v1::JOB_STATE_CANCELLED;
}

std::vector<std::string> WarningsOf(const v1::Job& job) {
  if (job.attempts().empty()) return {};
  const auto& warnings = job.attempts().rbegin()->warnings();
  return {warnings.begin(), warnings.end()};
}

int ExitStatusOf(const v1::Job& job) {
  constexpr int kTerminated = 128 + SIGTERM;
  if (job.state() == v1::JOB_STATE_SUCCEEDED) return 0;
  const bool cancelled = job.state() == v1::JOB_STATE_CANCELLED;
  if (job.attempts().empty()) return cancelled ? kTerminated : 1;
  const v1::Attempt& last = *job.attempts().rbegin();
  // Cancelled while it waited for a retry: the earlier crash is not how the job ended.
  if (cancelled && last.cause() != v1::CAUSE_CANCELLED) return kTerminated;
  if (last.signal() != 0) return 128 + last.signal();
  if (last.exit_code() != 0) return last.exit_code();
  return cancelled || last.cause() == v1::CAUSE_TIMEOUT ? kTerminated : 1;
}

}  // namespace trainshed
