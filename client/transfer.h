// Moves a job's folder to the server.
#pragma once

#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "base/file.h"
#include "client/client.h"

namespace trainshed {

// Sends what PlanUpload chooses from `root` for the job, less the content that the server has
// already, and returns the digest for JobSpec.upload. `notify` is told the size and what was
// skipped, first.
absl::StatusOr<std::string> UploadFolder(const Client& client, const Path& root,
                                         const v1::JobSpec& spec, const Notify& notify);

// Calls `upload_and_submit`, and again if the server drops content between those two steps.
template <typename Function>
auto ResendIfDropped(const Function& upload_and_submit, const Notify& notify) {
  constexpr int kMostResends = 2;
  for (int resends = 0;; ++resends) {
    auto submitted = upload_and_submit();
    if (!absl::IsAborted(submitted.status()) || resends == kMostResends) return submitted;
    notify("the server has dropped part of the upload meanwhile; sending that again");
  }
}

}  // namespace trainshed
