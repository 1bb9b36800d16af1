#include "scheduler/queue.h"

#include <algorithm>
#include <set>
#include <tuple>
#include <utility>
#include <vector>

#include "absl/strings/str_cat.h"
#include "scheduler/fair_share.h"

namespace trainshed::scheduler {
namespace {

// Goes through one lane: first its head, and then the stretch at its bookmark.
class Cursor {
 public:
  explicit Cursor(Lane& lane) : lane_(&lane), next_(lane.ready.begin()) {}

  bool more() const { return next_ != lane_->ready.end() && skipped_ < 2 * kLookAhead; }
  const Turn& turn() const { return *next_; }

  void Take() {
    // Those behind it are likely to be next, so the bookmark stays here.
    if (skipped_ >= kLookAhead) lane_->bookmark = *next_;
    found_ = found_ || skipped_ >= kLookAhead;
    next_ = lane_->ready.erase(next_);
  }

  void Skip() {
    const Turn last = *next_++;
    if (++skipped_ == kLookAhead && lane_->bookmark > last) {
      next_ = lane_->ready.lower_bound(lane_->bookmark.value());
    }
    if (skipped_ < kLookAhead || found_) return;
    lane_->bookmark = next_ == lane_->ready.end() ? std::nullopt : std::optional(*next_);
  }

 private:
  Lane* lane_;
  std::set<Turn>::iterator next_;
  size_t skipped_ = 0;
  // A job has started from the second stretch.
  bool found_ = false;
};

// One owner's ready jobs.
struct Line {
  explicit Line(Owner& of) : owner(&of), cursors{Cursor(of.lanes[0]), Cursor(of.lanes[1])} {}

  bool more() const { return !closed && (cursors[0].more() || cursors[1].more()); }
  Cursor& first() {
    const bool second =
        !cursors[0].more() || (cursors[1].more() && cursors[1].turn() < cursors[0].turn());
    return cursors[second ? 1 : 0];
  }

  const Owner* owner;
  std::array<Cursor, 2> cursors;
  // The jobs that only the owner's quota keeps back. They claim no room from other owners.
  std::vector<Entry*> over_quota;
  bool closed = false;
};

class Admission {
 public:
  Admission(State& state, Pool& pool) : state_(state), pool_(pool), round_(pool.BeginRound()) {}

  void Run() {
    Holding whole = pool_.Capacity();
    whole.jobs = state_.config.max_running;
    whole.cpus = state_.config.cpus;
    if (state_.way) ServeFirst(state_.jobs.at(state_.way->job));
    for (auto& [name, owner] : state_.owners) {
      if (owner.HasReady() && &owner != kept_quota_) lines_.emplace_back(owner);
    }
    const int most = state_.config.max_running - (state_.way ? 1 : 0);
    while (std::ssize(state_.running) < most && round_->HasRoom()) {
      std::erase_if(lines_, [](const Line& line) { return !line.more(); });
      if (lines_.empty()) return;
      Advance(*std::ranges::min_element(lines_, {}, [&](const Line& line) {
        return std::tuple(DominantShare(line.owner->holding, whole), line.owner->last_start);
      }));
    }
  }

 private:
  // Starts the job that way was made for, or keeps the room from those that have just left it.
  void ServeFirst(Entry& entry) {
    const Owner& owner = state_.OwnerOf(entry.job);
    const bool over_quota = IsOverQuota(entry, owner.holding);
    std::optional<Pool::Placement> placement;
    if (!over_quota && std::ssize(state_.running) < state_.config.max_running) {
      placement = round_->Place(entry);
    }
    if (placement) {
      state_.Dequeue(entry);
      entry.no_way_until = absl::InfinitePast();
      Start(entry, *std::move(placement));
    } else if (state_.way.value().pending) {
      if (over_quota) kept_quota_ = &owner;
      return round_->KeepFor(entry, state_.way.value());
    }
    state_.way.reset();
  }

  // The runs of a sweep all ask for the same, so where one finds no room the next need not look.
  std::optional<Pool::Placement> Place(const Entry& entry) {
    const Job& job = entry.job;
    const bool is_fresh_run = job.request.group != 0 && job.history.attempts == 0;
    if (is_fresh_run && unplaced_run_ != nullptr && *unplaced_run_ == job.request) {
      return std::nullopt;
    }
    std::optional<Pool::Placement> placement = round_->Place(entry);
    if (!placement && is_fresh_run) unplaced_run_ = &job.request;
    return placement;
  }

  void Advance(Line& line) {
    Cursor& cursor = line.first();
    Entry& entry = state_.jobs.at(cursor.turn().job);
    entry.longest_run_seen = std::max(entry.longest_run_seen, state_.longest_run_ended);
    if (IsOverQuota(entry, line.owner->holding)) {
      cursor.Skip();
      line.over_quota.push_back(&entry);
      CloseIfStarved(entry, line);
    } else if (std::optional<Pool::Placement> placement = Place(entry)) {
      cursor.Take();
      Start(entry, *std::move(placement));
      for (Entry* passed : waiting_) {
        if (CountPass(*passed)) GatherIfStarved(*passed);
      }
      for (Entry* passed : line.over_quota) {
        if (CountPass(*passed)) CloseIfStarved(*passed, line);
      }
    } else {
      cursor.Skip();
      waiting_.push_back(&entry);
      GatherIfStarved(entry);
    }
  }

  // Returns whether this was the pass that left the job starved.
  static bool CountPass(Entry& entry) {
    if (entry.times_passed == kMaxPasses) return false;
    return ++entry.times_passed == kMaxPasses;
  }

  bool IsOverQuota(const Entry& entry, const Holding& holding) const {
    const Quota& quota = state_.OwnerOf(entry.job).quota;
    const bool has_quota = quota.running_jobs > 0 || quota.gpus > 0 || quota.host > 0;
    return has_quota && !QuotaObstacle(quota, holding, pool_.NeedOf(entry)).empty();
  }

  void GatherIfStarved(const Entry& entry) {
    if (!state_.gathering_for && entry.times_passed == kMaxPasses && round_->GatherFor(entry)) {
      state_.gathering_for = entry.job.id;
    }
  }

  // The owner's smaller jobs must not keep their quota full for ever. Nor may they wait for one of
  // the owner's jobs that may never end.
  void CloseIfStarved(const Entry& entry, Line& line) const {
    if (line.closed || entry.times_passed < kMaxPasses) return;
    Holding staying;
    for (const auto& [number, other] : state_.running) {
      if (other->job.request.owner == entry.job.request.owner && state_.MayStay(*other, entry)) {
        staying.Add(other->job);
      }
    }
    line.closed = !IsOverQuota(entry, staying);
  }

  void Start(Entry& entry, Pool::Placement placement) {
    Job& job = entry.job;
    job.attempt = placement.attempt;
    ++job.history.attempts;
    state_.Open(entry);
    entry.run.expected_cpus = placement.expected_cpus;
    pool_.Open(entry);
    const std::string& why = placement.why_no_gpu;
    state_.actions.emplace_back(
        StartAttempt{job.id, job.history.attempts, std::move(placement.attempt.shares),
                     placement.attempt.workers, job.history.microbatch,
                     why.empty() ? "" : absl::StrCat("It runs on the CPU: ", why, "."),
                     placement.attempt.prepare_only, placement.attempt.threads});
  }

  State& state_;
  Pool& pool_;
  const std::unique_ptr<Pool::Round> round_;
  std::vector<Line> lines_;
  // The jobs that have found no room in this pass.
  std::vector<Entry*> waiting_;
  const Request* unplaced_run_ = nullptr;
  // The owner whose quota is being cleared for one of their jobs, if any.
  const Owner* kept_quota_ = nullptr;
};

}  // namespace

void Admit(State& state, Pool& pool) {
  state.gathering_for.reset();
  if (!state.draining && state.HasReady()) Admission(state, pool).Run();
  state.longest_run_ended = absl::ZeroDuration();
}

}  // namespace trainshed::scheduler
