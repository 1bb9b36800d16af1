#include "scheduler/wait_reason.h"

#include "absl/strings/str_cat.h"
#include "scheduler/fair_share.h"

namespace trainshed::scheduler {
namespace {

std::string ExplainReady(const State& state, const Pool& pool, const Entry& entry) {
  const Owner& owner = state.OwnerOf(entry.job);
  if (state.way && state.way->job == entry.job.id)
    return "waiting for preemptible jobs to make way";
  const std::string over_quota = QuotaObstacle(owner.quota, owner.holding, pool.NeedOf(entry));
  if (!over_quota.empty()) return "waiting within a quota: " + over_quota;
  if (std::string shortage = pool.ExplainShortage(entry); !shortage.empty()) return shortage;
  if (std::ssize(state.running) >= state.config.max_running) {
    return absl::StrCat("waiting for a job to end: the server runs at most ",
                        state.config.max_running, " at once");
  }
  if (state.way)
    return absl::StrCat("waiting behind ", NameOf(state.way->job),
                        ", which others are making way for");
  if (state.gathering_for) {
    return absl::StrCat("waiting behind ", NameOf(*state.gathering_for),
                        ", which has been passed too often");
  }
  return "waiting for its turn in the queue";
}

// For an attempt that is suspended or idle: what has become of its GPU memory.
std::string ExplainRest(const Pool& pool, const Entry& entry) {
  const Attempt& attempt = entry.attempt();
  std::string rest = entry.job.suspended ? "suspended" : "idle";
  if (attempt.gpus().empty()) return rest;
  if (attempt.IsAt(ParkStep::kParked)) return rest + ", with its GPU memory parked on the host";
  const std::string obstacle = attempt.parking ? "" : pool.ParkObstacle(entry);
  if (obstacle.empty()) return rest + ", and its GPU memory is being parked";
  return absl::StrCat(rest, "; it keeps its GPU memory, as ", obstacle);
}

}  // namespace

std::string ExplainWait(const State& state, const Pool& pool, const Entry& entry) {
  if (const std::optional<Attempt>& attempt = entry.job.attempt) {
    if (attempt->stop) return "stopping: " + attempt->stop->reason;
    if (entry.job.suspended || attempt->idle) return ExplainRest(pool, entry);
    return pool.ExplainShortage(entry);
  }
  if (entry.job.suspended) return "suspended";
  if (!entry.awaited.empty()) {
    std::string jobs = NameOf(*entry.awaited.begin());
    if (entry.awaited.size() > 1)
      absl::StrAppend(&jobs, " and ", entry.awaited.size() - 1, " more");
    return absl::StrCat("waiting for ", jobs, " to succeed");
  }
  if (entry.dormant) return "waiting for a client to connect";
  if (state.draining) return "waiting for the next server: this one is draining";
  if (entry.retry_time) return "waiting a moment before its retry";
  if (const int most = entry.job.request.max_parallel; most > 0 && !entry.has_slot) {
    return absl::StrCat("waiting for a run of its sweep to end: --max-parallel is ", most);
  }
  return ExplainReady(state, pool, entry);
}

std::string NameOf(JobId job) { return absl::StrCat("job ", static_cast<int64_t>(job)); }

}  // namespace trainshed::scheduler
