#include "scheduler/host/admission.h"

#include <algorithm>
#include <utility>

#include "scheduler/host/growth.h"
#include "scheduler/host/parking.h"
#include "scheduler/queue.h"

namespace trainshed::scheduler {
namespace {

// How long a job holds out for a host budget that is only a guess.
absl::Duration GuessPatience(const Host& host) {
  return std::min(host.state.config.pause_limit, kSoon);
}

// A job that a stop would end starts small while others of its pack have yet to show their size.
void JoinPack(const Host& host, const Job& job, HostOffer& offer) {
  const Pack pack = PackOf(host, job, offer.profile_key);
  if (pack.leader == nullptr || host.state.now - pack.latest_start >= GuessPatience(host)) return;
  if (pack.allowance < kSmallestHostBudget) offer.watches = pack.leader->id();
  const Bytes size = std::max(pack.allowance / 2, kSmallestHostBudget);
  offer.range.minimum = std::min(offer.range.minimum, size);
  offer.range.preferred = std::min(offer.range.preferred, size);
}

// Whether `running` had the right to start before `starved`. Turns mean nothing between owners.
bool WentFirst(const Job& running, const Job& starved) {
  return running.request.owner == starved.request.owner && TurnOf(running) < TurnOf(starved);
}

class HostRound final : public Pool::Round {
 public:
  explicit HostRound(Host& host)
      : host_(host), state_(host.state), cpus_(state_.config.cpus - state_.reserved_cpus) {
    for (const Device& device : host.devices) room_.push_back(device.ledger().Free());
    for (const auto& [number, entry] : state_.running) {
      if (!WantsItsGpuBack(*entry)) continue;
      const Share& share = entry->attempt().gpus().front();
      const Bytes needed = entry->attempt().parking.value().needed;
      // One that has its memory waits for something else, which may never come.
      if (entry->times_passed >= kMaxPasses && needed > room_[IndexOf(share.device)] &&
          needed <= host.Obtainable(host.DeviceOf(share), *entry)) {
        Reserve(IndexOf(share.device), needed, *entry);
      }
    }
  }

  // With nothing free, a job may still start in the margins of similar ones.
  bool HasRoom() const override {
    return room_.front() > 0 || std::ranges::any_of(host_.memory().tenants(), &Tenant::Resizable);
  }

  std::optional<Pool::Placement> Place(const Entry& entry) override {
    const Job& job = entry.job;
    const Route route = RouteOf(host_, entry);
    std::vector<Candidate> gpus = Choose(host_, job, route.candidates, [&](const Candidate& gpu) {
      return gpu.obstacle == Obstacle::kNone && gpu.range.minimum <= room_[gpu.device];
    });
    if (job.request.cpus > std::max(cpus_, 0) || (route.on_gpu && gpus.empty()))
      return std::nullopt;
    HostOffer offer = OfferFor(host_, entry, gpus);
    if (offer.watches || offer.cpus.waits || !MakeRoom(job, offer)) return std::nullopt;
    BudgetRange& range = offer.range;
    range.preferred = std::clamp(host_.QuotaRoom(job), range.minimum, range.preferred);

    PutInJobOrder(host_, gpus);
    Pool::Placement placement{.attempt = {.shares = {Take(0, range)},
                                          .prepare_only = route.prepare_only,
                                          .threads = offer.cpus.threads},
                              .why_no_gpu = route.why_not,
                              .expected_cpus = offer.cpus.expected};
    for (const Candidate& gpu : gpus) {
      placement.attempt.shares.push_back(Take(gpu.device, gpu.range));
      PassParked(host_.devices[gpu.device], job);
    }
    cpus_ -= job.request.cpus;
    return placement;
  }

  bool GatherFor(const Entry& entry) override {
    const Job& job = entry.job;
    Route route = RouteOf(host_, entry);
    // What is gathered only adds to a GPU's lead, so the choice stays the same from step to step.
    std::ranges::stable_sort(route.candidates, {}, [&](const Candidate& gpu) {
      return host_.devices[gpu.device].ledger().charged();
    });
    const std::vector<Candidate> gpus = Choose(
        host_, job, route.candidates, [&](const Candidate& gpu) { return WillOpen(gpu, entry); });
    const HostOffer offer = OfferFor(host_, entry, gpus);
    int staying_cpus = 0;
    int spare_cpus = state_.config.cpus - job.request.cpus;
    for (const auto& [number, other] : state_.running) {
      const bool stays = state_.MayStay(*other, entry);
      if (stays) staying_cpus += other->job.request.cpus;
      if (stays || !WentFirst(other->job, job)) spare_cpus -= other->job.request.cpus;
    }
    if ((route.on_gpu && gpus.empty()) || offer.watches || offer.cpus.waits ||
        offer.range.minimum > host_.Obtainable(host_.memory(), entry) ||
        job.request.cpus > state_.config.cpus - staying_cpus) {
      return false;
    }
    Reserve(0, offer.range.minimum, entry);
    for (const Candidate& gpu : gpus) {
      Reserve(gpu.device, gpu.range.minimum, entry);
      // Only time removes an obstacle, and a passer would renew it.
      if (gpu.obstacle != Obstacle::kNone || job.request.gpu.exclusive) room_[gpu.device] = 0;
    }
    cpus_ = std::min(cpus_, spare_cpus);
    return true;
  }

  void KeepFor(const Entry& entry, const Way& way) override {
    std::vector<Candidate> gpus = RouteOf(host_, entry).candidates;
    std::erase_if(gpus, [&](const Candidate& gpu) {
      return std::ranges::count(way.gpus, host_.devices[gpu.device].id()) == 0;
    });
    for (const Candidate& gpu : gpus) room_[gpu.device] = 0;
    room_.front() -= OfferFor(host_, entry, gpus).range.minimum;
    cpus_ -= entry.job.request.cpus;
  }

 private:
  size_t IndexOf(const std::string& device) const {
    return std::ranges::find(host_.devices, device, &Device::id) - host_.devices.begin();
  }

  // Room is gathered for a parked attempt as for a queued job, but not against a higher priority.
  void PassParked(const Device& gpu, const Job& passer) {
    for (const auto& [number, entry] : state_.running) {
      if (WantsItsGpuBack(*entry) && entry->attempt().gpus().front().device == gpu.id() &&
          !WentFirst(passer, entry->job)) {
        entry->times_passed = std::min(entry->times_passed + 1, kMaxPasses);
      }
    }
  }

  // The margins of similar jobs keep out no job whose size is known, unless a stop would be the end
  // of either.
  bool MakeRoom(const Job& job, const HostOffer& offer) {
    const Bytes lacking = offer.range.minimum - room_.front();
    if (lacking <= 0) return true;
    const bool may_share = offer.range.source == BudgetSource::kLearned && job.MayRerun();
    const auto keep = [&](const Tenant& other) {
      return other.job->MayRerun() ? offer.range.minimum : other.share().budget;
    };
    if (!may_share || !ReclaimFromSimilar(host_, offer.profile_key, lacking, keep)) return false;
    room_.front() += lacking;
    return true;
  }

  Share Take(size_t index, const BudgetRange& range) {
    const Bytes budget = std::min(range.preferred, room_[index]);
    room_[index] -= budget;
    return {host_.devices[index].id(), host_.devices[index].kind(), budget, range.source};
  }

  // Whether the GPU would take the job once every attempt that is likely to end has done so.
  bool WillOpen(const Candidate& candidate, const Entry& entry) const {
    const Device& gpu = host_.devices[candidate.device];
    const auto stays_in_the_way = [&](const Tenant& tenant) {
      const bool in_the_way = candidate.obstacle == Obstacle::kShared ||
                              candidate.obstacle == Obstacle::kExclusive ||
                              (candidate.obstacle != Obstacle::kNone && !tenant.bystander);
      return in_the_way && state_.MayStay(*tenant.entry, entry);
    };
    return candidate.range.minimum <= host_.Obtainable(gpu, entry) &&
           std::ranges::none_of(gpu.tenants(), stays_in_the_way);
  }

  // Leaves passers only what the job will not need once the jobs that went before it have ended.
  void Reserve(size_t index, Bytes size, const Entry& starved) {
    const Device& device = host_.devices[index];
    Bytes spare = device.ledger().Offered() - size;
    for (const Tenant& tenant : device.tenants()) {
      if (state_.MayStay(*tenant.entry, starved) || !WentFirst(*tenant.job, starved.job)) {
        spare -= device.ledger().ChargeOf(tenant.id());
      }
    }
    room_[index] = std::min(room_[index], spare);
  }

  Host& host_;
  const State& state_;
  // What attempts can still be given, on each of Host::devices and of the CPUs.
  std::vector<Bytes> room_;
  int cpus_;
};

}  // namespace

HostOffer OfferFor(const Host& host, const Entry& entry, const std::vector<Candidate>& gpus) {
  const Job& job = entry.job;
  const DeviceKind processor = ProcessorOf(host, gpus);
  HostOffer offer{.profile_key = ProfileKeyOf(job, processor, DeviceKind::kHost)};
  MemoryDemand demand = host.state.HostDemand(job, processor);
  const bool waited_long = host.state.now - entry.ready_since >= GuessPatience(host);
  // A person waits for a kernel that has outgrown its budget to come back.
  const bool comes_back = job.request.on_demand && demand.floor.wanted > 0;
  demand.impatient = (waited_long && !job.HasOneChance()) || comes_back;
  const bool learns = !demand.cap && !demand.similar_peak && !job.request.on_demand;
  const SimilarSize similar = learns ? host.SimilarSizeOf(offer.profile_key) : SimilarSize();
  if (similar.proven) demand.similar_peak = similar.peak;

  const Ledger& memory = host.memory().ledger();
  BudgetRange& range = offer.range;
  range = HostRange(demand, memory.Capacity(), memory.Offered(),
                    static_cast<int>(host.devices.size()) - 1);
  range = host.HoldOut(range, demand, host.memory(), job);
  if (range.source == BudgetSource::kFirstRun) {
    offer.watches = similar.growing;
    if (job.HasOneChance()) JoinPack(host, job, offer);
    range.minimum = std::max(range.minimum, RoundUp(similar.peak));
    range.preferred = std::max(range.preferred, range.minimum);
  }
  if (MayGrow(range.source)) range.minimum = host.state.OwnerOf(job).WithinQuota(range.minimum);
  if (gpus.empty() && !RouteOf(host, entry).prepare_only) {
    offer.cpus = CpuOfferFor(host, entry, range.preferred);
  }
  return offer;
}

std::unique_ptr<Pool::Round> BeginHostRound(Host& host) {
  return std::make_unique<HostRound>(host);
}

}  // namespace trainshed::scheduler
