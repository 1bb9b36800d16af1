#pragma once

#include <optional>
#include <string>
#include <string_view>

#include "server/store/ids.h"

namespace trainshed::server {

// Workers' credentials. Each is derived from the store's secret and names one worker, so none has
// to be stored, and a restarted server knows them all.
class WorkerCredentials {
 public:
  explicit WorkerCredentials(std::string secret) : secret_(std::move(secret)) {}

  std::string Issue(WorkerId worker) const;
  // Nothing if this server did not issue it.
  std::optional<WorkerId> Verify(std::string_view credential) const;

  // Whether `text` claims to be a worker's credential, rightly or not.
  static bool LooksLikeOne(std::string_view text);

 private:
  std::string secret_;
};

}  // namespace trainshed::server
