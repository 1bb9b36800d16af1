#include "scheduler/host/host_pool.h"

#include <algorithm>
#include <tuple>
#include <utility>

#include "absl/functional/overload.h"
#include "absl/strings/str_cat.h"
#include "scheduler/host/admission.h"
#include "scheduler/host/displacement.h"
#include "scheduler/host/eviction.h"
#include "scheduler/host/growth.h"
#include "scheduler/host/host.h"
#include "scheduler/host/parking.h"
#include "scheduler/host/placement.h"
#include "scheduler/host/shortage.h"

namespace trainshed::scheduler {
namespace {

// Less than this is a desktop being drawn, or a library that polls.
constexpr int kBusyPercent = 20;

bool IsComputing(const GpuReading& reading, JobId job) {
  return reading.utilization_percent.value_or(0) >= kBusyPercent &&
         (!reading.computing || reading.computing->contains(job));
}

GpuLimits LimitsOn(const Device& gpu, const Tenant& tenant) {
  const Bytes budget = tenant.share().budget;
  const auto listed = gpu.reading().processes.find(tenant.id());
  GpuLimits limits{.room = budget,
                   .ceiling = budget,
                   .measured = tenant.usage.measured,
                   .busy = IsComputing(gpu.reading(), tenant.id()),
                   .processes = listed == gpu.reading().processes.end() ? 0 : listed->second};
  if (!MayGrow(tenant.share().source) || tenant.usage.denied) return limits;
  const Bytes obtainable = gpu.ledger().ChargeOf(tenant.id()) + gpu.ledger().Free();
  limits.room = std::max(budget, obtainable);
  limits.ceiling = std::max(limits.room, gpu.OfferedSoon());
  // A job that has only just begun may be looking for the largest size that fits, and has little
  // to lose if it is not. So it does not wait for a neighbour to end.
  if (!tenant.usage.at_work) {
    limits.trial_limit =
        std::clamp(obtainable + SoonFree(gpu, tenant.id()), limits.room, limits.ceiling);
  }
  return limits;
}

DeviceView ViewOf(const Device& device) {
  const Ledger& ledger = device.ledger();
  DeviceView view{.id = device.id(),
                  .kind = device.kind(),
                  .total = ledger.limits().total,
                  .headroom = ledger.limits().headroom,
                  .others = ledger.others(),
                  .offered = ledger.Offered(),
                  .charged = ledger.charged(),
                  .used = ledger.used(),
                  .display = device.reading().display,
                  .utilization_percent = device.reading().utilization_percent,
                  .out_of_service = device.OutOfService(),
                  .use_unknown = device.is_gpu() && !device.reading().used};
  for (const Tenant& tenant : device.tenants()) {
    view.tenants.push_back({tenant.id(), tenant.share().budget, ledger.UseOf(tenant.id())});
  }
  return view;
}

class HostPool final : public Pool {
 public:
  HostPool(State& state, DeviceLimits limits) : host_(state, limits) {}

  absl::Status CheckFits(const Request& request) const override {
    if (request.nodes == 1) return CheckFitsHost(host_, request);
    return absl::FailedPreconditionError(absl::StrCat(
        "--nodes ", request.nodes,
        " needs a server on Kubernetes, and this one has a single host; use --gpus N for several "
        "of its GPUs, or log in to a server that the Helm chart has installed"));
  }

  bool Resizes() const override { return true; }

  bool IsStarting() const override { return host_.gpu_search.pending; }

  Holding Capacity() const override {
    Holding whole;
    for (const Device& device : host_.devices) {
      (device.is_gpu() ? whole.gpu_memory : whole.host) += device.ledger().Capacity();
    }
    return whole;
  }

  Holding NeedOf(const Entry& entry) const override {
    const Route route = RouteOf(host_, entry);
    return {.gpus = route.on_gpu ? entry.job.request.gpu.count : 0,
            .host = OfferFor(host_, entry, route.candidates).range.minimum};
  }

  void Observe(Observation observation) override {
    std::visit(absl::Overload{
                   [&](HostMeasured& event) { host_.memory().Measure(std::move(event.reading)); },
                   [&](GpuMeasured& event) {
                     Device& gpu = host_.DeviceFor(event.reading.id, event.reading.kind);
                     gpu.Measure(std::move(event.reading), now());
                   },
                   [&](GpusSearched& event) { host_.gpu_search = std::move(event.search); },
                   [](const Placed&) {}, [](const GangCounted&) {}},
               observation);
  }

  std::unique_ptr<Round> BeginRound() override { return BeginHostRound(host_); }

  void Open(Entry& entry) override {
    // A parked attempt's GPU must be known too.
    for (const Share& share : entry.attempt().gpus()) host_.DeviceOf(share);
    const std::span<const Share> shares = entry.attempt().held();
    for (size_t index = 0; index < shares.size(); ++index) {
      const DeviceKind kind = shares[index].kind;
      const bool bystander = index > 0 && host_.GpuDemand(entry.job, kind).IsBystander();
      host_.DeviceFor(shares[index].device, kind).Open(entry, index, bystander);
    }
  }

  bool Report(const Entry& entry, const UsageReported& report) override {
    Tenant& tenant = host_.memory().TenantOf(report.job);
    // Unpacking and installing can take any time, and say nothing of the command's size.
    const bool preparing = report.phase == Phase::kPreparing;
    if (std::exchange(tenant.usage.preparing, preparing) && !preparing) tenant.usage = {};
    if (preparing && report.used == 0 && tenant.usage.reported == 0) return false;
    if (preparing) tenant.usage.plateau_since = absl::InfiniteFuture();
    bool urgent = ReportOnHost(tenant, report) || HasFinishedStep(entry);
    if (preparing) return urgent;
    const std::span<const Share> shares = entry.attempt().held().subspan(1);
    for (size_t index = 0; index < std::min(shares.size(), report.gpus.size()); ++index) {
      Device& gpu = host_.DeviceFor(shares[index].device, shares[index].kind);
      urgent = ReportOnGpu(gpu, gpu.TenantOf(report.job), report.gpus[index]) || urgent;
    }
    return urgent || HasOutgrownItsRoom(host_, entry);
  }

  Circumstances Review(const Entry& entry, Outcome& outcome) const override {
    const Job& job = entry.job;
    Circumstances circumstances{
        host_.state.OwnerOf(job).WithinQuota(host_.memory().ledger().Offered()),
        CeilingFor(host_, job.request.gpu)};
    for (const Share& share : entry.attempt().held().subspan(1)) {
      const Device& gpu = host_.DeviceOf(share);
      const Usage& usage = gpu.TenantOf(job.id).usage;
      outcome.gpu_peak = std::max(outcome.gpu_peak, usage.peak);
      outcome.gpu_needed = std::max(outcome.gpu_needed, usage.wanted);
      circumstances.squeezed = circumstances.squeezed || usage.squeezed;
      if (MayGrow(share.source) && outcome.gpu_needed > share.budget &&
          outcome.gpu_needed <= gpu.ledger().Capacity()) {
        circumstances.gpu_holders = gpu.DescribeHolders(job.id);
      }
    }
    return circumstances;
  }

  void Close(const Entry& entry, Cause cause, const Outcome& outcome) override {
    for (const Share& share : entry.attempt().held()) {
      Device& device = host_.DeviceFor(share.device, share.kind);
      if (device.is_gpu() && cause == Cause::kDeviceFault) {
        device.NoteFault(entry.job.request.profile_key, now());
      }
      if (cause == Cause::kNone && outcome.gpu_peak > 0) device.NoteSuccess();
      device.Close(entry.job.id, outcome.gpu_peak, now());
    }
  }

  void Adjust() override {
    AdvanceParking(host_);
    ResizeBudgets(host_);
    Evict(host_);
  }

  absl::Time NextDeadline() const override { return NextEvictionTime(host_); }

  std::optional<Way> FindWay(const Entry& waiting, std::span<Entry* const> yielding,
                             Way way) const override {
    return FindWayOnHost(host_, waiting, yielding, std::move(way));
  }

  std::string ParkObstacle(const Entry& entry) const override {
    return WhyNotParkable(host_, entry);
  }

  void Preempt(Entry& entry) override { Park(host_, entry, ParkReason::kPreempted); }

  void Restore(bool queue_was_served) override { RestoreParked(host_, *this, queue_was_served); }

  std::string ExplainShortage(const Entry& entry) const override {
    return ExplainHostShortage(host_, entry);
  }

  std::vector<DeviceView> Devices() const override {
    std::vector<DeviceView> views;
    std::ranges::transform(host_.devices, std::back_inserter(views), ViewOf);
    return views;
  }

  std::vector<GpuView> GpusOf(const Entry& entry) const override {
    std::vector<GpuView> views;
    for (const Share& share : entry.attempt().gpus()) {
      const Device& gpu = host_.DeviceOf(share);
      GpuView& view = views.emplace_back(GpuView{
          .number = gpu.reading().number,
          .total = gpu.ledger().limits().total,
          .display = gpu.reading().display,
          .of_its_kind =
              static_cast<int>(std::ranges::count(host_.devices, gpu.kind(), &Device::kind)),
          // A parked job may be waiting in an allocation, which must not be refused meanwhile.
          .limits = {.room = gpu.ledger().Capacity(), .ceiling = gpu.ledger().Capacity()}});
      if (entry.attempt().IsAt(ParkStep::kParked)) continue;
      const Tenant& tenant = gpu.TenantOf(entry.job.id);
      view.used = gpu.ledger().UseOf(tenant.id());
      view.peak = tenant.Need();
      view.limits = LimitsOn(gpu, tenant);
    }
    return views;
  }

 private:
  absl::Time now() const { return host_.state.now; }

  // Each of these returns whether something has changed that calls for a decision.

  bool SetPaused(Tenant& tenant, bool paused) const {
    std::optional<absl::Time>& since = tenant.usage.paused_since;
    paused = paused && MayGrow(tenant.share().source) && !tenant.job->IsFrozen();
    if (paused == since.has_value()) return false;
    since = paused ? std::optional(now()) : std::nullopt;
    return true;
  }

  bool ReportOnHost(Tenant& tenant, const UsageReported& report) {
    const Bytes budget = tenant.share().budget;
    const bool nears_edge = tenant.Resizable() && report.used > tenant.usage.peak + MiB(1) &&
                            NearEdge(report.used, budget);
    host_.memory().Report(tenant, report.used, report.peak, now());
    // A pause at an earlier budget ends as soon as the worker hears of the new one.
    return SetPaused(tenant, report.paused_at == budget) || nears_edge;
  }

  bool ReportOnGpu(Device& gpu, Tenant& tenant, const GpuUsage& reported) const {
    Usage& usage = tenant.usage;
    const std::tuple before(usage.reported, usage.wanted, usage.escaped);
    gpu.Report(tenant, reported.used, reported.peak, now());
    const bool waits = reported.wanted > tenant.share().budget;
    usage.wanted = waits ? reported.wanted : 0;
    usage.escaped = reported.escaped;
    usage.denied = usage.denied && waits;
    return SetPaused(tenant, waits && !usage.denied) ||
           before != std::tuple(usage.reported, usage.wanted, usage.escaped);
  }

  Host host_;
};

}  // namespace

PoolMaker HostPoolOf(DeviceLimits limits) {
  return [limits](State& state) { return std::make_unique<HostPool>(state, limits); };
}

}  // namespace trainshed::scheduler
