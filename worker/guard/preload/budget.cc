#include "worker/guard/preload/budget.h"

#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <cstdio>
#include <ctime>

#include "worker/guard/ledger.h"
#include "worker/guard/preload/process_state.h"
#include "worker/guard/preload/seat.h"
#include "worker/guard/preload/trials.h"

namespace trainshed::guard {
namespace {

constexpr int64_t kSecond = 1'000'000'000;
// A sibling's death makes no news until somebody sweeps, so a sleeper looks this often.
constexpr int64_t kLongestSleep = kSecond / 10;
// A sibling's claim lasts nanoseconds, unless it has lost its CPU.
constexpr int64_t kClaimSleep = kSecond / 20'000;
constexpr int64_t kClaimPatience = kSecond;

int64_t Now() {
  timespec now = {};
  clock_gettime(CLOCK_MONOTONIC, &now);
  return now.tv_sec * kSecond + now.tv_nsec;
}

// The sizes that this process was lately refused.
class Refusals {
 public:
  // Lets the usual allocation go by without the lock.
  static inline constinit std::atomic<bool> any = false;

  bool Has(int gpu, int64_t size, int64_t now) const {
    return std::ranges::any_of(entries_, [&](const Entry& entry) {
      return entry.gpu == gpu && entry.size == size && now < entry.expiry;
    });
  }

  void Add(int gpu, int64_t size, int64_t count, int64_t now) {
    entries_[added_++ % kCapacity] = {gpu, size, count, now + kLifetime};
    any = true;
  }

  // Once a size is granted its next refusal is a first one again, and the program may flush. But a
  // piece that leaves the job at a lower `count` may only be the start of the second try.
  void Forget(int gpu, int64_t size, Extent extent, int64_t count, int64_t now) {
    bool left = false;
    for (Entry& entry : entries_) {
      if (entry.gpu == gpu && entry.size == size && now < entry.expiry) {
        entry.expiry = extent == Extent::kPiece && count < entry.count ? now + kBetweenPieces : 0;
      }
      left |= now < entry.expiry;
    }
    any = left;
  }

  void Disinherit() { *this = {}; }

 private:
  // Between two tries of one size, TensorFlow may shrink it by a tenth a hundred times.
  static constexpr size_t kCapacity = 128;
  static constexpr int64_t kLifetime = 30 * kSecond;
  static constexpr int64_t kBetweenPieces = kSecond;

  struct Entry {
    int gpu = 0;
    int64_t size = 0;
    // What the job's count would have been.
    int64_t count = 0;
    int64_t expiry = 0;
  };

  Entry entries_[kCapacity];
  size_t added_ = 0;
};

// One thread's wait. A process publishes the largest need among its threads.
class PendingRequest {
 public:
  explicit PendingRequest(Share& share) : share_(&share) {
    const Locked<List> list;
    next_ = list->first;
    list->first = this;
  }
  PendingRequest(const PendingRequest&) = delete;
  PendingRequest& operator=(const PendingRequest&) = delete;

  ~PendingRequest() {
    Publish(0);
    const Locked<List> list;
    PendingRequest** link = &list->first;
    while (*link != nullptr && *link != this) link = &(*link)->next_;
    if (*link != nullptr) *link = next_;
  }

  void Publish(int64_t need) {
    const Locked<List> list;
    need_ = need;
    for (const PendingRequest* pending = list->first; pending != nullptr;
         pending = pending->next_) {
      if (pending->share_ == share_) need = std::max(need, pending->need_);
    }
    share_->wanted = need;
  }

 private:
  struct List {
    PendingRequest* first = nullptr;
    void Disinherit() { first = nullptr; }
  };

  Share* share_;
  int64_t need_ = 0;
  PendingRequest* next_ = nullptr;
};

struct Request {
  Tally& tally;
  int gpu;
  Share& share;
  int64_t size;
};

struct Verdict {
  Limits limits;
  // The budget that the allocation needs.
  int64_t need;
  // The job's new count, if it has been charged.
  std::optional<int64_t> count;
};

// Each process claims before it sums the claims, so of two that race at least one sees the other,
// and the budget is never passed. Only counts decide a refusal, as a claim may be withdrawn.
Verdict TryCharge(const Request& request) {
  const auto& [tally, gpu, share, size] = request;
  const Limits limits = LoadLimits(tally.gpus[gpu]);
  const int64_t need = Sum(tally, gpu, &Share::counted) + size + limits.uncounted;
  if (need > limits.budget) return {limits, need};
  share.claimed += size;
  const int64_t claimed = Sum(tally, gpu, &Share::claimed);
  if (claimed + limits.uncounted > limits.budget) {
    share.claimed -= size;
    return {limits, need};
  }
  share.counted += size;
  return {limits, need, claimed};
}

void RecordRefusal(const Request& request, int64_t need, int64_t uncounted) {
  GpuTally& gpu = request.tally.gpus[request.gpu];
  gpu.refused_total = need;
  gpu.refused_size = request.size;
  ++gpu.refusals;
  Locked<Refusals>()->Add(request.gpu, request.size, need - uncounted, Now());
}

std::optional<int64_t> WaitOrRefuse(const Request& request, bool repeated) {
  GpuTally& gpu = request.tally.gpus[request.gpu];
  const int64_t start = Now();
  PendingRequest pending(request.share);
  int64_t announced = 0;
  while (true) {
    const uint32_t news = ExpectNews(gpu);
    SweepSiblings();
    const auto [limits, need, count] = TryCharge(request);
    if (count) return count;
    const int64_t waited = Now() - start;
    if (need <= limits.budget && waited < kClaimPatience) {
      Sleep(gpu, news, kClaimSleep);
      continue;
    }

    const bool may_wait = need <= limits.ceiling &&
                          (need <= limits.room || (repeated && need <= limits.worth_waiting)) &&
                          gpu.timed_out_edition != limits.budget_edition;
    const int64_t time_left = std::max<int64_t>(request.tally.wait_limit_ns, 0) - waited;
    if (!may_wait || time_left <= 0) {
      if (may_wait) gpu.timed_out_edition = limits.budget_edition;
      RecordRefusal(request, need, limits.uncounted);
      return std::nullopt;
    }
    pending.Publish(need);
    if (need > announced) RingWorker();
    announced = need;
    Sleep(gpu, news, std::min(time_left, kLongestSleep));
  }
}

}  // namespace

std::optional<int64_t> Charge(int gpu, int64_t size, Extent extent) {
  Tally& tally = *JobTally();
  Share* share = OwnShare(gpu);
  if (share == nullptr) {
    static constinit std::atomic<bool> said = false;
    if (!said.exchange(true)) {
      dprintf(STDERR_FILENO,
              "trainshed: GPU memory is refused, as this process cannot join its job's tally: "
              "%d processes already have, or the tally cannot be opened\n",
              kSeats);
    }
    return std::nullopt;
  }
  if (share->touched == 0) share->touched = tally.gpus[gpu].touched = 1;

  const Request request = {tally, gpu, *share, size};
  const bool repeated = Refusals::any && Locked<Refusals>()->Has(gpu, size, Now());
  const bool has_flushed = repeated || extent == Extent::kPooled;
  std::optional<int64_t> count = TryCharge(request).count;
  if (!count) count = WaitOrRefuse(request, has_flushed);
  if (!count) {
    NoteRefusal(gpu, has_flushed);
    return std::nullopt;
  }
  // What a pool hands out again takes nothing new.
  if (size > 0) NoteGrant(gpu, size, repeated, extent == Extent::kPiece);
  if (Refusals::any) Locked<Refusals>()->Forget(gpu, size, extent, *count, Now());
  return count;
}

bool Fits(int gpu, int64_t size) {
  const Tally& tally = *JobTally();
  const Limits limits = LoadLimits(tally.gpus[gpu]);
  return Sum(tally, gpu, &Share::counted) + size + limits.uncounted <= limits.budget;
}

void ChargeAnyway(int gpu, int64_t size) {
  Share* share = OwnShare(gpu);
  if (share == nullptr) return;
  share->claimed += size;
  share->counted += size;
  NotePeak(gpu, Sum(*JobTally(), gpu, &Share::counted));
}

void Refund(int gpu, int64_t size) {
  Share* share = OwnShare(gpu);
  if (share == nullptr) return;
  share->claimed -= size;
  share->counted -= size;
  if (size > 0) NoteRelease(gpu);
  WakeSleepers(JobTally()->gpus[gpu]);
}

void NoteUnlisted(int gpu, int64_t change) {
  Share* share = OwnShare(gpu);
  if (share == nullptr) return;
  if (change < 0) JobTally()->gpus[gpu].unlisted_freed -= change;
  share->unlisted += change;
}

void NotePeak(int gpu, int64_t count) {
  GpuTally& tally = JobTally()->gpus[gpu];
  RaiseTo(tally.high_water, count);
  RaiseTo(tally.needed, count);
}

void LimitFigures(int gpu, size_t* free, size_t* total) {
  Tally& tally = *JobTally();
  const Limits limits = LoadLimits(tally.gpus[gpu]);
  if (total != nullptr) *total = std::min<size_t>(*total, limits.ceiling);
  if (free == nullptr) return;
  SweepSiblings();
  const size_t left = Sane(limits.room - Sum(tally, gpu, &Share::counted) - limits.uncounted);
  *free = std::min(*free, left);
  NoteQuery(gpu);
  if (limits.room < limits.ceiling) tally.gpus[gpu].told_of_less = 1;
  if (total != nullptr) *free = std::min(*free, *total);
}

}  // namespace trainshed::guard
