// Results of attempts that both the server and the worker have to make up.
#pragma once

#include <string>
#include <string_view>
#include <utility>

#include "absl/strings/str_cat.h"
#include "base/cause.h"
#include "trainshed/v1/worker_service.pb.h"

namespace trainshed {

inline v1::AttemptResult MakeResult(Cause cause, std::string summary, std::string advice) {
  v1::AttemptResult result;
  result.set_cause(static_cast<v1::Cause>(cause));
  result.set_summary(std::move(summary));
  result.set_advice(std::move(advice));
  return result;
}

// The result of an attempt that ended because its worker did. `how` is a clause.
inline v1::AttemptResult WorkerLostResult(std::string_view how) {
  return MakeResult(Cause::kWorkerLost, absl::StrCat("Its worker was lost: ", how, "."),
                    "The job is not at fault; server.log in the state folder may say more.");
}

}  // namespace trainshed
