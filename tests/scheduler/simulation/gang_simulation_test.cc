// Gangs on a cluster that places their pods one at a time, in any order. TRAINSHED_SEED and
// TRAINSHED_SEEDS are as in simulation_test.cc.
#include <algorithm>
#include <cstdlib>
#include <map>
#include <random>

#include "absl/functional/overload.h"
#include "absl/strings/str_cat.h"
#include "gmock/gmock.h"
#include "scheduler/cluster/cluster_pool.h"
#include "scheduler/scheduler.h"

namespace trainshed::scheduler::simulation {
namespace {

using testing::Contains;
using testing::HasSubstr;
using testing::IsEmpty;

constexpr int kNodes = 6;
constexpr absl::Duration kGangTimeout = absl::Minutes(1);
constexpr absl::Duration kTrial = absl::Seconds(10);
// A stop takes a few steps, and a new scheduler starts its clocks afresh.
constexpr absl::Duration kSlack = absl::Seconds(5);

// Each node takes one pod.
class GangSimulation {
 public:
  GangSimulation(uint64_t seed, absl::Duration gang_timeout)
      : random_(seed), gang_timeout_(gang_timeout) {
    Restart();
  }

  void Run() {
    for (int round = 0; round < 10 && breaches.empty(); ++round) {
      for (int second = 0; second < 1000; ++second) Tick(/*turmoil=*/true);
      const auto can_fit = [](const auto& pair) {
        return pair.second.stored.request.nodes <= kNodes;
      };
      const absl::Time limit = now_ + absl::Hours(4);
      while (breaches.empty() && std::ranges::any_of(jobs_, can_fit)) {
        Tick(/*turmoil=*/false);
        Expect(now_ < limit, "a job that fits the cluster never ends");
      }
      for (const auto& [id, job] : std::map(jobs_)) Step({CancelRequested{id}});
    }
  }

  std::vector<std::string> breaches;
  std::map<std::string, int> tally;

 private:
  struct SimulatedJob {
    Job stored;
    // How many attempts have run its command, or have failed before they could.
    int real_attempts = 0;
    // One of its pods is on a dead node, and will never claim.
    bool has_dead_pod = false;
    // Since when it has held only some of its nodes.
    absl::Time partial_since = absl::InfiniteFuture();
  };

  bool Chance(int per_thousand) { return static_cast<int>(random_() % 1000) < per_thousand; }

  void Expect(bool holds, std::string_view otherwise) {
    if (!holds && breaches.empty()) breaches.emplace_back(otherwise);
  }

  void Tick(bool turmoil) {
    now_ += absl::Seconds(1);
    Step({});
    if (turmoil && Chance(2)) Restart();
    if (turmoil && jobs_.size() < 15 && Chance(60)) Submit();
    std::vector<JobId> order;
    for (const auto& [id, job] : jobs_) order.insert(order.end(), job.stored.attempt ? 3 : 0, id);
    std::ranges::shuffle(order, random_);
    for (const JobId id : order) {
      if (jobs_.contains(id) && jobs_.at(id).stored.attempt) Advance(jobs_.at(id), turmoil);
    }
    Check();
  }

  void Submit() {
    // Some can never fit.
    const int nodes = Chance(300) ? 1 : 2 + static_cast<int>(random_() % (kNodes + 1));
    const Bytes memory = GiB(1 + static_cast<int>(random_() % 3));
    const Job job{.id = JobId{++last_id_},
                  .request = {.memory = Cap{memory, memory},
                              .priority = static_cast<int>(random_() % 2),
                              .owner = Chance(500) ? "ann" : "ben",
                              .nodes = nodes}};
    jobs_[job.id].stored = job;
    Step({Submitted{job}});
  }

  int FreeNodes() const {
    int free = kNodes;
    for (const auto& [id, job] : jobs_) free -= job.stored.attempt ? job.stored.attempt->placed : 0;
    return free;
  }

  void Advance(SimulatedJob& job, bool turmoil) {
    Attempt& attempt = job.stored.attempt.value();
    const JobId id = job.stored.id;
    const int number = job.stored.history.attempts;
    if (attempt.stop) {
      const bool failed = attempt.stop->kind == StopKind::kWorkerFailed;
      const Outcome stopped{.cause = Cause::kCancelled, .obeyed_stop = true};
      if (failed && attempt.claimed < attempt.workers) ++job.real_attempts;
      return Step(
          {AttemptGone{id, number, failed ? Outcome{.cause = Cause::kWorkerLost} : stopped}});
    }
    if (turmoil && Chance(1)) return Step({CancelRequested{id}});
    if (turmoil && attempt.claimed > 0 && Chance(3)) return Step({WorkerFailed{id, number}});
    if (attempt.claimed == attempt.workers) {
      if (Chance(20)) Step({AttemptGone{id, number, {}}});
      return;
    }
    if (attempt.placed < attempt.workers && FreeNodes() > 0) {
      ++attempt.placed;
      job.has_dead_pod = job.has_dead_pod || (turmoil && attempt.workers > 1 && Chance(5));
    } else if (attempt.claimed < attempt.placed - (job.has_dead_pod ? 1 : 0)) {
      if (++attempt.claimed == attempt.workers) ++job.real_attempts;
    }
    std::vector<Event> events = {GangCounted{id, number, attempt.placed, attempt.claimed}};
    if (attempt.placed == attempt.workers) events.emplace_back(Placed{id, number});
    Step(std::move(events));
  }

  void Check() {
    int lasting = 0;
    for (auto& [id, job] : jobs_) {
      const std::optional<Attempt>& attempt = job.stored.attempt;
      Expect(attempt || !scheduler_->WaitReason(id).empty(),
             "a job does not say what it waits for");
      const bool is_partial = attempt && attempt->placed > 0 && attempt->placed < attempt->workers;
      job.partial_since = is_partial ? std::min(job.partial_since, now_) : absl::InfiniteFuture();
      const absl::Duration held = now_ - std::max(job.partial_since, last_restart_);
      Expect(held <= kGangTimeout + kSlack, "a gang keeps a part of its nodes too long");
      lasting += held > kTrial + kSlack ? 1 : 0;
    }
    Expect(lasting <= 1, "two gangs each keep a part of what the other needs");
  }

  void Restart() {
    std::vector<Job> stored;
    std::vector<Event> events;
    for (const auto& [id, job] : jobs_) {
      stored.push_back(job.stored);
      if (job.stored.attempt && job.stored.attempt->placed == job.stored.attempt->workers) {
        events.emplace_back(Placed{id, job.stored.history.attempts});
      }
    }
    std::ranges::stable_sort(stored, {}, [](const Job& job) { return !job.attempt; });
    const ClusterLimits limits{.first_memory = GiB(1),
                               .max_memory = GiB(8),
                               .max_pending = 4,
                               .gang_timeout = gang_timeout_};
    scheduler_.emplace(Config{.max_running = 100}, ClusterPoolOf(limits), std::move(stored),
                       std::vector<Profile>(), now_);
    last_restart_ = now_;
    ++tally["restart"];
    Step(std::move(events));
  }

  void Step(std::vector<Event> events) {
    const absl::Overload take{
        [&](const StartAttempt& start) {
          SimulatedJob& job = jobs_.at(start.job);
          Expect(!job.stored.attempt, "two attempts are alive at once");
          Expect(start.workers == job.stored.request.nodes, "a gang starts with only some pods");
          Expect(start.attempt == job.real_attempts + 1, "giving nodes back has cost an attempt");
          job.stored.attempt = {.shares = start.shares, .workers = start.workers};
          job.stored.history.attempts = start.attempt;
          job.has_dead_pod = false;
        },
        [&](const StopAttempt& request) {
          Attempt& attempt = jobs_.at(request.job).stored.attempt.value();
          attempt.stop = request.stop;
          if (request.stop.kind != StopKind::kGiveBack) return;
          Expect(attempt.claimed < attempt.workers, "a gang that had started gives its nodes back");
          ++tally[attempt.placed == attempt.workers ? "dead node" : "gives back"];
        },
        [&](const EndAttempt& end) {
          Job& job = jobs_.at(end.job).stored;
          job.history = end.history;
          job.attempt.reset();
        },
        [&](const EndJob& end) {
          const bool is_gang = jobs_.at(end.job).stored.request.nodes > 1;
          if (is_gang && end.ending == Ending::kSucceeded) ++tally["gang succeeds"];
          jobs_.erase(end.job);
        },
        [](const auto&) {}};
    for (const Action& action : scheduler_->Apply(std::move(events), now_))
      std::visit(take, action);
  }

  std::mt19937_64 random_;
  const absl::Duration gang_timeout_;
  absl::Time now_ = absl::UnixEpoch();
  absl::Time last_restart_;
  std::optional<Scheduler> scheduler_;
  std::map<JobId, SimulatedJob> jobs_;
  int64_t last_id_ = 0;
};

TEST(GangSimulationTest, GangsNeverDeadlockAndAllThatFitFinish) {
  const char* one = std::getenv("TRAINSHED_SEED");
  const char* count = std::getenv("TRAINSHED_SEEDS");
  const uint64_t first = one == nullptr ? 1 : std::stoull(one);
  const uint64_t last = one != nullptr || count == nullptr ? first : std::stoull(count);
  int dead_nodes = 0;
  for (uint64_t seed = first; seed <= last; ++seed) {
    SCOPED_TRACE(absl::StrCat("to replay: TRAINSHED_SEED=", seed));
    GangSimulation simulation(seed, kGangTimeout);
    simulation.Run();
    ASSERT_THAT(simulation.breaches, IsEmpty());
    for (const char* kind : {"restart", "gives back", "gang succeeds"}) {
      EXPECT_GE(simulation.tally[kind], 10) << kind;
    }
    dead_nodes += simulation.tally["dead node"];
  }
  if (one == nullptr) EXPECT_GT(dead_nodes, 0);
}

TEST(GangSimulationTest, AGangThatNeverGivesItsNodesBackIsCaught) {
  GangSimulation simulation(/*seed=*/1, /*gang_timeout=*/absl::Hours(1000));
  simulation.Run();
  EXPECT_THAT(simulation.breaches, Contains(HasSubstr("too long")));
}

}  // namespace
}  // namespace trainshed::scheduler::simulation
