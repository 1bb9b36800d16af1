#include "scheduler/cluster/gangs.h"

#include <algorithm>

#include "absl/strings/str_cat.h"
#include "scheduler/wait_reason.h"

namespace trainshed::scheduler {
namespace {

// Kubernetes gives pods their nodes well within this time, if there is room. So it is also long
// enough for other pods to take the nodes that a gang has given back.
constexpr absl::Duration kTimeToPlace = absl::Seconds(10);
// So many times the timeout are allowed for pods that have their nodes to start, since an image
// may take long to pull. A node that is dead, but still listed, would never start one.
constexpr int kTimeoutsToStart = 6;

}  // namespace

bool HasNoLargerPods(const Attempt& small, int small_cpus, const Attempt& large, int large_cpus) {
  if (small.gpus().empty() != large.gpus().empty() || small_cpus > large_cpus) return false;
  return small.shares.size() <= large.shares.size() &&
         std::equal(small.shares.begin(), small.shares.end(), large.shares.begin(),
                    [](const Share& a, const Share& b) { return a.budget <= b.budget; });
}

bool Gangs::Shape::FitsWithin(const Job& job, const Attempt& other) const {
  return attempt.workers <= other.workers &&
         HasNoLargerPods(attempt, cpus, other, job.request.cpus);
}

std::string Gangs::Obstacle(const Job& job, const Attempt& attempt) const {
  if (attempt.workers == 1) return "";
  const auto is_no_larger = [&](const Shape& shape) { return shape.FitsWithin(job, attempt); };
  const std::string wait = absl::StrCat("waiting for ", attempt.workers, " nodes at once: ");
  if (unplaced_.empty()) {
    if (std::ranges::none_of(waited_in_vain_, is_no_larger)) return "";
    return wait + "too few were free, and it will try again";
  }
  const Gathering& first = gathering_.at(unplaced_.front());
  // A trial at once would race the first gang for nodes that are free.
  const bool may_try = unplaced_.size() == 1 && state_.now - first.since >= TrialTime() / 4 &&
                       !is_no_larger({first.entry->attempt(), first.entry->job.request.cpus}) &&
                       std::ranges::none_of(tried_in_vain_, is_no_larger);
  return may_try ? "" : absl::StrCat(wait, NameOf(unplaced_.front()), " gets its own first");
}

void Gangs::Open(Entry& entry) {
  const Attempt& attempt = entry.attempt();
  if (attempt.workers == 1 || attempt.claimed == attempt.workers) return;
  gathering_[entry.job.id] = {&entry, state_.now};
  if (attempt.placed < attempt.workers) unplaced_.push_back(entry.job.id);
}

void Gangs::Count(Entry& entry, const GangCounted& count) {
  const auto found = gathering_.find(entry.job.id);
  if (found == gathering_.end()) return;
  Attempt& attempt = entry.attempt();
  if (count.placed > attempt.placed && (attempt.placed == 0 || count.placed == attempt.workers)) {
    found->second.since = state_.now;
  }
  attempt.placed = count.placed;
  attempt.claimed = count.claimed;
  if (attempt.placed == attempt.workers) std::erase(unplaced_, entry.job.id);
  if (attempt.claimed == attempt.workers) gathering_.erase(found);
}

void Gangs::Close(const Entry& entry) {
  const bool was_first = !unplaced_.empty() && unplaced_.front() == entry.job.id;
  const bool was_on_trial = std::erase(unplaced_, entry.job.id) > 0 && !was_first;
  gathering_.erase(entry.job.id);
  if (!was_on_trial) next_trials_ = state_.now;
  const Attempt& attempt = entry.attempt();
  if (!attempt.stop || attempt.stop->kind != StopKind::kGiveBack) return;
  tried_in_vain_.push_back({attempt, entry.job.request.cpus});
  if (!was_first) return;
  waited_in_vain_.push_back(tried_in_vain_.back());
  last_wait_end_ = state_.now;
}

void Gangs::GiveBackLateGangs() {
  // Or a stream of smaller gangs would keep the turn among themselves.
  if (unplaced_.empty() && state_.now >= last_wait_end_ + timeout_) waited_in_vain_.clear();
  for (auto& [id, gang] : gathering_) {
    const Attempt& attempt = gang.entry->attempt();
    const bool has_all = attempt.placed == attempt.workers;
    const bool is_first = !has_all && id == unplaced_.front();
    const absl::Duration limit = has_all    ? kTimeoutsToStart * timeout_
                                 : is_first ? timeout_
                                            : TrialTime();
    if (attempt.stop || state_.now - gang.since < limit) continue;
    // With no node it harms nobody, and it keeps its place with Kueue or an autoscaler.
    if (is_first && attempt.placed == 0 && !AnyIsQueued()) {
      gang.since = state_.now;
      continue;
    }
    GiveBack(*gang.entry,
             absl::StrCat("only ", has_all ? attempt.claimed : attempt.placed, " of its ",
                          attempt.workers, has_all ? " pods started in " : " pods got a node in ",
                          trainshed::FormatDuration(limit)));
  }
}

void Gangs::EndPass() {
  if (unplaced_.empty() && state_.now >= last_wait_end_ + TrialTime()) waited_in_vain_.clear();
  if (unplaced_.size() < 2 && state_.now >= next_trials_) {
    tried_in_vain_.clear();
    // Pods that are not ours may leave too.
    next_trials_ = state_.now + timeout_;
  }
}

bool Gangs::AnyIsQueued() const {
  return std::ranges::any_of(state_.jobs, [](const auto& pair) {
    const Entry& entry = pair.second;
    return entry.job.request.nodes > 1 && !entry.job.attempt && !entry.job.suspended &&
           entry.awaited.empty();
  });
}

absl::Duration Gangs::TrialTime() const { return std::min(kTimeToPlace, timeout_); }

void Gangs::GiveBack(Entry& entry, const std::string& reason) {
  state_.RequestStop(entry.job, {.kind = StopKind::kGiveBack,
                                 .summary = absl::StrCat("It gave its nodes back: ", reason, "."),
                                 .cause = Cause::kWorkerLost,
                                 .reason = reason + ", so it gives its nodes back"});
}

}  // namespace trainshed::scheduler
