#include "scheduler/cluster/cluster_pool.h"

#include <algorithm>

#include "absl/strings/str_cat.h"
#include "base/text.h"
#include "scheduler/fair_share.h"
#include "scheduler/host/placement.h"

namespace trainshed::scheduler {
namespace {

// A budget cannot grow, so even a job that has always been tiny gets some slack.
constexpr Bytes kSmallestBudget = MiB(128);

// Why the cluster's GPUs could never take the request. Else empty.
std::string WhyNoGpu(const ClusterLimits& cluster, const GpuRequest& request) {
  if (!cluster.gpu_kind) return "it asks for a GPU, and the server's --kube-gpus is none";
  const auto found = request.kinds.find(*cluster.gpu_kind);
  if (found == request.kinds.end()) {
    return absl::StrCat("it cannot use the cluster's GPUs, which are ",
                        cluster.gpu_kind == DeviceKind::kCuda ? "NVIDIA's" : "AMD's");
  }
  const std::optional<Cap>& cap = found->second;
  if (!cap || cap->minimum <= cluster.gpu_memory) return "";
  return absl::StrCat(Asks(*cap), " on a GPU, and the cluster's largest has ",
                      FormatSize(cluster.gpu_memory));
}

std::string WhyTooLarge(const ClusterLimits& cluster, const std::optional<Cap>& cap) {
  if (!cap || cap->minimum <= cluster.max_memory) return "";
  return absl::StrCat(Asks(*cap), " of host memory, and jobs can have at most ",
                      FormatSize(cluster.max_memory), " (the server's --kube-max-memory)");
}

// `usual` is for a job of unknown size.
Share Size(Share share, const MemoryDemand& demand, Bytes usual, Bytes most) {
  const BudgetFloor& floor = demand.floor;
  if (const std::optional<Cap>& cap = demand.cap) {
    share.source = SourceOf(*cap);
    share.budget = std::clamp(std::max(usual, floor.needed), cap->minimum, cap->preferred);
  } else if (IsUnknown(demand)) {
    share.source = BudgetSource::kFirstRun;
    share.budget = usual;
  } else {
    share.source = BudgetSource::kLearned;
    share.budget = std::max({kSmallestBudget, floor.wanted, floor.needed,
                             WithMargin(demand.similar_peak.value_or(0), share.kind)});
  }
  share.budget = std::min(share.budget, most);
  return share;
}

Share SizeGpu(const State& state, const Job& job, int index) {
  const ClusterLimits& cluster = state.config.cluster.value();
  const DeviceKind kind = cluster.gpu_kind.value();
  MemoryDemand demand = state.GpuDemand(job, kind);
  // Nobody else could have the rest.
  if (!cluster.shares_gpus || job.request.gpu.exclusive) {
    demand.similar_peak.reset();
    demand.floor = {};
  }
  // Which GPU it gets is not known, so they go by their numbers in its container.
  return Size({absl::StrCat("gpu-", index), kind}, demand, cluster.gpu_memory, cluster.gpu_memory);
}

}  // namespace

Handover PlanHandover(const State& state, const Job& job) {
  const ClusterLimits& cluster = state.config.cluster.value();
  const GpuRequest& request = job.request.gpu;
  Handover handover;
  bool on_gpu = false;
  if (job.history.fell_back) {
    handover.why_not = "an earlier attempt could not use its GPU";
  } else if (!request.kinds.empty() && (cluster.gpu_kind || request.insists)) {
    handover.why_not = WhyNoGpu(cluster, request);
    on_gpu = handover.why_not.empty();
    if (!on_gpu && request.insists && !request.fallback_cpu) return handover;
  }
  MemoryDemand host = state.HostDemand(job, on_gpu ? cluster.gpu_kind.value() : DeviceKind::kHost);
  // What one notebook needed says little of the next, and a wrong guess costs its variables.
  if (job.request.on_demand && host.similar_peak) {
    host.floor.wanted = std::max(host.floor.wanted, cluster.first_memory);
  }
  if (std::string why = WhyTooLarge(cluster, host.cap); !why.empty()) return {{}, std::move(why)};
  handover.shares.push_back(Size({}, host, cluster.first_memory, cluster.max_memory));
  for (int index = 0; on_gpu && index < request.count; ++index) {
    handover.shares.push_back(SizeGpu(state, job, index));
  }
  return handover;
}

absl::Status CheckFitsCluster(const ClusterLimits& cluster, const Request& request) {
  const GpuRequest& gpu = request.gpu;
  std::string why = WhyNoGpu(cluster, gpu);
  if (why.empty() || !gpu.insists || gpu.fallback_cpu) {
    why = WhyTooLarge(cluster, request.HostCap(/*has_gpu=*/why.empty()));
  }
  return why.empty() ? absl::OkStatus() : NeverFits(why);
}

// Counted for each owner and kind, so that nobody's unschedulable pods keep out any others.
bool TooManyPending(const State& state, const Job& job, const Handover& handover) {
  const auto pending = std::ranges::count_if(state.running, [&](const auto& pair) {
    const Entry& other = *pair.second;
    return !other.placed && other.job.request.owner == job.request.owner &&
           other.attempt().gpus().empty() == (handover.gpus() == 0);
  });
  return pending >= state.config.cluster.value().max_pending;
}

std::string ExplainClusterWait(const State& state, const Job& job) {
  const Handover handover = PlanHandover(state, job);
  if (handover.shares.empty()) return "waiting for a larger cluster: " + handover.why_not;
  const std::string over_quota =
      QuotaObstacle(state.owners.at(job.request.owner).quota, Holdings(state)[job.request.owner],
                    handover.shares.front().budget, handover.gpus());
  if (!over_quota.empty()) return "waiting within a quota: " + over_quota;
  if (TooManyPending(state, job, handover)) {
    return absl::StrCat("waiting for room in the cluster: its owner has ",
                        Count(state.config.cluster.value().max_pending, "pod"),
                        " waiting for a node already");
  }
  if (std::ssize(state.running) >= state.config.max_running) {
    return absl::StrCat("waiting for a job to end: the server runs at most ",
                        state.config.max_running, " at once");
  }
  return "waiting for its turn in the queue";
}

}  // namespace trainshed::scheduler
