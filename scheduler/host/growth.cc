#include "scheduler/host/growth.h"

#include <algorithm>
#include <map>
#include <vector>

namespace trainshed::scheduler {
namespace {

constexpr absl::Duration kReclaimAfter = absl::Seconds(20);
// As kGrowthLull, for a job that a wrong guess would end.
constexpr absl::Duration kCarefulGrowthLull = absl::Seconds(20);

// The budget that the attempt would keep if it settled now.
Bytes SettledBudget(const Device& device, const Tenant& tenant) {
  const Share& share = tenant.share();
  const bool learned = share.source == BudgetSource::kLearned;
  // Nobody else could have the rest of an exclusive GPU.
  if (!tenant.Resizable() || (device.is_gpu() ? tenant.job->request.gpu.exclusive : learned)) {
    return share.budget;
  }
  // A learned budget gives back only what it grew by for a trial, or what was added to it as a
  // guess after the job ran short.
  Bytes known = learned ? tenant.first_budget : 0;
  if (const Bytes needed = tenant.job->history.gpu.needed; needed > 0) {
    known = std::min(known, WithMargin(needed, device.kind()));
  }
  const Bytes enough = std::max(WithMargin(tenant.Need(), device.kind()), known);
  return enough + kSmallestGrowth <= share.budget ? enough : share.budget;
}

// It is all or nothing, since part of an allocation would be of no use.
void GrowOnGpu(Host& host, Device& gpu, Tenant& tenant, Bytes size) {
  const Bytes room = gpu.ledger().ChargeOf(tenant.id()) + gpu.ledger().Free();
  if (size > room) return;
  // Otherwise the budget would shrink back before the allocation shows.
  tenant.usage.settled = false;
  if (tenant.usage.peak > 0) tenant.usage.plateau_since = host.state.now;
  host.ChangeBudget(gpu, tenant, std::min(WithMargin(size, gpu.kind()), room));
}

// A job that has not touched its GPU keeps its generous guess from the queue, but not for ever from
// a neighbour that is paused: it may be a script that will never use it.
void ReclaimUntouched(Host& host, Device& gpu, const Tenant& paused) {
  if (host.state.now - paused.usage.paused_since.value() < kReclaimAfter) return;
  const auto spare = [&](const Tenant& tenant) {
    const bool untouched = tenant.Resizable() && tenant.share().source == BudgetSource::kFirstRun &&
                           tenant.Need() == 0 && !tenant.usage.paused_since;
    return untouched ? std::max<Bytes>(0, tenant.share().budget - kSmallestGpuGuess) : 0;
  };
  Bytes lacking = paused.usage.wanted - gpu.ledger().ChargeOf(paused.id()) - gpu.ledger().Free();
  Bytes all_spare = 0;
  for (const Tenant& tenant : gpu.tenants()) all_spare += spare(tenant);
  if (all_spare < lacking) return;
  for (auto at = gpu.tenants().rbegin(); at != gpu.tenants().rend() && lacking > 0; ++at) {
    const Bytes taken = std::min(spare(*at), lacking);
    if (taken > 0) host.ChangeBudget(gpu, *at, at->share().budget - taken);
    lacking -= taken;
  }
}

bool IsPausedOnHost(const Host& host, JobId id) {
  return std::ranges::any_of(host.memory().tenants(), [&](const Tenant& tenant) {
    return tenant.id() == id && tenant.usage.paused_since;
  });
}

void ResizeOnGpu(Host& host, Device& gpu) {
  for (Tenant& tenant : gpu.tenants()) {
    if (!tenant.usage.settled || tenant.usage.paused_since) continue;
    // A job that is paused for host memory cannot take up what it was granted, and would ask again.
    if (IsPausedOnHost(host, tenant.id())) continue;
    const Bytes budget = SettledBudget(gpu, tenant);
    if (budget < tenant.share().budget) host.ChangeBudget(gpu, tenant, budget);
  }
  for (Tenant& tenant : gpu.tenants()) {
    if (!tenant.Resizable() || !tenant.usage.paused_since) continue;
    ReclaimUntouched(host, gpu, tenant);
    GrowOnGpu(host, gpu, tenant, tenant.usage.wanted);
  }
  for (Tenant& tenant : gpu.tenants()) {
    if (!tenant.Resizable() || tenant.usage.paused_since) continue;
    const Bytes used = gpu.ledger().UseOf(tenant.id());
    if (used > tenant.share().budget) GrowOnGpu(host, gpu, tenant, used);
  }
}

// How far on a job is in its pack. What it was granted counts, and not what it last reported, or
// jobs that grow side by side would take turns at leading.
Bytes Stature(const Tenant& tenant) {
  return tenant.usage.outgrew ? std::max(tenant.share().budget, tenant.Need()) : tenant.Need();
}

// The leader of the tenant's pack, if the tenant must leave it room.
const Tenant* GrowingLeader(const Host& host, const Tenant& tenant, const Pack& pack) {
  const absl::Duration lull = tenant.job->HasOneChance() ? kCarefulGrowthLull : kGrowthLull;
  const absl::Time now = host.state.now;
  const bool follows = tenant.share().source == BudgetSource::kFirstRun && pack.leader != nullptr &&
                       pack.leader != &tenant && pack.leader->RoseWithin(lull, now);
  const bool had_enough =
      now - tenant.usage.paused_since.value_or(now) >= host.state.config.pause_limit;
  return follows && !had_enough ? pack.leader : nullptr;
}

// One step's changes to the host budgets.
class HostResizer {
 public:
  explicit HostResizer(Host& host) : host_(host), memory_(host.memory()) {}

  void Run() {
    for (Tenant& tenant : memory_.tenants()) {
      if (tenant.usage.settled && !tenant.usage.paused_since) Shrink(tenant);
    }
    bool any_lacks_room = false;
    for (Tenant& tenant : memory_.tenants()) {
      if (!tenant.Resizable() || !tenant.usage.paused_since) continue;
      Grow(tenant);
      any_lacks_room = any_lacks_room || (tenant.usage.paused_since && Free() < kSmallestGrowth);
    }
    for (Tenant& tenant : memory_.tenants()) {
      if (any_lacks_room || !tenant.Resizable() || tenant.usage.paused_since) continue;
      GrowAhead(tenant);
    }
  }

 private:
  Bytes Free() const { return memory_.ledger().Free(); }
  Bytes ChargeOf(const Tenant& tenant) const { return memory_.ledger().ChargeOf(tenant.id()); }
  // The largest budget that the host and the owner's quota leave room for.
  Bytes Reach(const Tenant& tenant) const {
    return std::min(ChargeOf(tenant) + Free(),
                    tenant.share().budget + host_.QuotaRoom(*tenant.job));
  }

  // A kernel's size depends on what is typed into it, so others say nothing of it.
  const SimilarSize& SimilarTo(const Tenant& tenant) {
    static constexpr SimilarSize kNone;
    if (tenant.job->request.on_demand) return kNone;
    const auto [at, is_new] = similar_.try_emplace(tenant.profile_key);
    if (is_new) at->second = host_.SimilarSizeOf(tenant.profile_key);
    return at->second;
  }

  void Shrink(Tenant& tenant) {
    Bytes budget = SettledBudget(memory_, tenant);
    if (budget == tenant.share().budget) return;
    budget = std::max(budget, WithMargin(SimilarTo(tenant).peak, DeviceKind::kHost));
    if (budget + kSmallestGrowth <= tenant.share().budget) {
      host_.ChangeBudget(memory_, tenant, budget);
    }
  }

  // Nobody knows how much more the job wants, so it gets a good step, or what similar jobs needed.
  Bytes Target(const Tenant& tenant) {
    const SimilarSize& similar = SimilarTo(tenant);
    const Bytes charge = ChargeOf(tenant);
    if (similar.proven && charge < similar.peak) return RoundUp(similar.peak) + MiB(1);
    const Pack pack = PackOf(host_, *tenant.job, tenant.profile_key);
    const bool follows = GrowingLeader(host_, tenant, pack) != nullptr;
    return follows ? std::min(Grown(charge), pack.allowance) : Grown(charge);
  }

  // As much of `target` as there is room for. A job that cannot have the size that similar jobs
  // needed will not finish yet, so it leaves those that can their margins.
  Bytes Grant(const Tenant& tenant, Bytes target) {
    const Bytes peak = SimilarTo(tenant).proven ? SimilarTo(tenant).peak : 0;
    Bytes reach = Reach(tenant);
    if (reach >= peak) return std::min(target, reach);
    for (const Tenant& other : memory_.tenants()) {
      if (other.profile_key == tenant.profile_key && other.share().budget >= peak) {
        reach -= std::max<Bytes>(0, WithMargin(peak, DeviceKind::kHost) - ChargeOf(other));
      }
    }
    return std::min(target, reach);
  }

  // How much of its budget a similar job keeps although `paused` needs more. It gives way if it is
  // behind, since it would only need its budget once `paused` has had as much.
  Bytes KeptFrom(const Tenant& paused, const Tenant& other) {
    const SimilarSize& similar = SimilarTo(paused);
    if (!similar.proven) return Stature(other) < Stature(paused) ? 0 : other.share().budget;
    const bool is_behind = other.share().source == BudgetSource::kFirstRun &&
                           !other.usage.outgrew &&
                           other.entry->run.start_number > paused.entry->run.start_number;
    return is_behind ? 0 : RoundUp(similar.peak);
  }

  void Grow(Tenant& tenant) {
    tenant.usage.outgrew = true;
    const Bytes charge = ChargeOf(tenant);
    const Bytes target =
        std::min(Target(tenant), tenant.share().budget + host_.QuotaRoom(*tenant.job));
    const auto keep = [&](const Tenant& other) { return KeptFrom(tenant, other); };
    for (const Bytes size : {target, std::min(target, charge + kSmallestGrowth)}) {
      const Bytes lacking = size - charge - Free();
      if (size <= charge || lacking <= 0 ||
          ReclaimFromSimilar(host_, tenant.profile_key, lacking, keep)) {
        break;
      }
    }
    // A job that repeats a known peak is likely to pass it by very little.
    const bool near_known_peak =
        SimilarTo(tenant).proven && charge < WithMargin(SimilarTo(tenant).peak, DeviceKind::kHost);
    const Bytes budget = Grant(tenant, target);
    if (budget >= charge + (near_known_peak ? MiB(1) : kSmallestGrowth)) {
      host_.ChangeBudget(memory_, tenant, budget);
    }
  }

  void GrowAhead(Tenant& tenant) {
    const Bytes budget = tenant.share().budget;
    const SimilarSize& similar = SimilarTo(tenant);
    // The first to grow has shown what this one will need, which must not be promised to others.
    if (const Bytes needed = RoundUp(similar.peak); budget < needed && tenant.Need() < needed) {
      if (needed <= Reach(tenant)) return host_.ChangeBudget(memory_, tenant, needed);
    }
    if (!NearEdge(memory_.ledger().UseOf(tenant.id()), budget)) return;
    // A budget whose margin went to a similar job takes none back until it is needed.
    const std::optional<Bytes> learned = host_.state.profiles.PeakOf(tenant.profile_key);
    const bool is_asked = std::ranges::any_of(memory_.tenants(), [&](const Tenant& other) {
      return other.profile_key == tenant.profile_key && other.usage.paused_since;
    });
    const Bytes known =
        std::max(learned.value_or(0), is_asked && similar.proven ? similar.peak : 0);
    if (tenant.Need() <= std::min(budget, RoundUp(known))) return;
    tenant.usage.outgrew = true;
    const Bytes larger = Grant(tenant, Target(tenant));
    if (larger >= ChargeOf(tenant) + kSmallestGrowth) host_.ChangeBudget(memory_, tenant, larger);
  }

  Host& host_;
  Device& memory_;
  std::map<std::string, SimilarSize> similar_;
};

}  // namespace

void ResizeBudgets(Host& host) {
  HostResizer(host).Run();
  for (Device& device : host.devices) {
    if (device.is_gpu()) ResizeOnGpu(host, device);
  }
}

Bytes SoonFree(const Device& gpu, JobId asker) {
  Bytes spare = gpu.unfreed();
  for (const Tenant& tenant : gpu.tenants()) {
    if (tenant.id() == asker || tenant.usage.paused_since) continue;
    if (tenant.IsLeaving()) {
      spare += gpu.ledger().ChargeOf(tenant.id());
    } else if (tenant.job->request.settle_time <= kSoon) {
      const Bytes least = tenant.Need() == 0 ? kSmallestGpuGuess : 0;
      spare +=
          std::max<Bytes>(0, tenant.share().budget - std::max(SettledBudget(gpu, tenant), least));
    }
  }
  return spare;
}

bool ReclaimFromSimilar(Host& host, const std::string& key, Bytes size,
                        absl::FunctionRef<Bytes(const Tenant&)> keep) {
  std::vector<std::pair<Bytes, Tenant*>> spares;
  Bytes all_spare = 0;
  for (Tenant& tenant : host.memory().tenants()) {
    if (key.empty() || tenant.profile_key != key || !tenant.Resizable() ||
        tenant.usage.paused_since || tenant.job->request.on_demand) {
      continue;
    }
    const Bytes spare = tenant.share().budget - std::max({keep(tenant), RoundUp(tenant.Need() + 1),
                                                          tenant.job->history.host.needed});
    if (spare <= 0) continue;
    spares.emplace_back(spare, &tenant);
    all_spare += spare;
  }
  if (all_spare < size) return false;
  // Each gives the same part of what it has to spare.
  for (const auto& [spare, tenant] : spares) {
    const double part = static_cast<double>(spare) / static_cast<double>(all_spare);
    all_spare -= spare;
    const Bytes taken = std::clamp(static_cast<Bytes>(part * static_cast<double>(size)),
                                   std::max<Bytes>(0, size - all_spare), std::min(spare, size));
    size -= taken;
    if (taken > 0) host.ChangeBudget(host.memory(), *tenant, tenant->share().budget - taken);
  }
  return true;
}

Pack PackOf(const Host& host, const Job& job, const std::string& key) {
  Pack pack;
  if (job.request.on_demand) return pack;
  const Ledger& ledger = host.memory().ledger();
  // A first guess that has not been used up can be taken back, so only its used part counts.
  const auto held = [&](const Tenant& tenant) {
    if (tenant.id() == job.id) return Bytes{0};
    const bool firm = tenant.usage.outgrew || job.HasOneChance();
    return firm ? ledger.ChargeOf(tenant.id()) : tenant.Need();
  };
  Bytes all_held = 0;
  for (const Tenant& tenant : host.memory().tenants()) {
    const bool is_similar = !key.empty() && tenant.profile_key == key;
    if (!tenant.Resizable() || tenant.share().source != BudgetSource::kFirstRun ||
        !(is_similar || (job.HasOneChance() && tenant.job->HasOneChance()))) {
      continue;
    }
    all_held += held(tenant);
    pack.latest_start = std::max(pack.latest_start, tenant.entry->run.start);
    // The oldest leads until another is clearly larger.
    if (pack.leader == nullptr || Stature(tenant) > Stature(*pack.leader) + kSmallestGrowth) {
      pack.leader = &tenant;
    }
  }
  if (pack.leader != nullptr) {
    pack.allowance = ledger.Offered() / 4 - (all_held - held(*pack.leader));
  }
  return pack;
}

std::optional<JobId> GrowsFirst(const Host& host, const Tenant& tenant) {
  const Tenant* leader = GrowingLeader(host, tenant, PackOf(host, *tenant.job, tenant.profile_key));
  const bool has_room = host.memory().ledger().Free() >= kSmallestGrowth;
  return leader != nullptr && has_room ? std::optional(leader->id()) : std::nullopt;
}

}  // namespace trainshed::scheduler
