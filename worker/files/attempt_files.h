#pragma once

#include <set>
#include <string>
#include <string_view>

#include "absl/status/status.h"
#include "trainshed/v1/worker_service.pb.h"
#include "worker/files/areas.h"
#include "worker/files/chore.h"
#include "worker/files/kept.h"
#include "worker/files/review.h"
#include "worker/link/server_link.h"
#include "worker/output/log_spool.h"
#include "worker/tracer/trace.h"

namespace trainshed::worker {

// Looks after a job's work across one attempt. Before the command it makes sure that what earlier
// attempts wrote is safe, and afterwards it judges what this one did, and keeps that in turn. All
// that it knows is in the job's folder, so it can also finish for a worker that was lost.
class AttemptFiles {
 public:
  // All must outlive this object.
  AttemptFiles(const v1::ClaimAttemptResponse* claim_response, const Workspace* workspace,
               LogSpool* log)
      : claim_response_(*claim_response),
        workspace_(*workspace),
        log_(*log),
        trace_(workspace->folders) {}

  const Trace& trace() const { return trace_; }
  const store::v1::CodeSnapshot& code() const { return code_; }

  // After PrepareWorkspace. An error means that the command must not start.
  absl::Status Prepare(const BlobClient& blobs, Chore& chore);
  // In its place, for any other rank than 0 once that one has prepared. Such a rank only traces.
  absl::Status PrepareToFollow();
  // Just before the command starts.
  absl::Status MarkStart() const;
  // Once its processes are gone. It may change the result's cause.
  void Settle(v1::AttemptResult& result, Chore& chore);

 private:
  struct Start {
    int attempt = 0;
    int64_t time_ns = 0;
    bool in_this_boot = false;
  };

  Start ReadStart() const;
  void LoadHistory();
  absl::Status SaveHistory() const;
  absl::Status SecureEarlierWork(const Areas& areas, Chore& chore);
  absl::Status BeginTrace(const Areas& areas);
  void TellOfChangedCode(const std::set<std::string>& released) const;

  Review Examine(const Areas& areas, const Start& start, const v1::AttemptResult& result);
  bool MayBeRetried(const v1::AttemptResult& result, const Chore& chore) const;
  // Returns why the job must not be retried, or nothing.
  std::string Keep(const Areas& areas, Chore& chore, v1::AttemptResult& result);
  void BlameFirstCause(std::string_view what_happened, v1::AttemptResult& result) const;

  const v1::ClaimAttemptResponse& claim_response_;
  const Workspace& workspace_;
  LogSpool& log_;
  const Trace trace_;
  store::v1::CodeSnapshot code_;
  WriteHistory history_;
};

}  // namespace trainshed::worker
