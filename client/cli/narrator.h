#pragma once

#include <string>

#include "absl/status/status.h"
#include "client/cli/console.h"
#include "trainshed/v1/job_service.pb.h"

namespace trainshed {

// Shows a followed job: its output byte for byte, and between the right bytes what it waits for
// and why each attempt failed. Of a job that starts at once and succeeds it says nothing.
class Narrator {
 public:
  // `console` must outlive this object. `only_attempt` is 0 when the whole job is followed.
  explicit Narrator(Console* console, int only_attempt = 0)
      : console_(*console), only_attempt_(only_attempt) {}

  void SkipAttemptsBelow(int number) { reported_attempts_ = number > 0 ? number - 1 : 0; }

  // Fails if the job's output cannot be written.
  absl::Status Show(const v1::FollowJobResponse& response);
  // Called once the stream has ended: says how the job ended, if it has and did not succeed.
  void Finish();

 private:
  void ReportAttemptsBelow(int number);
  void ReportWaiting();

  Console& console_;
  int only_attempt_;
  v1::Job job_;
  int reported_attempts_ = 0;
  // The wait reason last shown, less its numbers. Empty once the wait is over.
  std::string shown_wait_;
};

// "job 7 failed: ...", for a job that has ended.
std::string DescribeEnding(const v1::Job& job);

}  // namespace trainshed
