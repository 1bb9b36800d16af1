#pragma once

#include <map>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "absl/functional/overload.h"
#include "gtest/gtest.h"
#include "scheduler/host/host_pool.h"
#include "scheduler/scheduler.h"

namespace trainshed::scheduler {

// A scheduler with 8 GiB and 4 CPUs for jobs, a clock that the test moves, and a record of what has
// been decided about each job.
class SchedulerTest : public testing::Test {
 protected:
  struct Seen {
    bool running = false;
    int attempts = 0;
    Bytes budget = 0;
    BudgetSource source = BudgetSource::kFirstRun;
    int microbatch = 0;
    std::optional<Stop> stop;
    Cause cause = Cause::kNone;
    std::string recovery;
    std::optional<Ending> ending;
    std::string summary;
    std::vector<Share> gpus;
    std::string placement;
    int threads = 0;
    std::optional<Parking> parking;
  };

  static Request Declared(Bytes size) { return {.memory = Cap{size, size}}; }

  JobId Submit(Request request = {}, int microbatch = 0) {
    const JobId id{++last_id_};
    Apply(Submitted{
        {.id = id, .request = std::move(request), .history = {.microbatch = microbatch}}});
    return id;
  }

  void Use(JobId job, Bytes used) { Apply(UsageReported{job, seen_[job].attempts, used, used}); }

  void Pause(JobId job, bool has_checkpoint = false) {
    const Bytes budget = seen_[job].budget;
    Apply(UsageReported{job, seen_[job].attempts, budget + 1, budget + 1, budget, has_checkpoint});
  }

  // As Pause, for a job without a checkpoint that has run for so long.
  void PauseAfter(JobId job, absl::Duration run_time) {
    const Bytes budget = seen_[job].budget;
    Apply(UsageReported{.job = job,
                        .attempt = seen_[job].attempts,
                        .used = budget + 1,
                        .paused_at = budget,
                        .run_time = run_time});
  }

  // Lets the job grow for as long as it is given more, or until it uses `size`.
  void GrowTo(JobId job, Bytes size) {
    for (Bytes budget = 0; std::exchange(budget, seen_[job].budget) != seen_[job].budget;) {
      budget >= size ? Use(job, size) : Pause(job);
    }
  }

  void KeepBusy(JobId job) {
    Apply(UsageReported{.job = job, .attempt = seen_[job].attempts, .used = MiB(1), .busy = true});
  }

  void End(JobId job, Outcome outcome = {}) {
    Apply(AttemptGone{job, seen_[job].attempts, std::move(outcome)});
  }

  void Obey(JobId job) {
    End(job, {.cause = Cause::kCancelled, .peak = seen_[job].budget, .obeyed_stop = true});
  }

  void OthersHold(Bytes size) {
    Apply(HostMeasured{
        {GiB(9) - scheduler_.Devices().front().used - size, "browser (pid 7, 3 GiB)"}});
  }

  void Pass(absl::Duration time) {
    now_ += time;
    Record(scheduler_.Apply({}, now_));
  }

  void Apply(Event event) { Record(scheduler_.Apply({std::move(event)}, now_)); }

  const Seen& Of(JobId job) { return seen_[job]; }
  std::string Why(JobId job) const { return scheduler_.WaitReason(job); }

  absl::Time now_ = absl::UnixEpoch();
  Scheduler scheduler_{
      {.cpus = 4}, HostPoolOf({.total = GiB(9), .headroom = GiB(1)}), {}, {}, now_};

 private:
  void Record(const std::vector<Action>& actions) {
    const absl::Overload record{
        [&](const StartAttempt& start) {
          Seen& seen = seen_[start.job];
          const Share& host = start.shares.front();
          seen = {true, start.attempt, host.budget,  host.source, start.microbatch,
                  {},   seen.cause,    seen.recovery};
          seen.gpus.assign(start.shares.begin() + 1, start.shares.end());
          seen.placement = start.placement;
          seen.threads = start.threads;
        },
        [&](const SetParking& change) { seen_[change.job].parking = change.parking; },
        [&](const SetBudget& change) {
          Seen& seen = seen_[change.job];
          (change.share == 0 ? seen.budget : seen.gpus.at(change.share - 1).budget) = change.budget;
        },
        [&](const StopAttempt& order) { seen_[order.job].stop = order.stop; },
        [&](const EndAttempt& end) {
          seen_[end.job].running = false;
          seen_[end.job].cause = end.cause;
          seen_[end.job].recovery = end.recovery;
        },
        [&](const EndJob& end) {
          seen_[end.job].ending = end.ending;
          seen_[end.job].summary = end.summary;
        },
        [](const auto& /*profile_change*/) {}};
    for (const Action& action : actions) std::visit(record, action);
  }

  int64_t last_id_ = 0;
  std::map<JobId, Seen> seen_;
};

}  // namespace trainshed::scheduler
