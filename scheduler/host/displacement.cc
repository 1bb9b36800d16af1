#include "scheduler/host/displacement.h"

#include <algorithm>
#include <map>
#include <utility>
#include <vector>

#include "scheduler/host/admission.h"
#include "scheduler/host/parking.h"
#include "scheduler/host/placement.h"

namespace trainshed::scheduler {
namespace {

using Entries = std::vector<Entry*>;

bool Lists(const Entries& entries, const Entry* entry) {
  return std::ranges::count(entries, entry) > 0;
}

// The first of `yielding` that, with `gone`, are `enough`; less any that the later ones have made
// needless. The result includes `gone`.
template <typename Enough>
std::optional<Entries> TakeEnough(Entries gone, std::span<Entry* const> yielding, Enough enough) {
  const size_t given = gone.size();
  for (Entry* other : yielding) {
    if (!enough(gone) && !Lists(gone, other)) gone.push_back(other);
  }
  if (!enough(gone)) return std::nullopt;
  for (size_t place = gone.size(); place-- > given;) {
    Entries fewer = gone;
    fewer.erase(fewer.begin() + static_cast<std::ptrdiff_t>(place));
    if (enough(fewer)) gone = std::move(fewer);
  }
  return gone;
}

// Whether the GPU would take the job, once `gone` and those that are leaving already have left it.
bool WouldOpen(const Device& gpu, const Job& job, const Candidate& candidate, const Entries& gone) {
  Bytes free = gpu.OfferedSoon();
  int staying = 0;
  int computing = 0;
  for (const Tenant& tenant : gpu.tenants()) {
    if (tenant.IsLeaving() || Lists(gone, tenant.entry)) continue;
    if (tenant.job->request.gpu.exclusive) return false;
    free -= gpu.ledger().ChargeOf(tenant.id());
    ++staying;
    computing += tenant.bystander ? 0 : 1;
  }
  switch (candidate.obstacle) {
    case Obstacle::kPausedTenant:
      if (const Tenant* paused = gpu.FirstPaused(); !Lists(gone, paused->entry)) return false;
      break;
    case Obstacle::kTooManyJobs:
      if (computing >= gpu.reading().max_jobs.value_or(1)) return false;
      break;
    case Obstacle::kSaturated:
      if (computing > 0) return false;
      break;
    case Obstacle::kNone:
    case Obstacle::kShared:
    case Obstacle::kExclusive:
      break;
  }
  return candidate.range.minimum <= free && !(job.request.gpu.exclusive && staying > 0);
}

class WayFinder {
 public:
  WayFinder(const Host& host, const Entry& waiting, std::span<Entry* const> yielding, Way way)
      : host_(host), waiting_(waiting), yielding_(yielding), way_(std::move(way)) {}

  std::optional<Way> Find() && {
    const Route route = RouteOf(host_, waiting_);
    const std::vector<Candidate> gpus = ClearGpus(route.candidates);
    const HostOffer offer = OfferFor(host_, waiting_, gpus);
    if ((route.on_gpu && gpus.empty()) || offer.watches) return std::nullopt;

    // Stopping those that leave a GPU in any case costs least.
    Entries order = off_gpus_;
    order.insert(order.end(), yielding_.begin(), yielding_.end());
    const std::optional<Entries> stopped =
        TakeEnough(way_.stopped, order, [&](const Entries& gone) {
          return SpareMemory(gone) >= offer.range.minimum && HasCpus(gone);
        });
    if (!stopped) return std::nullopt;
    way_.stopped = *stopped;
    ParkOrStop(offer.range.minimum);
    way_.pending = way_.pending || !way_.stopped.empty() || !way_.parked.empty() ||
                   offer.range.minimum > host_.memory().ledger().Free() ||
                   waiting_.job.request.cpus >
                       std::max(0, host_.state.config.cpus - host_.state.reserved_cpus);
    return std::move(way_);
  }

 private:
  // Chooses the GPUs that the fewest attempts must leave.
  std::vector<Candidate> ClearGpus(std::vector<Candidate> candidates) {
    std::map<size_t, Entries> leavers;
    for (const Candidate& candidate : candidates) {
      const Device& gpu = host_.devices[candidate.device];
      const std::optional<Entries> gone = TakeEnough(
          way_.stopped, yielding_,
          [&](const Entries& entries) { return WouldOpen(gpu, waiting_.job, candidate, entries); });
      if (gone) leavers[candidate.device] = *gone;
    }
    std::erase_if(candidates, [&](const Candidate& gpu) { return !leavers.contains(gpu.device); });
    std::ranges::stable_sort(candidates, {}, [&](const Candidate& gpu) {
      return std::pair(leavers.at(gpu.device).size(), !IsOpen(gpu));
    });
    std::vector<Candidate> chosen =
        Choose(host_, waiting_.job, candidates, [](const Candidate&) { return true; });
    for (const Candidate& gpu : chosen) {
      way_.gpus.push_back(host_.devices[gpu.device].id());
      way_.pending = way_.pending || !IsOpen(gpu);
      for (Entry* other : leavers.at(gpu.device)) {
        if (!Lists(off_gpus_, other)) off_gpus_.push_back(other);
      }
    }
    return chosen;
  }

  bool IsOpen(const Candidate& gpu) const {
    return gpu.obstacle == Obstacle::kNone &&
           gpu.range.minimum <= host_.devices[gpu.device].ledger().Free();
  }

  Bytes SpareMemory(const Entries& gone) const {
    const Ledger& ledger = host_.memory().ledger();
    Bytes spare = ledger.Free();
    for (const Tenant& tenant : host_.memory().tenants()) {
      if (tenant.IsLeaving() || Lists(gone, tenant.entry)) spare += ledger.ChargeOf(tenant.id());
    }
    return spare;
  }

  bool HasCpus(const Entries& gone) const {
    int free = host_.state.config.cpus;
    for (const auto& [number, other] : host_.state.running) {
      if (!other->attempt().stop && !Lists(gone, other)) free -= other->job.request.cpus;
    }
    return waiting_.job.request.cpus <= std::max(free, 0);
  }

  // Parking must leave the job its host memory, and can take only what is free already.
  void ParkOrStop(Bytes needed) {
    Bytes taken = 0;
    for (Entry* other : off_gpus_) {
      if (Lists(way_.stopped, other)) continue;
      const Bytes room =
          std::min(host_.memory().ledger().Free(), SpareMemory(way_.stopped) - needed) - taken;
      const bool parks = WhyNotParkable(host_, *other).empty() && SizeToPark(host_, *other) <= room;
      if (parks) taken += SizeToPark(host_, *other);
      (parks ? way_.parked : way_.stopped).push_back(other);
    }
  }

  const Host& host_;
  const Entry& waiting_;
  const std::span<Entry* const> yielding_;
  Way way_;
  // The attempts that must leave the chosen GPUs, in one way or the other.
  Entries off_gpus_;
};

}  // namespace

std::optional<Way> FindWayOnHost(const Host& host, const Entry& waiting,
                                 std::span<Entry* const> yielding, Way way) {
  return WayFinder(host, waiting, yielding, std::move(way)).Find();
}

}  // namespace trainshed::scheduler
