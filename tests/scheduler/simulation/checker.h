#pragma once

#include <map>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "tests/scheduler/simulation/world.h"

namespace trainshed::scheduler::simulation {

// Holds a scheduler to promises 1, 3, 5, 6 and 10 of docs/architecture.md, and to the quotas. It
// judges by the world, and never by the scheduler's own figures.
class Checker {
 public:
  explicit Checker(const World* world) : world_(*world) {}

  // Each comes before the world takes the action in. `gone` is the job whose processes have just
  // ended, if any.
  void Before(const StartAttempt& start);
  void Before(const SetBudget& change);
  void Before(const SetParking& change);
  void Before(const StopAttempt& request);
  void Before(const EndAttempt& end, std::optional<JobId> gone);
  void Before(const EndJob& end);

  // After each step.
  void CheckStep(const Scheduler& scheduler);
  // After a long time with no new job or fault, in which every job that could end has.
  void CheckRest(const Scheduler& scheduler);

  // Whether the queued job would surely fit beside what is running.
  bool Fits(const SimulatedJob& job) const;

  void Expect(bool holds, int promise, JobId job, std::string_view otherwise);
  // Each as "promise 3, job 7: stopped inside its budget".
  const std::vector<std::string>& breaches() const { return breaches_; }

 private:
  Bytes Charged(const std::string& device) const;
  // What jobs may have of the device in all.
  Bytes Offered(const std::string& device) const;
  Bytes Free(const std::string& device) const { return Offered(device) - Charged(device); }
  Holding HoldingOf(std::optional<std::string_view> owner) const;
  bool IsExcluded(const GpuRequest& request, const std::string& gpu) const;
  bool FitsGpus(const SimulatedJob& job) const;
  bool FitsCluster(const SimulatedJob& job) const;
  bool MayHaveToYield(const SimulatedJob& job) const;
  // Whether the limit of its sweep, or the CPUs that similar jobs keep busy, may hold it back.
  bool WaitsForItsKind(const SimulatedJob& job) const;
  int CountRunningOfSweep(const Request& request) const;

  const World& world_;
  std::vector<std::string> breaches_;
};

}  // namespace trainshed::scheduler::simulation
