#include "scheduler/host/cpus.h"

#include <algorithm>
#include <cmath>
#include <optional>

namespace trainshed::scheduler {
namespace {

// A job is bound by the CPU if it wants most of one, and has had more than a start-up's worth.
constexpr double kBoundDemand = 0.75;
constexpr absl::Duration kBoundTime = absl::Seconds(2);
// A job that needs less CPU time than this never waits for one of another kind.
constexpr absl::Duration kBriefTime = absl::Seconds(30);
// For this long an attempt may still be loading, and counts as at least what was expected of it.
constexpr absl::Duration kWarmUp = absl::Seconds(20);
// Measured demands are never exact.
constexpr double kSlack = 0.5;

bool IsBound(const CpuUse& use) { return use.demand >= kBoundDemand && use.time >= kBoundTime; }

bool IsSimilarOnCpu(const Entry& other, const Job& job) {
  return other.job.request.profile_key == job.request.profile_key && other.attempt().gpus().empty();
}

// What ended and running similar jobs have shown. Nothing if neither has shown anything yet.
std::optional<CpuUse> SimilarCpuUse(const State& state, const Job& job) {
  std::optional<CpuUse> known = state.profiles.CpuUseOf(job.request.profile_key);
  // A whole run says more than the start of one, unless it was over before it got to work.
  if (known && known->time >= kBoundTime) return known;
  for (const auto& [number, other] : state.running) {
    const std::optional<CpuUse>& use = other->run.cpu;
    if (!use || !IsSimilarOnCpu(*other, job)) continue;
    if (IsBound(*use)) return use;
    if (use->demand < kBoundDemand) known = use;
  }
  return known;
}

double LoadOf(const Host& host, const Entry& entry) {
  if (entry.job.IsFrozen() || host.PausedOn(entry.job) != nullptr) return 0;
  const Run& run = entry.run;
  const double measured = run.cpu && run.cpu->time >= kBoundTime ? run.cpu->demand : 0;
  return std::max(measured, host.state.now - run.start < kWarmUp ? run.expected_cpus : 0);
}

// How many jobs like this one could run side by side, for all but the CPUs.
int64_t CountSideBySide(const Host& host, const Job& job, Bytes budget) {
  const State& state = host.state;
  int64_t count =
      std::min<int64_t>({state.similar_counts.at(job.request.profile_key), state.config.max_running,
                         host.memory().ledger().Offered() / std::max<Bytes>(budget, 1)});
  for (const int limit : {job.request.max_parallel, state.OwnerOf(job).quota.running_jobs}) {
    if (limit > 0) count = std::min<int64_t>(count, limit);
  }
  return std::max<int64_t>(count, 1);
}

}  // namespace

CpuOffer CpuOfferFor(const Host& host, const Entry& entry, Bytes budget) {
  const State& state = host.state;
  const Job& job = entry.job;
  const Request& request = job.request;
  if (request.cpus > 0 || request.on_demand || request.interactive || request.profile_key.empty()) {
    return {};
  }
  const std::optional<CpuUse> use = SimilarCpuUse(state, job);
  if (use && !IsBound(*use)) return {};
  const int64_t side_by_side = CountSideBySide(host, job, budget);
  // Nothing is known of it, but if each of a sweep's runs took every CPU, all would thrash.
  if (!use && side_by_side == 1) return {};

  CpuOffer offer{.expected = use ? std::max(1.0, use->least_demand) : 0};
  double all_load = 0;
  double own_load = 0;
  double similar_load = 0;
  for (const auto& [number, other] : state.running) {
    const double load = LoadOf(host, *other);
    const bool is_own = other->job.request.owner == request.owner;
    all_load += load;
    if (is_own && other->job.request.priority < request.priority) continue;
    offer.load += load;
    own_load += is_own ? load : 0;
    similar_load += IsSimilarOnCpu(*other, job) ? load : 0;
  }
  const double cpus = state.config.cpus;
  const std::optional<CpuUse> whole = state.profiles.CpuUseOf(request.profile_key);
  // Jobs of another kind may never end, and another owner's must not shut this one out.
  const bool goes_beside = (whole && whole->time < kBriefTime) || own_load < kSlack ||
                           state.now - entry.ready_since >= state.config.pause_limit;
  offer.waits = use && offer.load + offer.expected > cpus + kSlack &&
                (similar_load >= kSlack || !goes_beside);

  const double share = std::min(cpus / static_cast<double>(side_by_side), cpus - all_load + kSlack);
  const double pools = std::floor(share - std::max(0.0, std::floor(offer.expected - kSlack)));
  offer.threads = pools >= cpus ? 0 : static_cast<int>(std::max(pools, 1.0));
  return offer;
}

}  // namespace trainshed::scheduler
