#include "scheduler/host/device.h"

#include <algorithm>
#include <cmath>
#include <utility>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "scheduler/wait_reason.h"

namespace trainshed::scheduler {
namespace {

// "GPU-" and eight digits tell the GPUs of any one machine apart.
constexpr size_t kShortIdSize = 12;
// Memory that outlasts its attempt by this long is another program's after all.
constexpr absl::Duration kSlowestFree = absl::Minutes(1);
constexpr absl::Duration kTurnoverMemory = absl::Minutes(10);
constexpr size_t kRecentReadings = 4;
constexpr absl::Duration kLoadMemory = absl::Seconds(3);
// A search for a batch size raises its peak more often than this.
constexpr absl::Duration kSlowestTrial = absl::Seconds(20);
constexpr size_t kFaultsInARow = 3;
constexpr absl::Duration kBenchTime = absl::Minutes(15);

}  // namespace

Device::Device(std::string id, DeviceKind kind, DeviceLimits limits)
    : id_(std::move(id)),
      kind_(kind),
      ledger_(limits),
      reading_{.id = id_,
               .kind = kind,
               .taken = absl::InfinitePast(),
               .trouble = is_gpu() ? "the server cannot find it" : ""} {}

std::string Device::Name() const { return id_.substr(0, kShortIdSize); }

std::string Device::Memory() const { return is_gpu() ? "memory on " + Name() : "host memory"; }

const Tenant& Device::TenantOf(JobId job) const { return *tenants_by_job_.at(job); }

Tenant& Device::TenantOf(JobId job) { return *tenants_by_job_.at(job); }

const Tenant* Device::FirstPaused() const {
  for (const Tenant& tenant : tenants_) {
    if (tenant.usage.paused_since && !tenant.attempt().stop) return &tenant;
  }
  return nullptr;
}

std::string Device::DescribeHolders(JobId asker) const {
  const Tenant* largest = nullptr;
  int count = 0;
  Bytes held = 0;
  for (const Tenant& tenant : tenants_) {
    if (tenant.id() == asker) continue;
    const Bytes charge = ledger_.ChargeOf(tenant.id());
    if (largest == nullptr || charge > ledger_.ChargeOf(largest->id())) largest = &tenant;
    ++count;
    held += charge;
  }
  std::vector<std::string> parts;
  if (largest != nullptr) {
    const std::string name = NameOf(largest->id());
    parts.push_back(count == 1 ? absl::StrCat(name, " holds ", FormatSize(held))
                               : absl::StrCat(count, " running jobs hold ", FormatSize(held),
                                              ", most of all ", name));
  }
  if (unfreed_ > 0) parts.push_back(FormatSize(unfreed_) + " of an ended job is not free yet");
  if (ledger_.Offered() < ledger_.Capacity() && ledger_.others() > unfreed_) {
    parts.push_back(ledger_.DescribeOthers());
  }
  return absl::StrJoin(parts, "; ");
}

void Device::Open(Entry& entry, size_t share, bool bystander) {
  Job& job = entry.job;
  Tenant& tenant = tenants_.emplace_back(
      Tenant{.entry = &entry,
             .job = &job,
             .index = share,
             .profile_key = ProfileKeyOf(job, entry.attempt().shares.back().kind, kind_),
             .bystander = bystander});
  tenants_by_job_[job.id] = std::prev(tenants_.end());
  tenant.first_budget = tenant.share().budget;
  // A job that has run short of GPU memory before has shown that it does not make do with less.
  tenant.usage.at_work = job.history.gpu.wanted > 0;
  Recharge(tenant);
}

void Device::Recharge(Tenant& tenant) {
  ledger_.SetBudget(tenant.id(), tenant.Allowance());
  if (!is_gpu()) Charge(tenant);
}

void Device::Report(Tenant& tenant, Bytes used, Bytes peak, absl::Time now) {
  Usage& usage = tenant.usage;
  usage.reported = used;
  usage.peak = std::max({is_gpu() ? 0 : usage.peak, peak, used});
  Charge(tenant);
  // Loading data can take any time, so a GPU that is still untouched has not settled.
  if (is_gpu() && usage.peak == 0) return;
  // Waiting for memory is no sign that a new job has found its size.
  if (usage.plateau_since > now || usage.peak > usage.plateau + usage.plateau / 20 + MiB(1) ||
      (is_gpu() && usage.paused_since && !usage.at_work)) {
    usage.plateau = usage.peak;
    usage.plateau_since = now;
  }
  // Only the driver's figures show a job's contexts, so a GPU must have been read at this size.
  const bool seen = !is_gpu() || reading_.taken >= usage.plateau_since;
  usage.settled = seen && now - usage.plateau_since >= tenant.job->request.settle_time;
  usage.at_work = usage.at_work || usage.settled || now - usage.plateau_since >= kSlowestTrial;
}

void Device::Charge(Tenant& tenant) {
  const Usage& usage = tenant.usage;
  const Bytes used = std::max(usage.reported, usage.measured.value_or(0));
  if (used > 0) tenant.bystander = false;
  if (is_gpu()) leaving_ += std::max<Bytes>(0, ledger_.UseOf(tenant.id()) - used);
  // A worker leaves parked memory out of its figures, and it must not pass for another program's.
  const bool holds_parked = !is_gpu() && tenant.attempt().IsAt(ParkStep::kParked);
  ledger_.SetUse(tenant.id(), used + (holds_parked ? tenant.attempt().parked_size() : 0));
}

void Device::Close(JobId job, Bytes peak, absl::Time now) {
  if (is_gpu()) {
    const Tenant& tenant = TenantOf(job);
    // Its last allocations may have come after the last reading, so all of its budget is in doubt.
    const bool untouched = tenant.usage.measured && std::max(peak, tenant.Need()) == 0;
    const Bytes left = untouched ? 0 : ledger_.ChargeOf(job);
    unfreed_ += left;
    ledger_.Measure(ledger_.reading(), ledger_.others() + left);
    short_since_.reset();
    if (left > 0) last_close_ = now;
  }
  ledger_.Close(job);
  tenants_.erase(tenants_by_job_.extract(job).mapped());
}

void Device::Measure(GpuReading reading, absl::Time now) {
  if (benched_until_ && now >= *benched_until_) benched_until_.reset();
  AverageLoad(reading);
  reading_ = std::move(reading);
  ledger_.SetLimits(reading_.limits);
  for (Tenant& tenant : tenants_) {
    const auto found = reading_.jobs.find(tenant.id());
    tenant.usage.measured.reset();
    if (found != reading_.jobs.end() || reading_.itemized) {
      tenant.usage.measured = found == reading_.jobs.end() ? 0 : found->second;
    }
    Charge(tenant);
  }
  // It cannot show whether the attempt that has ended since gave its memory back.
  if (reading_.taken < last_close_) return;

  const Bytes lasting = ledger_.others() - unfreed_;
  const Bytes others = reading_.used ? InferOthers(reading_, *reading_.used) : lasting;
  unfreed_ =
      now - last_close_ > kSlowestFree ? 0 : std::clamp<Bytes>(others - lasting, 0, unfreed_);
  const Bytes available = reading_.limits.total - reading_.used.value_or(0);
  ledger_.Measure({available, reading_.largest_holder}, others);

  if (available >= reading_.limits.headroom / 2) {
    short_since_.reset();
  } else if (!short_since_) {
    short_since_ = now;
  }
  if (ledger_.Free() < -reading_.limits.headroom / 2) {
    for (Tenant& tenant : tenants_) tenant.usage.squeezed = true;
  }
}

Bytes Device::InferOthers(const GpuReading& reading, Bytes used) {
  Bytes unexplained = used;
  // Memory that may well be a job's, and is charged to it already.
  Bytes doubtful = 0;
  // What the jobs whose use the driver gives have left of their budgets.
  Bytes unused = 0;
  bool exact = true;
  for (const Tenant& tenant : tenants_) {
    const Usage& usage = tenant.usage;
    // NVML has managed memory in a GPU's total, but in no process's figure.
    if (usage.measured && (reading.itemized || *usage.measured >= usage.reported)) {
      unexplained -= *usage.measured;
      unused += std::max<Bytes>(0, tenant.share().budget - *usage.measured);
      continue;
    }
    exact = false;
    unexplained -= usage.reported;
    doubtful += std::max<Bytes>(0, tenant.share().budget - usage.reported);
  }
  // Taken for another program's, memory that a job is giving back would get a paused neighbour
  // refused just as its wait is about to end.
  doubtful += std::min(unused, leaving_ + reading.ended);
  if (exact) unexplained_.clear();
  if (unexplained_.size() == kRecentReadings) unexplained_.pop_front();
  unexplained_.push_back(unexplained);
  // A job's count runs ahead of the reading at times, so one low figure proves nothing.
  const Bytes others = std::max(
      reading.known_others,
      std::clamp(ledger_.others(), unexplained - doubtful, std::ranges::max(unexplained_)));
  leaving_ = std::clamp<Bytes>(unexplained - others, 0, leaving_);
  return others;
}

void Device::AverageLoad(const GpuReading& reading) {
  const double kept = std::exp(-absl::FDivDuration(
      std::clamp(reading.taken - reading_.taken, absl::ZeroDuration(), 100 * kLoadMemory),
      kLoadMemory));
  const double present = reading.utilization_percent.value_or(0);
  load_percent_ = present + (load_percent_ - present) * kept;
}

Bytes Device::OfferedSoon() const {
  return std::max(ledger_.Offered(), ledger_.Capacity() - (ledger_.others() - unfreed_));
}

bool Device::HasTurnover() const { return reading_.taken < last_close_ + kTurnoverMemory; }

std::string Device::OutOfService() const {
  if (!reading_.trouble.empty() || !benched_until_) return reading_.trouble;
  return absl::StrCat(kFaultsInARow, " different jobs in a row faulted on it, so it rests for ",
                      trainshed::FormatDuration(kBenchTime));
}

void Device::NoteFault(const std::string& profile_key, absl::Time now) {
  faulted_profiles_.insert(profile_key);
  // The count stands, so once it is back a single fault is enough.
  if (faulted_profiles_.size() >= kFaultsInARow) benched_until_ = now + kBenchTime;
}

}  // namespace trainshed::scheduler
