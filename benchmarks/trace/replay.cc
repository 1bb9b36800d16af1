#include "benchmarks/trace/replay.h"

#include <algorithm>
#include <array>
#include <map>
#include <optional>
#include <utility>

#include "absl/strings/str_cat.h"
#include "base/status_macros.h"
#include "scheduler/host/host_pool.h"
#include "scheduler/scheduler.h"

namespace trainshed::trace {
namespace {

using scheduler::JobId;

// Importing a framework and opening the data, before the GPU is touched.
constexpr int kStartSeconds = 10;
// Workers report a change at once. Repeating the same every second would only slow the replay.
constexpr int kHeartbeatSeconds = 10;
constexpr Bytes kHostUse = GiB(2);
// Host memory and the limit on running jobs never decide anything here.
constexpr Bytes kHostSize = GiB(1 << 14);
const scheduler::Config kConfig{.cpus = 64, .max_running = 512};

// What a worker and its guard would know.
struct Running {
  const TraceJob* job = nullptr;
  int attempt = 0;
  int gpu = 0;
  Bytes budget = 0;
  bool stopped = false;
  int age_seconds = 0;
  double done_seconds = 0;
  Bytes used = 0;
  Bytes wanted = 0;
  absl::Duration waited;

  bool Computes() const { return used > 0 && wanted == 0; }
  Bytes Need() const {
    if (age_seconds <= kStartSeconds) return 0;
    return done_seconds >= job->peak_from * job->seconds ? job->peak : job->early;
  }
};

class Replayer {
 public:
  Replayer(const Trace& trace, Knowledge knowledge) : trace_(trace), knowledge_(knowledge) {}

  absl::StatusOr<Result> Run() {
    RETURN_IF_ERROR(Decide());
    while (ended_ < trace_.size()) {
      if (ended_ == submitted_) now_ = std::max(now_, ArrivalOf(submitted_));
      while (submitted_ < trace_.size() && ArrivalOf(submitted_) <= now_) RETURN_IF_ERROR(Submit());
      if (!events_.empty()) RETURN_IF_ERROR(Decide());
      if (running_.empty() && ended_ < submitted_) {
        return absl::InternalError("the scheduler stalled with jobs in its queue");
      }
      now_ += absl::Seconds(1);
      Work();
      if (!events_.empty()) RETURN_IF_ERROR(Decide());
    }
    result_.makespan_seconds = absl::ToDoubleSeconds(now_ - absl::UnixEpoch());
    return result_;
  }

 private:
  absl::Time ArrivalOf(size_t index) const {
    return absl::UnixEpoch() + absl::Seconds(trace_[index].arrival_seconds);
  }

  absl::Status Submit() {
    const TraceJob& job = trace_[submitted_++];
    scheduler::Request request{.profile_key = job.name,
                               .memory = scheduler::Cap{kHostUse, kHostUse}};
    request.gpu = {.kinds = {{scheduler::DeviceKind::kCuda, scheduler::Cap{job.peak, job.peak}}},
                   .exclusive = knowledge_ == Knowledge::kOneJobPerGpu,
                   .insists = true};
    RETURN_IF_ERROR(scheduler_.CheckFits(request));
    if (knowledge_ == Knowledge::kNone) request.gpu.kinds.begin()->second.reset();
    events_.emplace_back(
        scheduler::Submitted{{.id = JobId{static_cast<int64_t>(submitted_)}, .request = request}});
    return absl::OkStatus();
  }

  void Work() {
    const bool heartbeat = absl::ToUnixSeconds(now_) % kHeartbeatSeconds == 0;
    std::array<int, kGpus> computing{};
    for (const auto& [id, running] : running_) computing[running.gpu] += running.Computes() ? 1 : 0;
    std::erase_if(running_, [&](auto& pair) {
      auto& [id, running] = pair;
      if (running.Computes())
        running.done_seconds += 1 / (1 + kSlowdown * (computing[running.gpu] - 1));
      const std::pair before(running.used, running.wanted);
      std::optional<scheduler::Outcome> outcome = Advance(id, running);
      if (outcome) {
        outcome->gpu_peak = running.used;
        events_.emplace_back(scheduler::AttemptGone{id, running.attempt, *std::move(outcome)});
        return true;
      }
      if (!heartbeat && before == std::pair(running.used, running.wanted)) return false;
      events_.emplace_back(scheduler::UsageReported{id,
                                                    running.attempt,
                                                    kHostUse,
                                                    kHostUse,
                                                    0,
                                                    false,
                                                    {{running.used, running.used, running.wanted}},
                                                    /*has_collectives=*/false,
                                                    scheduler::Phase::kRunning,
                                                    absl::Seconds(running.done_seconds),
                                                    running.Computes()});
      return false;
    });
  }

  // The job asks again after a refusal, as PyTorch does, and dies of a second one.
  std::optional<scheduler::Outcome> Advance(JobId id, Running& running) const {
    ++running.age_seconds;
    if (running.stopped) return scheduler::Outcome{.cause = Cause::kCancelled, .obeyed_stop = true};
    const Bytes need = running.Need();
    if (need <= running.budget) {
      running.used = need;
      running.wanted = 0;
      running.waited = absl::ZeroDuration();
      const bool finished =
          need == running.job->peak && running.done_seconds >= running.job->seconds;
      return finished ? std::optional(scheduler::Outcome{}) : std::nullopt;
    }
    running.wanted = need;
    running.waited += absl::Seconds(1);
    const scheduler::GpuLimits gpu_limits = scheduler_.GpusOf(id).front().limits;
    if (need <= gpu_limits.trial_limit.value_or(gpu_limits.ceiling) &&
        running.waited <=
            scheduler::GpuWaitLimit(kConfig.pause_limit, /*on_demand=*/false, /*gpus=*/1)) {
      return std::nullopt;
    }
    return scheduler::Outcome{.cause = Cause::kDeviceOom, .gpu_needed = need};
  }

  absl::Status Decide() {
    std::array<scheduler::GpuReading, kGpus> readings;
    for (int gpu = 0; gpu < kGpus; ++gpu) {
      readings[gpu] = {.id = absl::StrCat(gpu),
                       .limits = {kGpuSize, kGpuHeadroom},
                       .taken = now_,
                       .used = 0,
                       .itemized = true};
    }
    for (const auto& [id, running] : running_) {
      scheduler::GpuReading& reading = readings[running.gpu];
      reading.jobs[id] = running.used;
      reading.used = reading.used.value_or(0) + running.used;
      if (reading.used > kGpuSize - kGpuHeadroom)
        return absl::InternalError("a GPU was overfilled");
    }
    for (scheduler::GpuReading& reading : readings) {
      events_.emplace_back(scheduler::GpuMeasured{std::move(reading)});
    }
    for (const scheduler::Action& action : scheduler_.Apply(std::exchange(events_, {}), now_)) {
      std::visit([this](const auto& kind) { On(kind); }, action);
    }
    return absl::OkStatus();
  }

  void On(const scheduler::StartAttempt& start) {
    const scheduler::Share& share = start.shares.back();
    running_[start.job] = {&trace_[static_cast<size_t>(start.job) - 1], start.attempt,
                           std::stoi(share.device), share.budget};
    if (start.attempt == 2) ++result_.requeued;
  }
  void On(const scheduler::SetBudget& change) { running_.at(change.job).budget = change.budget; }
  void On(const scheduler::StopAttempt& order) { running_.at(order.job).stopped = true; }
  void On(const scheduler::EndJob& end) {
    ++ended_;
    if (end.ending != scheduler::Ending::kSucceeded) ++result_.failed;
  }
  template <typename OnlyForTheStore>
  void On(const OnlyForTheStore& /*action*/) {}

  const Trace& trace_;
  const Knowledge knowledge_;
  absl::Time now_ = absl::UnixEpoch();
  scheduler::Scheduler scheduler_{kConfig, scheduler::HostPoolOf({kHostSize}), {}, {}, now_};
  std::vector<scheduler::Event> events_;
  std::map<JobId, Running> running_;
  size_t submitted_ = 0;
  size_t ended_ = 0;
  Result result_;
};

}  // namespace

absl::StatusOr<Result> Replay(const Trace& trace, Knowledge knowledge) {
  return Replayer(trace, knowledge).Run();
}

double LowerBoundSeconds(const Trace& trace) {
  double byte_seconds = 0;
  double last_end = 0;
  for (const TraceJob& job : trace) {
    byte_seconds += job.seconds * (static_cast<double>(job.early) * job.peak_from +
                                   static_cast<double>(job.peak) * (1 - job.peak_from));
    last_end = std::max(last_end, job.arrival_seconds + job.seconds);
  }
  return std::max(last_end, byte_seconds / (kGpus * static_cast<double>(kGpuSize - kGpuHeadroom)));
}

}  // namespace trainshed::trace
