#pragma once

#include <map>
#include <memory>
#include <random>
#include <string>
#include <vector>

#include "tests/scheduler/simulation/checker.h"
#include "tests/scheduler/simulation/world.h"

namespace trainshed::scheduler::simulation {

// Throws random events at a scheduler, and now and then replaces it with one that knows only what
// was stored. It stops at the first step that breaks a promise.
class Simulation {
 public:
  // `pause_limit` is the scheduler's, which the checks do not go by.
  Simulation(Setting setting, uint64_t seed, absl::Duration pause_limit = kPauseLimit);

  // Stretches of turmoil, each followed by a rest in which the queue must move as far as it can
  // while some jobs never end. At last those are cancelled, and every job must end.
  void Run(int events);

  const std::vector<std::string>& breaches() const { return checker_.breaches(); }
  // How often each kind of thing has happened.
  const std::map<std::string, int>& tally() const { return tally_; }

 private:
  int64_t Between(int64_t least, int64_t most);
  bool Chance(int percent) { return Between(0, 99) < percent; }
  JobId AnyJob();
  std::vector<JobId> Running() const;
  bool broken() const { return !breaches().empty(); }

  void Disturb();
  void Rest();
  void Finish();

  void Submit(SimulatedJob job);
  SimulatedJob RandomJob();
  void RequestGpus(SimulatedJob& job);
  void Cancel(JobId id);
  void Wake(JobId id);
  void Update(JobId id);
  void ChangeSurroundings();
  void ReportLate();
  void Fail(JobId id);
  void Work(JobId id, bool may_finish);
  void Report(SimulatedJob& job, bool busy);
  // Each returns how the attempt ends, if this is its end.
  std::optional<Outcome> UseHost(SimulatedJob& job);
  std::optional<Outcome> UseGpus(SimulatedJob& job);
  std::optional<Outcome> MoveMemory(SimulatedJob& job);
  void TryToPlace(JobId id);
  void EndAttemptOf(JobId id, Outcome outcome);
  void Restart();

  void Step(std::vector<Event> events);
  void AddReadings(std::vector<Event>& events) const;
  void Take(const Action& action);

  std::mt19937_64 random_;
  const absl::Duration pause_limit_;
  World world_;
  Checker checker_{&world_};
  std::unique_ptr<Scheduler> scheduler_;
  std::optional<JobId> gone_;
  int64_t last_id_ = 0;
  int64_t starts_ = 0;
  int64_t changes_ = 0;
  int events_ = 0;
  std::map<std::string, int> tally_;
};

}  // namespace trainshed::scheduler::simulation
