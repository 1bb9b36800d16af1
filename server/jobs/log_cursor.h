#pragma once

#include <optional>
#include <string>

#include "absl/status/statusor.h"
#include "server/store/log_store.h"
#include "trainshed/v1/job_service.pb.h"

namespace trainshed::server {

// One follower's place in a job's log and changes. It holds no output, so a slow follower costs
// nothing. Not thread-safe.
class LogCursor {
 public:
  // `logs` must outlive this object.
  LogCursor(const LogStore* logs, JobId job, const v1::FollowJobRequest& request);

  // What to send next, if anything. `job` is the job as it is now: it is read before the log is, so
  // that an attempt that it shows as ended has its whole log.
  absl::StatusOr<std::optional<v1::FollowJobResponse>> Next(v1::Job job);

  // Nothing more will ever be sent.
  bool done() const { return done_; }

 private:
  // Adds the next chunks of the present attempt to `response`. False if there are none yet.
  absl::StatusOr<bool> ReadChunks(bool attempt_ended, v1::FollowJobResponse& response);
  // At the end of the present attempt's log.
  absl::Status AddFailedRank(const v1::Job& job, v1::FollowJobResponse& response) const;
  WorkerId worker() const { return {attempt_, request_.rank()}; }
  void Add(v1::LogStream stream, std::string_view data, v1::FollowJobResponse& response) const;

  const LogStore* logs_;
  v1::FollowJobRequest request_;
  AttemptId attempt_;
  Bytes offset_;
  // The offset came from the client, and no frame has been found there yet.
  bool offset_in_doubt_;
  // What is left out of the first frame.
  int skip_;
  // The present attempt has reported no metrics of its own.
  bool observed_for_metrics_ = false;
  // For a snapshot: the last attempt, and the size of its log, at the first call.
  std::optional<std::pair<int, Bytes>> snapshot_end_;
  std::string last_job_sent_;
  bool done_ = false;
};

}  // namespace trainshed::server
