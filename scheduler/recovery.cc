#include "scheduler/recovery.h"

#include <algorithm>
#include <utility>

#include "absl/strings/str_cat.h"
#include "base/text.h"
#include "scheduler/budget.h"

namespace trainshed::scheduler {
namespace {

constexpr absl::Duration kLongestBackoff = absl::Seconds(30);
constexpr absl::Duration kLongestOutageBackoff = absl::Minutes(10);

// Nothing before the first retry, then 1 s, doubling.
absl::Duration Backoff(int earlier_retries) {
  if (earlier_retries == 0) return absl::ZeroDuration();
  return std::min(kLongestBackoff, absl::Seconds(1 << std::min(earlier_retries - 1, 8)));
}

std::string When(absl::Duration delay) {
  return delay == absl::ZeroDuration() ? "now"
                                       : absl::StrCat("in ", trainshed::FormatDuration(delay));
}

// Decides one attempt's recovery, and keeps the job's history in step.
class RecoveryTable {
 public:
  RecoveryTable(const Job& job, const Attempt& attempt, const Outcome& outcome,
                const Circumstances& circumstances)
      : request_(job.request),
        attempt_(attempt),
        outcome_(outcome),
        circumstances_(circumstances),
        history_(job.history) {
    history_.run_time += outcome.run_time;
    if (outcome.made_progress) {
      history_.crashes = 0;
      history_.lost_workers = 0;
      history_.last_signature.clear();
    }
  }

  Recovery Decide() {
    const std::optional<Stop> stop = EffectiveStop(attempt_, outcome_);
    const bool succeeded = !stop && outcome_.cause == Cause::kNone;
    if (succeeded && !request_.on_demand) return End(Ending::kSucceeded);
    if (attempt_.stop && attempt_.stop->kind == StopKind::kCancel) return End(Ending::kCancelled);
    if (!outcome_.no_retry.empty() && !request_.on_demand) return Fail(outcome_.no_retry);
    // A parking that the driver has botched costs no more than a stop would have.
    const bool lost_making_way = outcome_.cause == Cause::kWorkerLost && attempt_.parking &&
                                 attempt_.parking->reason == ParkReason::kPreempted;
    if (stop ? stop->kind == StopKind::kPreempt : lost_making_way) {
      ++history_.preemptions;
      if (history_.run_time >= request_.timeout) return Fail("it has used up its timeout");
      return Retry("It goes back to the queue, at no cost in retries.");
    }
    Recovery recovery = stop ? AfterStop(*stop) : AfterFailure();
    if (request_.on_demand) {
      // What the table has learned about its next budget still holds. But it may never be asked to
      // do the same again, so it waits only for what it takes to start.
      history_.host.needed =
          std::min({history_.host.needed, attempt_.host().budget, kSmallestHostGuess});
      recovery = Retry("It starts again when a client connects.");
    } else if (recovery.ending) {
      return recovery;
    } else if (request_.retries == 0) {
      return Fail("its retries are set to 0");
    }
    if (history_.attempts - history_.preemptions >= request_.max_attempts) {
      return Fail(absl::StrCat("it has had ", Count(history_.attempts, "attempt"), ", its limit"));
    }
    if (history_.run_time >= request_.timeout) return Fail("it has used up its timeout");
    return recovery;
  }

 private:
  Recovery AfterFailure() {
    if (!outcome_.set_aside.empty()) {
      return Retry(
          absl::StrCat("Retrying without ", outcome_.set_aside,
                       ", which seems half written and is kept with this attempt's files."));
    }
    switch (outcome_.cause) {
      case Cause::kHostOom:
        if (outcome_.machine_ran_out) return AfterCrash();
        if (outcome_.hit_budget) return AfterOutgrowing(Host(), /*needed=*/0);
        return HalveMicrobatch("the system refused the allocation, so no budget would help");
      case Cause::kDeviceOom:
        return AfterDeviceOom();
      case Cause::kNativeCrash:
      case Cause::kHang:
      case Cause::kCollectiveFailure:
      case Cause::kKilled:
        return AfterCrash();
      case Cause::kDeviceFault:
        for (const Share& gpu : attempt_.gpus()) history_.faulted_gpus.insert(gpu.device);
        return AfterCrash();
      case Cause::kTransientIo:
        return AfterTransientError();
      case Cause::kWorkerLost:
      case Cause::kPreempted:
        return AfterLostWorker();
      case Cause::kTimeout:
        return Fail("it has used up its timeout");
      case Cause::kCancelled:
        return End(Ending::kCancelled);
      case Cause::kKernelUnavailable:
      case Cause::kDevicePlacement:
      case Cause::kDriverMismatch:
        if (!request_.gpu.fallback_cpu || attempt_.gpus().empty()) break;
        history_.fell_back = true;
        return Retry("Retrying on the CPU, at no cost in retries.");
      case Cause::kNone:
      case Cause::kUserError:
      case Cause::kMissingDependency:
      case Cause::kDiskFull:
      case Cause::kShmExhausted:
        break;
    }
    return Fail("another attempt would fail in the same way");
  }

  // One kind of memory that the attempt had.
  struct Memory {
    const Share& share;
    std::optional<Cap> cap;
    Bytes peak;
    // The most that a next attempt could be given.
    Bytes offered;
    BudgetFloor& floor;
  };

  Memory Host() {
    return {attempt_.host(), request_.HostCap(!attempt_.gpus().empty()), outcome_.peak,
            circumstances_.host_offered, history_.host};
  }

  // All of a job's GPUs get the same budget at the start, so the fullest speaks for them.
  Memory Gpu() {
    const Share& share = *std::ranges::max_element(attempt_.gpus(), {}, &Share::budget);
    const auto [capacity, offered] = circumstances_.gpu;
    // A desktop's small part never comes free, but another training run's large one does.
    return {share, request_.gpu.kinds.at(share.kind), outcome_.gpu_peak,
            offered < capacity - capacity / 4 ? capacity : offered, history_.gpu};
  }

  // Cancels never get here, and the failure of a worker is judged by its own cause.
  Recovery AfterStop(const Stop& stop) {
    const Memory memory = stop.device == kHost ? Host() : Gpu();
    if (stop.kind == StopKind::kPressure) return AwaitRoom(memory);
    const bool hopeless =
        stop.device == kHost ? stop.kind == StopKind::kOutgrown : memory.peak > memory.offered;
    if (hopeless) return AfterCeiling(memory);
    return Enlarge(memory, stop.device == kHost ? 0 : std::max(memory.peak, outcome_.gpu_needed));
  }

  Recovery AwaitRoom(const Memory& memory) {
    BudgetFloor& floor = memory.floor;
    floor.wanted = std::max(floor.wanted, WithMargin(memory.peak, memory.share.kind));
    floor.needed = std::max(floor.needed, std::min(memory.peak, memory.share.budget));
    return Retry("It goes back to the queue until there is room, at no cost in retries.");
  }

  Recovery AfterDeviceOom() {
    if (attempt_.gpus().empty()) return HalveMicrobatch("the same allocation would fail again");
    const Memory gpu = Gpu();
    const Bytes needed = outcome_.gpu_needed;
    const Bytes smallest = std::ranges::min(attempt_.gpus(), {}, &Share::budget).budget;
    if (needed > smallest) return AfterOutgrowing(gpu, needed);
    if (!circumstances_.squeezed) {
      return HalveMicrobatch(
          "its budget was not what refused the allocation, so no budget would help");
    }
    gpu.floor.needed = std::max(gpu.floor.needed, needed);
    return AwaitRoom(gpu);
  }

  // `needed` is the least that would have done, or 0 if that is not known.
  Recovery AfterOutgrowing(const Memory& memory, Bytes needed) {
    const Bytes budget = memory.share.budget;
    if (memory.share.source == BudgetSource::kDeclared) {
      return HalveMicrobatch(
          absl::StrCat("its declared budget of ", FormatSize(budget), " is a hard cap"));
    }
    const Bytes ceiling =
        memory.cap ? std::min(memory.cap->preferred, memory.offered) : memory.offered;
    if (needed > ceiling) {
      return HalveMicrobatch(absl::StrCat("it needs ", FormatSize(needed), ", and can be given ",
                                          FormatSize(ceiling), " at most"));
    }
    if (needed == 0 && ceiling < std::max(budget, memory.peak) + kSmallestGrowth) {
      return AfterCeiling(memory);
    }
    if (!memory.cap) return Enlarge(memory, needed);
    memory.floor.needed = std::min(std::max(Grown(budget), needed), ceiling);
    return Retry(absl::StrCat("Retrying with at least ", FormatSize(memory.floor.needed), "."));
  }

  Recovery AfterCeiling(const Memory& memory) {
    const Bytes budget = memory.share.budget;
    memory.floor.wanted = std::max(memory.floor.wanted, budget);
    return HalveMicrobatch(
        absl::StrCat("it needs more than ", FormatSize(budget), ", the most that it can be given"));
  }

  Recovery Enlarge(const Memory& memory, Bytes needed) {
    // With several GPUs, the budget that was too small need not be the largest.
    const Bytes budget = needed == 0 ? memory.share.budget : std::min(memory.share.budget, needed);
    BudgetFloor& floor = memory.floor;
    floor.wanted = std::max({floor.wanted, Grown(std::max(budget, memory.peak)),
                             needed == 0 ? 0 : WithMargin(needed, memory.share.kind)});
    // A host budget was found too small by an unknown amount. The same size would fail again, and
    // all that jobs can have may never be free.
    if (needed == 0) {
      needed = budget + std::clamp<Bytes>((memory.offered - budget) / 2, 0, budget / 4);
    }
    floor.needed = std::max(floor.needed, std::min(std::max(budget, needed), memory.offered));
    return Retry(absl::StrCat("It goes back to the queue for a budget of ",
                              FormatSize(std::min(floor.wanted, memory.offered)),
                              ", at no cost in retries."));
  }

  Recovery HalveMicrobatch(std::string_view why_nothing_else_helps) {
    if (history_.microbatch <= 1) return Fail(why_nothing_else_helps);
    history_.microbatch /= 2;
    return Retry(absl::StrCat("Retrying with a microbatch of ", history_.microbatch, "."));
  }

  Recovery AfterCrash() {
    const bool repeated =
        !outcome_.signature.empty() && outcome_.signature == history_.last_signature;
    if (repeated) {
      return Fail(absl::StrCat("it failed in the same way twice, with no progress between",
                               ClearMemoryOfBlame()));
    }
    history_.last_signature = outcome_.signature;
    return UseRetry(Backoff(history_.crashes));
  }

  // The same error twice says only that the outage goes on. The waits are 2 s, 10 s, 50 s and so
  // on.
  Recovery AfterTransientError() {
    absl::Duration delay = absl::Seconds(2);
    for (int earlier = 0; earlier < history_.crashes && delay < kLongestOutageBackoff; ++earlier)
      delay *= 5;
    return UseRetry(std::min(delay, kLongestOutageBackoff));
  }

  Recovery UseRetry(absl::Duration delay) {
    // With no retries at all, Decide() gives the plainer reason.
    if (request_.retries > 0 && history_.crashes >= request_.retries) {
      return Fail(absl::StrCat("it failed ", history_.crashes + 1,
                               " times with no progress, and has no retries left"));
    }
    ++history_.crashes;
    return Retry(absl::StrCat("Retrying ", When(delay), " (retry ", history_.crashes, " of ",
                              request_.retries, ")."),
                 delay);
  }

  // People try ever smaller batches for days, unless they are told that it is no use.
  std::string ClearMemoryOfBlame() const {
    const Bytes budget = attempt_.host().budget;
    if (outcome_.cause == Cause::kHostOom || NearEdge(outcome_.peak, budget)) return "";
    const std::string figures =
        absl::StrCat(" is not the reason, as it peaked at ", FormatSize(outcome_.peak), " of its ",
                     FormatSize(budget));
    if (attempt_.gpus().empty() || outcome_.gpu_needed > 0 || circumstances_.squeezed) {
      return "; host memory" + figures;
    }
    return absl::StrCat("; memory", figures, " on the host, and at ", FormatSize(outcome_.gpu_peak),
                        " on its GPU, where it was refused nothing");
  }

  Recovery AfterLostWorker() {
    if (history_.lost_workers >= kMaxLostWorkers) {
      return Fail(absl::StrCat("its worker was lost ", history_.lost_workers + 1, " times"));
    }
    const absl::Duration delay = Backoff(history_.lost_workers++);
    return Retry(absl::StrCat("Retrying ", When(delay), ", at no cost in retries."), delay);
  }

  Recovery Retry(std::string sentence, absl::Duration delay = absl::ZeroDuration()) const {
    return {.delay = delay, .sentence = std::move(sentence), .history = history_};
  }

  Recovery Fail(std::string_view why) const {
    const bool name_holders =
        outcome_.cause == Cause::kDeviceOom && !circumstances_.gpu_holders.empty();
    return {.ending = Ending::kFailed,
            .sentence = absl::StrCat("Not retried: ", why,
                                     name_holders ? "; " + circumstances_.gpu_holders : "", "."),
            .history = history_};
  }

  Recovery End(Ending ending) const { return {.ending = ending, .history = history_}; }

  const Request& request_;
  const Attempt& attempt_;
  const Outcome& outcome_;
  const Circumstances& circumstances_;
  History history_;
};

}  // namespace

std::optional<Stop> EffectiveStop(const Attempt& attempt, const Outcome& outcome) {
  // A worker that does not obey a stop is killed, and so is lost.
  const bool stopped = outcome.obeyed_stop || outcome.cause == Cause::kWorkerLost;
  const bool by_itself = attempt.stop && attempt.stop->kind == StopKind::kWorkerFailed;
  return stopped && !by_itself ? attempt.stop : std::nullopt;
}

Recovery Recover(const Job& job, const Outcome& outcome, const Circumstances& circumstances) {
  return RecoveryTable(job, job.attempt.value(), outcome, circumstances).Decide();
}

}  // namespace trainshed::scheduler
