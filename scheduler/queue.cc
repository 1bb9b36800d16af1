#include "scheduler/queue.h"

#include <algorithm>
#include <tuple>
#include <utility>
#include <vector>

#include "absl/strings/str_cat.h"
#include "scheduler/cluster/cluster_pool.h"
#include "scheduler/fair_share.h"
#include "scheduler/host/placement.h"

namespace trainshed::scheduler {
namespace {

// What attempts can still be given.
struct Room {
  // For each of State::devices.
  std::vector<Bytes> memory;
  int cpus = 0;
  int slots = 0;
};

// Whether `running` had the right to start before `starved`. Ranks mean nothing between owners.
bool WentFirst(const Job& running, const Job& starved) {
  return running.request.owner == starved.request.owner && RankOf(running) < RankOf(starved);
}

class Admission {
 public:
  explicit Admission(State& state) : state_(state) {
    for (const Device& device : state.devices) room_.memory.push_back(device.ledger().Free());
    room_.cpus = state.config.cpus - state.reserved_cpus;
    room_.slots = state.config.max_running - static_cast<int>(state.running.size());
    for (auto& [name, owner] : state.owners) {
      if (!owner.ready[0].empty() || !owner.ready[1].empty()) lines_.emplace_back(name, owner);
    }
    if (lines_.empty()) return;
    std::map<std::string, Holding> holdings = Holdings(state);
    for (Line& line : lines_) line.holding = holdings[*line.name];
  }

  void Run() {
    while (room_.slots > 0 && (state_.config.cluster || room_.memory.front() > 0)) {
      std::erase_if(lines_, [](const Line& line) { return !line.more(); });
      if (lines_.empty()) return;
      Advance(*std::ranges::min_element(lines_, {}, [&](const Line& line) {
        return std::tuple(DominantShare(state_, line.holding), line.owner->last_start);
      }));
    }
  }

 private:
  struct Cursor {
    explicit Cursor(std::set<Rank>& ready) : lane(&ready), next(ready.begin()) {}
    bool more() const { return next != lane->end() && skipped < kLookAhead; }

    std::set<Rank>* lane;
    std::set<Rank>::iterator next;
    size_t skipped = 0;
  };

  // One owner's ready jobs.
  struct Line {
    Line(const std::string& owner_name, Owner& of)
        : name(&owner_name), owner(&of), cursors{Cursor(of.ready[0]), Cursor(of.ready[1])} {}
    bool more() const { return !closed && (cursors[0].more() || cursors[1].more()); }
    Cursor& first() {
      const bool second =
          !cursors[0].more() || (cursors[1].more() && *cursors[1].next < *cursors[0].next);
      return cursors[second ? 1 : 0];
    }

    const std::string* name;
    const Owner* owner;
    std::array<Cursor, 2> cursors;
    Holding holding;
    // Those that only the owner's quota keeps back. They claim no room from other owners.
    std::vector<Entry*> over_quota;
    bool closed = false;
  };

  enum class Verdict { kStarted, kNoRoom, kOverQuota, kNeverFits, kTooManyPending };

  void Advance(Line& line) {
    Cursor& cursor = line.first();
    Entry& entry = state_.jobs.at(cursor.next->job);
    const Verdict verdict =
        state_.config.cluster ? TryToHandOver(entry, line) : TryToStart(entry, line);
    if (verdict == Verdict::kStarted) {
      cursor.next = cursor.lane->erase(cursor.next);
      line.holding.Add(entry.job);
      for (Entry* passed : waiting_) {
        passed->times_passed = std::min(passed->times_passed + 1, kMaxPasses);
        GatherIfStarved(*passed);
      }
      for (Entry* passed : line.over_quota) {
        passed->times_passed = std::min(passed->times_passed + 1, kMaxPasses);
        CloseIfStarved(*passed, line);
      }
      return;
    }
    ++cursor.next;
    ++cursor.skipped;
    if (verdict == Verdict::kNoRoom) {
      waiting_.push_back(&entry);
      GatherIfStarved(entry);
    } else if (verdict == Verdict::kTooManyPending) {
      cursor.skipped = kLookAhead;
    } else if (verdict == Verdict::kOverQuota) {
      line.over_quota.push_back(&entry);
      CloseIfStarved(entry, line);
    }
  }

  // The owner's smaller jobs must not keep their quota full for ever.
  static void CloseIfStarved(const Entry& entry, Line& line) {
    line.closed = line.closed || (entry.times_passed == kMaxPasses &&
                                  CheckQuota(line.owner->quota, entry.job.request).ok());
  }

  Verdict TryToStart(Entry& entry, const Line& line) {
    Job& job = entry.job;
    const Route route = RouteOf(state_, job);
    std::vector<Candidate> gpus = Choose(state_, job, route.candidates, [&](const Candidate& gpu) {
      return gpu.obstacle == Obstacle::kNone && gpu.range.minimum <= room_.memory[gpu.device];
    });
    BudgetRange host = HostRangeBeside(state_, job, gpus);
    const Quota& quota = line.owner->quota;
    const int gpu_count = route.on_gpu ? job.request.gpu.count : 0;
    if (!QuotaObstacle(quota, line.holding, host.minimum, gpu_count).empty()) {
      return Verdict::kOverQuota;
    }
    if (job.request.cpus > std::max(room_.cpus, 0) || (route.on_gpu && gpus.empty()) ||
        host.minimum > room_.memory.front()) {
      return Verdict::kNoRoom;
    }
    if (quota.host > 0) {
      host.preferred = std::clamp(quota.host - line.holding.host, host.minimum,
                                  std::max(host.minimum, host.preferred));
    }

    PutInJobOrder(state_, gpus);
    std::vector<Share> shares = {Take(0, host)};
    for (const Candidate& gpu : gpus) shares.push_back(Take(gpu.device, gpu.range));
    return Start(entry, std::move(shares), route.why_not);
  }

  Verdict TryToHandOver(Entry& entry, const Line& line) {
    Handover handover = PlanHandover(state_, entry.job);
    if (handover.shares.empty()) return Verdict::kNeverFits;
    const Bytes host = handover.shares.front().budget;
    if (!QuotaObstacle(line.owner->quota, line.holding, host, handover.gpus()).empty()) {
      return Verdict::kOverQuota;
    }
    if (TooManyPending(state_, entry.job, handover)) return Verdict::kTooManyPending;
    return Start(entry, std::move(handover.shares), handover.why_not);
  }

  Verdict Start(Entry& entry, std::vector<Share> shares, const std::string& why_no_gpu) {
    Job& job = entry.job;
    room_.cpus -= job.request.cpus;
    --room_.slots;
    job.attempt = Attempt{.shares = shares};
    state_.Open(entry);
    state_.actions.emplace_back(StartAttempt{
        job.id, ++job.history.attempts, std::move(shares), job.history.microbatch,
        why_no_gpu.empty() ? "" : absl::StrCat("It runs on the CPU: ", why_no_gpu, ".")});
    return Verdict::kStarted;
  }

  Share Take(size_t index, const BudgetRange& range) {
    const Bytes budget = std::min(range.preferred, room_.memory[index]);
    room_.memory[index] -= budget;
    return {state_.devices[index].id(), state_.devices[index].kind(), budget, range.source};
  }

  // Leaves passers only what the job will not need once the jobs ranked before it have ended.
  void GatherIfStarved(const Entry& entry) {
    if (state_.gathering_for || entry.times_passed < kMaxPasses) return;
    const Job& job = entry.job;
    Route route = RouteOf(state_, job);
    // What is gathered only adds to a GPU's lead, so the choice stays the same from step to step.
    std::ranges::stable_sort(route.candidates, {}, [&](const Candidate& gpu) {
      return state_.devices[gpu.device].ledger().charged();
    });
    // Holding others back is no use to a job that other programs keep out.
    const std::vector<Candidate> gpus =
        Choose(state_, job, route.candidates, [&](const Candidate& gpu) {
          return gpu.range.minimum <= state_.devices[gpu.device].OfferedSoon();
        });
    const BudgetRange host = HostRangeBeside(state_, job, gpus);
    if ((route.on_gpu && gpus.empty()) || host.minimum > state_.host().ledger().Offered() ||
        job.request.cpus > state_.config.cpus) {
      return;
    }
    state_.gathering_for = job.id;
    Reserve(0, host.minimum, job);
    for (const Candidate& gpu : gpus) {
      Reserve(gpu.device, gpu.range.minimum, job);
      // Only time removes an obstacle, and a passer would renew it.
      if (gpu.obstacle != Obstacle::kNone || job.request.gpu.exclusive)
        room_.memory[gpu.device] = 0;
    }
    int cpus = state_.config.cpus - job.request.cpus;
    int slots = state_.config.max_running - 1;
    for (const auto& [order, other] : state_.running) {
      if (WentFirst(other->job, job)) continue;
      cpus -= other->job.request.cpus;
      --slots;
    }
    room_.cpus = std::min(room_.cpus, cpus);
    room_.slots = std::min(room_.slots, slots);
  }

  void Reserve(size_t index, Bytes size, const Job& starved) {
    const Device& device = state_.devices[index];
    Bytes spare = device.ledger().Offered() - size;
    for (const Tenant& tenant : device.tenants()) {
      if (!WentFirst(*tenant.job, starved)) spare -= device.ledger().ChargeOf(tenant.id());
    }
    room_.memory[index] = std::min(room_.memory[index], spare);
  }

  State& state_;
  Room room_;
  std::vector<Line> lines_;
  std::vector<Entry*> waiting_;
};

}  // namespace

void Admit(State& state) {
  state.gathering_for.reset();
  // Memory that comes free belongs to paused attempts first.
  if (!state.draining && FirstPaused(state.host()) == nullptr) Admission(state).Run();
}

}  // namespace trainshed::scheduler
