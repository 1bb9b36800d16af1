#include "scheduler/fair_share.h"

#include <algorithm>

#include "absl/strings/str_cat.h"
#include "base/text.h"

namespace trainshed::scheduler {
namespace {

double Part(int64_t held, int64_t whole) {
  return static_cast<double>(held) / static_cast<double>(std::max<int64_t>(whole, 1));
}

}  // namespace

void Holding::Add(const Job& running, int sign) {
  const Attempt& attempt = running.attempt.value();
  const int times = sign * attempt.workers;
  jobs += sign;
  cpus += times * running.request.cpus;
  host += times * attempt.host().budget;
  for (const Share& gpu : attempt.held().subspan(1)) {
    gpus += times;
    gpu_memory += times * gpu.budget;
  }
}

double DominantShare(const Holding& holding, const Holding& whole) {
  return std::max({Part(holding.jobs, whole.jobs), Part(holding.cpus, whole.cpus),
                   Part(holding.host, whole.host), Part(holding.gpu_memory, whole.gpu_memory)});
}

std::string QuotaObstacle(const Quota& quota, const Holding& holding, const Holding& need) {
  if (quota.running_jobs > 0 && holding.jobs >= quota.running_jobs) {
    return absl::StrCat("its owner may run ", Count(quota.running_jobs, "job"), " at once");
  }
  if (quota.gpus > 0 && need.gpus > 0 && holding.gpus + need.gpus > quota.gpus) {
    return absl::StrCat("its owner may have ", Count(quota.gpus, "GPU"), ", and has ",
                        holding.gpus);
  }
  // A lone job starts even if the quota was lowered under its cap, or it never would.
  if (quota.host > 0 && holding.jobs > 0 && holding.host + need.host > quota.host) {
    return absl::StrCat("it needs ", FormatSize(need.host), " of host memory, and its owner has ",
                        FormatSize(holding.host), " of the ", FormatSize(quota.host),
                        " that they may have");
  }
  return "";
}

absl::Status CheckQuota(const Quota& quota, const Request& request) {
  const auto refuse = [](const std::string& asked, const std::string& limit) {
    return absl::FailedPreconditionError(absl::StrCat("the job could never start: it asks for ",
                                                      asked, ", and its owner's quota is ", limit));
  };
  const int gpus = request.gpu.kinds.empty() ? 0 : request.nodes * request.gpu.count;
  if (quota.gpus > 0 && gpus > quota.gpus) {
    return refuse(Count(gpus, "GPU"), absl::StrCat(quota.gpus));
  }
  const Bytes host =
      request.memory && !request.memory_is_for_cpu ? request.nodes * request.memory->minimum : 0;
  if (quota.host > 0 && host > quota.host) {
    return refuse(FormatSize(host) + " of host memory", FormatSize(quota.host));
  }
  return absl::OkStatus();
}

}  // namespace trainshed::scheduler
