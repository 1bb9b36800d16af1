#include "scheduler/wait_reason.h"

#include "absl/strings/str_cat.h"
#include "scheduler/fair_share.h"

namespace trainshed::scheduler {
namespace {

std::string ExplainReady(const State& state, const Pool& pool, const Entry& entry) {
  const Owner& owner = state.OwnerOf(entry.job);
  const std::string over_quota = QuotaObstacle(owner.quota, owner.holding, pool.NeedOf(entry));
  if (!over_quota.empty()) return "waiting within a quota: " + over_quota;
  if (std::string shortage = pool.ExplainShortage(entry); !shortage.empty()) return shortage;
  if (std::ssize(state.running) >= state.config.max_running) {
    return absl::StrCat("waiting for a job to end: the server runs at most ",
                        state.config.max_running, " at once");
  }
  if (state.gathering_for) {
    return absl::StrCat("waiting behind ", NameOf(*state.gathering_for),
                        ", which has been passed too often");
  }
  return "waiting for its turn in the queue";
}

}  // namespace

std::string ExplainWait(const State& state, const Pool& pool, const Entry& entry) {
  if (const std::optional<Attempt>& attempt = entry.job.attempt) {
    return attempt->stop ? "stopping: " + attempt->stop->reason : pool.ExplainShortage(entry);
  }
  if (!entry.awaited.empty()) {
    std::string jobs = NameOf(*entry.awaited.begin());
    if (entry.awaited.size() > 1)
      absl::StrAppend(&jobs, " and ", entry.awaited.size() - 1, " more");
    return absl::StrCat("waiting for ", jobs, " to succeed");
  }
  if (entry.dormant) return "waiting for a client to connect";
  if (state.draining) return "waiting for the next server: this one is draining";
  if (entry.retry_time) return "waiting a moment before its retry";
  return ExplainReady(state, pool, entry);
}

std::string NameOf(JobId job) { return absl::StrCat("job ", static_cast<int64_t>(job)); }

}  // namespace trainshed::scheduler
