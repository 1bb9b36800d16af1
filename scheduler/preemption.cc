#include "scheduler/preemption.h"

#include <algorithm>
#include <map>
#include <ranges>
#include <tuple>
#include <utility>

#include "absl/strings/str_cat.h"
#include "scheduler/wait_reason.h"

namespace trainshed::scheduler {
namespace {

// So many jobs at the head of each lane may have way made for them.
constexpr int kJobsToServe = 8;
// A job's record holds every attempt, so even these must come to an end.
constexpr int kMostPreemptions = 1000;

// The dominant share of each owner who has a job.
class Shares {
 public:
  // The attempt of `waiting`, which in a cluster may lack a node, does not count.
  Shares(const State& state, const Pool& pool, const Entry& waiting) : whole_(pool.Capacity()) {
    whole_.jobs = state.config.max_running;
    whole_.cpus = state.config.cpus;
    for (const auto& [name, owner] : state.owners) {
      if (owner.holding.jobs > 0 || owner.HasReady()) holdings_[name] = owner.holding;
    }
    if (waiting.job.attempt) Release(waiting);
    for (const auto& [name, holding] : holdings_) fair_ += DominantShare(holding, whole_);
    fair_ /= static_cast<double>(std::max<size_t>(holdings_.size(), 1));
  }

  double Of(const Entry& entry) {
    return DominantShare(holdings_[entry.job.request.owner], whole_);
  }
  void Release(const Entry& entry) { holdings_[entry.job.request.owner].Add(entry.job, -1); }

  bool Yields(const Entry& other, const Entry& waiting) {
    const Request& own = other.job.request;
    if (!own.preemptible) return false;
    if (own.owner == waiting.job.request.owner) return own.priority < waiting.job.request.priority;
    return Of(waiting) < fair_ && fair_ < Of(other);
  }

 private:
  Holding whole_;
  std::map<std::string, Holding> holdings_;
  double fair_ = 0;
};

bool IsMakingWay(const Entry& entry) {
  const Attempt& attempt = entry.attempt();
  return (attempt.stop && attempt.stop->kind == StopKind::kPreempt) ||
         (attempt.IsAt(ParkStep::kLeaving) &&
          attempt.parking.value().reason == ParkReason::kPreempted);
}

// The owner who holds least first, but before all the job that way was being made for.
std::vector<Entry*> ListWaiting(State& state, const Pool& pool, std::optional<JobId> served) {
  std::vector<Entry*> waiting;
  for (const auto& [name, owner] : state.owners) {
    for (const Lane& lane : owner.lanes) {
      for (const Turn& turn : lane.ready | std::views::take(kJobsToServe)) {
        waiting.push_back(&state.jobs.at(turn.job));
      }
    }
  }
  if (waiting.empty()) return waiting;
  Shares shares(state, pool, *waiting.front());
  std::ranges::sort(waiting, {}, [&](const Entry* entry) {
    return std::tuple(entry->job.id != served, shares.Of(*entry), TurnOf(entry->job));
  });
  return waiting;
}

// Who must leave for the limits that count jobs: the server's, and the owner's quota.
std::optional<Way> ClearLimits(const State& state, const Pool& pool, const Entry& waiting,
                               const std::vector<Entry*>& yielding) {
  const Owner& owner = state.OwnerOf(waiting.job);
  const Holding need = pool.NeedOf(waiting);
  Holding own = owner.holding;
  int64_t running = std::ssize(state.running);
  const auto is_own = [&](const Entry& other) { return &state.OwnerOf(other.job) == &owner; };
  const auto over_quota = [&] { return !QuotaObstacle(owner.quota, own, need).empty(); };
  const auto is_full = [&] { return running >= state.config.max_running; };
  const auto leave = [&](const Entry& other) {
    --running;
    if (is_own(other)) own.Add(other.job, -1);
  };
  Way way{.job = waiting.job.id, .pending = over_quota() || is_full()};
  for (const auto& [number, other] : state.running) {
    if (other->attempt().stop) leave(*other);
  }
  for (Entry* other : yielding) {
    if (!is_own(*other) || !over_quota()) continue;
    leave(*way.stopped.emplace_back(other));
  }
  for (Entry* other : yielding) {
    if (!is_full() || std::ranges::count(way.stopped, other) > 0) continue;
    leave(*way.stopped.emplace_back(other));
  }
  return over_quota() || is_full() ? std::nullopt : std::optional(way);
}

}  // namespace

bool YieldsTo(const State& state, const Pool& pool, const Entry& other, const Entry& waiting) {
  return other.job.request.preemptible && Shares(state, pool, waiting).Yields(other, waiting);
}

std::vector<Entry*> ListYielding(const State& state, const Pool& pool, const Entry& waiting) {
  Shares shares(state, pool, waiting);
  std::vector<Entry*> able;
  for (const auto& [number, other] : std::views::reverse(state.running)) {
    const Job& job = other->job;
    const Attempt& attempt = other->attempt();
    // One that is parked has given up all that it can without losing work.
    if (!attempt.stop && !attempt.parking && !job.suspended &&
        job.history.preemptions < kMostPreemptions && shares.Yields(*other, waiting)) {
      able.push_back(other);
    }
  }
  // Those of the owner who holds most go first. The youngest of the lowest priority has least to
  // lose.
  std::ranges::stable_sort(able, {}, [&](const Entry* other) {
    return std::pair(-shares.Of(*other), other->job.request.priority);
  });
  const double own_share = shares.Of(waiting);
  std::vector<Entry*> yielding;
  for (Entry* other : able) {
    shares.Release(*other);
    // Two owners of preemptible jobs would otherwise take the same room from each other for ever.
    const bool turns_tables = waiting.job.request.preemptible && shares.Of(*other) <= own_share &&
                              other->job.request.owner != waiting.job.request.owner;
    if (!turns_tables) yielding.push_back(other);
  }
  return yielding;
}

void StopFor(State& state, const Pool& pool, Entry& yielding, const Entry& waiting) {
  const std::string reason = yielding.job.request.owner == waiting.job.request.owner
                                 ? NameOf(waiting.job.id) + " has a higher priority"
                                 : "another user has less than their fair share";
  std::string not_parked;
  if (!yielding.attempt().gpus().empty()) {
    const std::string obstacle = pool.ParkObstacle(yielding);
    not_parked = absl::StrCat(" It was not parked, as ",
                              obstacle.empty() ? "that would not have made room" : obstacle, ".");
  }
  state.RequestStop(yielding.job,
                    {.kind = StopKind::kPreempt,
                     .graceful = true,
                     .summary = absl::StrCat("Made way, because ", reason, ".", not_parked),
                     .cause = Cause::kPreempted,
                     .reason = reason});
}

void MakeWay(State& state, Pool& pool) {
  const std::optional<JobId> served = state.way ? std::optional(state.way->job) : std::nullopt;
  state.way.reset();
  if (state.preemptible_count == 0 || state.draining) return;
  // A new scheduler finds such attempts, and has forgotten whom they leave for.
  const bool unclaimed = !served && std::ranges::any_of(state.running, [](const auto& pair) {
    return IsMakingWay(*pair.second);
  });
  for (Entry* waiting : ListWaiting(state, pool, served)) {
    const bool has_claim = waiting->job.id == served || unclaimed;
    const std::vector<Entry*> yielding = state.now < waiting->no_way_until
                                             ? std::vector<Entry*>()
                                             : ListYielding(state, pool, *waiting);
    if (yielding.empty() && !has_claim) continue;
    std::optional<Way> way = ClearLimits(state, pool, *waiting, yielding);
    if (way) way = pool.FindWay(*waiting, yielding, *std::move(way));
    if (waiting->job.id == served && !(way && way->pending)) {
      // It starts now, or else jobs have left for nothing.
      waiting->no_way_until = state.now + state.config.pause_limit;
    }
    if (!way || (way->stopped.empty() && way->parked.empty() && !has_claim)) continue;
    if (!way->pending && waiting->job.id != served) continue;
    for (Entry* other : std::exchange(way->stopped, {})) StopFor(state, pool, *other, *waiting);
    for (Entry* other : std::exchange(way->parked, {})) pool.Preempt(*other);
    state.way = std::move(way);
    return;
  }
}

}  // namespace trainshed::scheduler
