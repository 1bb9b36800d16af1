#include "worker/usage_news.h"

#include <algorithm>
#include <cstdlib>

#include "base/rpc/time.h"

namespace trainshed::worker {
namespace {

// The server stores each phase that it hears of, which a job this brief is spared.
constexpr absl::Duration kBriefRun = absl::Milliseconds(100);

bool GpuUseMoved(const v1::AttendRequest& a, const v1::AttendRequest& b) {
  return !std::ranges::equal(a.gpus(), b.gpus(), [](const v1::GpuUsage& x, const v1::GpuUsage& y) {
    return std::abs(x.used_bytes() - y.used_bytes()) <= MiB(64);
  });
}

}  // namespace

bool SameRequests(const v1::AttendRequest& a, const v1::AttendRequest& b) {
  return a.paused_at_budget_bytes() == b.paused_at_budget_bytes() &&
         a.has_helpers() == b.has_helpers() &&
         std::ranges::equal(a.gpus(), b.gpus(), [](const v1::GpuUsage& x, const v1::GpuUsage& y) {
           return x.wanted_bytes() == y.wanted_bytes() && x.escaped() == y.escaped();
         });
}

bool IsNews(const v1::AttendRequest& usage, const v1::AttendRequest& told, Bytes budget) {
  const bool phase_matters =
      FromProto(usage.run_time()) > kBriefRun || usage.phase() != v1::PHASE_RUNNING;
  // The server must hear of a rise soon enough to grow the budget before the job reaches it.
  return !SameRequests(usage, told) || GpuUseMoved(usage, told) ||
         usage.warnings_size() != told.warnings_size() ||
         usage.progress().reported() != told.progress().reported() ||
         usage.parked() != told.parked() || usage.park_obstacle() != told.park_obstacle() ||
         (usage.phase() != told.phase() && phase_matters) ||
         std::abs(usage.host_bytes() - told.host_bytes()) > std::max(MiB(8), budget / 32);
}

}  // namespace trainshed::worker
