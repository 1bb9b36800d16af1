#include "worker/deliver.h"

#include <cstdio>

#include "base/status_macros.h"
#include "worker/files/results.h"
#include "worker/link/log_shipper.h"

namespace trainshed::worker {
namespace {

constexpr int kDeliveryTries = 3;
// After that, results that the disk has no room for are fetched from the job's folder instead.
constexpr absl::Duration kWaitForRoom = absl::Minutes(1);

}  // namespace

bool SaveResult(const Path& file, const v1::AttemptResult& result) {
  const Path partial = file.native() + ".new";
  return WriteFile(partial, result.SerializeAsString()).ok() &&
         rename(partial.c_str(), file.c_str()) == 0;
}

std::optional<v1::AttemptResult> ReadSavedResult(const Path& file) {
  v1::AttemptResult result;
  const bool whole = result.ParseFromString(ReadFile(file).value_or("")) &&
                     result.cause() != v1::CAUSE_UNSPECIFIED;
  return whole ? std::optional(std::move(result)) : std::nullopt;
}

v1::AttendRequest UsageWhileDelivering(const v1::AttemptResult& result) {
  v1::AttendRequest usage;
  usage.set_phase(v1::PHASE_DELIVERING);
  usage.set_peak_host_bytes(result.peak_host_bytes());
  for (const Bytes peak : result.peak_gpu_bytes()) usage.add_gpus()->set_peak_bytes(peak);
  *usage.mutable_warnings() = result.warnings();
  if (result.has_progress()) *usage.mutable_progress() = result.progress();
  return usage;
}

absl::Status Deliver(const AttemptContext& context, v1::AttemptResult result, Chore& chore) {
  result.set_log_bytes(context.spool->size());
  absl::Status status;
  // The server may have dropped a blob or the end of the log since it took them.
  for (int tries = 0; tries < kDeliveryTries; ++tries) {
    if (tries > 0) RETURN_IF_ERROR(ShipLog(*context.spool, *context.link));
    // After a worker that only prepares, the attempt is not over.
    const bool is_over =
        !context.claim_response->prepare_only() || result.cause() != v1::CAUSE_NONE;
    if (is_over && context.claim_response->rank() == 0) {
      ASSIGN_OR_RETURN(
          *result.mutable_results(),
          SendResults(*context.workspace, context.claim_response->spec(), context.link->blobs(),
                      result.cause() == v1::CAUSE_NONE ? kWaitForRoom : absl::ZeroDuration(),
                      chore));
    }
    status = context.link->ReportResult(result);
    if (!absl::IsFailedPrecondition(status)) break;
  }
  return status;
}

}  // namespace trainshed::worker
