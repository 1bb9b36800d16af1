#include "server/machine/gpu/poller.h"

#include <algorithm>
#include <cstdlib>

#include "absl/log/log.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_split.h"
#include "base/text.h"

namespace trainshed::server {
namespace {

// GPUs are listed again after this many times the patience: by default, a minute.
constexpr int kListingInterval = 12;

std::string_view VendorName(GpuVendor vendor) {
  return vendor == GpuVendor::kAmd ? "AMD" : "NVIDIA";
}

// The module may not be loaded before the library's first use, and WSL has none.
bool HasNvidiaDriver(const Path& sysfs) {
  if (Exists(sysfs / "module/nvidia") || Exists(sysfs / "../dev/nvidiactl")) return true;
  const char* extra = getenv("LD_LIBRARY_PATH");
  const std::string folders = absl::StrCat(
      extra == nullptr ? "" : extra, ":/usr/lib/x86_64-linux-gnu:/usr/lib64:/usr/lib/wsl/lib");
  for (const std::string_view folder : absl::StrSplit(folders, ':', absl::SkipEmpty())) {
    if (Exists(Path(folder) / "libnvidia-ml.so.1")) return true;
  }
  return false;
}

}  // namespace

std::vector<GpuVendor> InstalledVendors(const Path& sysfs) {
  std::vector<GpuVendor> vendors;
  if (HasNvidiaDriver(sysfs)) vendors.push_back(GpuVendor::kNvidia);
  if (Exists(sysfs / "class/kfd/kfd/topology")) vendors.push_back(GpuVendor::kAmd);
  return vendors;
}

GpuPoller::GpuPoller(GpuWatcher::Options options, const std::vector<GpuVendor>& vendors)
    : options_(std::move(options)) {
  for (const GpuVendor vendor : vendors) {
    drivers_.emplace_back(vendor, Command(vendor), options_);
  }
}

std::vector<std::string> GpuPoller::Command(GpuVendor vendor) const {
  return {options_.program, std::string(VendorWord(vendor)), options_.sysfs};
}

bool GpuPoller::Step(absl::Time wanted, absl::Time now) {
  bool news = false;
  for (Driver& driver : drivers_) {
    ProbeProcess& lister = driver.lister;
    const bool listed = driver.listing && driver.listing->error.empty();
    const absl::Duration age = listed ? options_.patience * kListingInterval : absl::ZeroDuration();
    if (std::optional<ProbeReport> listing = lister.Collect(now)) {
      TakeListing(driver, *std::move(listing), now);
      news = true;
    } else if (lister.asked() + age < wanted && lister.CanAsk(now)) {
      lister.Ask(now);
    }
    for (Reader& reader : driver.readers) {
      if (std::optional<ProbeReport> reading = reader.probe.Collect(now)) {
        TakeReading(driver.vendor, reader, *std::move(reading), now);
        news = true;
      }
      if (reader.probe.asked() < wanted && reader.probe.CanAsk(now)) reader.probe.Ask(now);
    }
  }
  return news;
}

void GpuPoller::TakeListing(Driver& driver, ProbeReport listing, absl::Time now) {
  // NVML counts the GPUs only when it starts.
  driver.lister.Kill();
  if (!listing.error.empty()) {
    LOG_IF(WARNING, !driver.listing || driver.listing->error != listing.error)
        << "cannot list " << VendorName(driver.vendor) << " GPUs: " << listing.error;
  } else if (!std::ranges::equal(listing.keys, driver.readers, {}, {}, &Reader::key)) {
    // A key may now mean another GPU, so all start afresh.
    driver.readers.clear();
    for (const std::string& key : listing.keys) {
      std::vector<std::string> command = Command(driver.vendor);
      command.push_back(key);
      driver.readers.emplace_back(std::move(command), options_);
    }
    for (const Gpu& gpu : gpus_) {
      if (gpu.latest.sample.vendor != driver.vendor) continue;
      Blind(gpu.latest.sample.id, "the driver no longer shows it", now);
    }
  }
  driver.listing = std::move(listing);
}

void GpuPoller::TakeReading(GpuVendor vendor, Reader& reader, ProbeReport reading, absl::Time now) {
  reader.answered = reader.probe.asked();
  LOG_IF(WARNING, !reading.error.empty() && reading.error != reader.error)
      << "cannot read " << VendorName(vendor) << " GPU " << reader.key << ": " << reading.error;
  reader.error = reading.error;
  GpuSample& sample = reading.sample;
  if (!sample.id.empty() && sample.id != reader.id) {
    Blind(reader.id, "the driver no longer shows it", now);
    reader.id = sample.id;
  }
  if (reader.id.empty()) return;
  sample.vendor = vendor;
  sample.taken = reader.answered;
  Gpu* gpu = Find(reader.id);
  if (gpu == nullptr) gpu = &gpus_.emplace_back(Gpu{.latest = reading});
  if (!reading.fault.empty()) {
    LOG(WARNING) << reader.id << " reported " << reading.fault;
    gpu->fault = reading.fault;
    gpu->fault_time = now;
  }
  if (reading.error.empty()) {
    gpu->latest = std::move(reading);
  } else {
    Blind(reader.id, reading.error, reader.answered);
  }
}

GpuPoller::Gpu* GpuPoller::Find(const std::string& id) {
  const auto found =
      std::ranges::find_if(gpus_, [&](const Gpu& gpu) { return gpu.latest.sample.id == id; });
  return found == gpus_.end() ? nullptr : &*found;
}

void GpuPoller::Blind(const std::string& id, const std::string& why, absl::Time when) {
  Gpu* gpu = Find(id);
  if (gpu == nullptr) return;
  GpuSample& sample = gpu->latest.sample;
  sample.used.reset();
  sample.utilization_percent.reset();
  sample.processes.clear();
  sample.itemized = false;
  sample.trouble = why;
  sample.taken = when;
}

std::vector<pollfd> GpuPoller::Descriptors() const {
  std::vector<pollfd> descriptors;
  for (const Driver& driver : drivers_) {
    descriptors.push_back({.fd = driver.lister.descriptor(), .events = POLLIN});
    for (const Reader& reader : driver.readers) {
      descriptors.push_back({.fd = reader.probe.descriptor(), .events = POLLIN});
    }
  }
  return descriptors;
}

absl::Time GpuPoller::Deadline() const {
  absl::Time deadline = absl::InfiniteFuture();
  for (const Driver& driver : drivers_) {
    deadline = std::min(deadline, driver.lister.deadline());
    for (const Reader& reader : driver.readers) {
      deadline = std::min(deadline, reader.probe.deadline());
    }
  }
  return deadline;
}

absl::Time GpuPoller::ReadSince(absl::Time wanted) const {
  absl::Time since = wanted;
  for (const Driver& driver : drivers_) {
    if (!driver.listing) return absl::InfinitePast();
    for (const Reader& reader : driver.readers) {
      if (reader.probe.busy() && !reader.probe.hung()) since = std::min(since, reader.answered);
    }
  }
  return since;
}

void GpuPoller::SettleOrder() {
  for (const Driver& driver : drivers_) {
    for (const Reader& reader : driver.readers) {
      Gpu* gpu = Find(reader.id);
      if (gpu != nullptr && gpu >= gpus_.data() + ordered_) {
        std::rotate(&gpus_[ordered_++], gpu, gpu + 1);
      }
    }
  }
  ordered_ = gpus_.size();
}

// NVML promises no order, and CUDA is told to go by PCI address. So NVML's numbers are dealt out
// again in that order, which leaves a gap for any GPU that has not answered.
void GpuPoller::NumberByAddress(std::vector<GpuSample>& samples) {
  std::vector<int> numbers;
  std::vector<std::pair<int64_t, size_t>> addresses;
  for (const Driver& driver : drivers_) {
    for (const Reader& reader : driver.readers) {
      const Gpu* gpu = driver.vendor == GpuVendor::kNvidia ? Find(reader.id) : nullptr;
      if (gpu == nullptr || gpu->latest.pci_address == 0) continue;
      numbers.push_back(gpu->latest.sample.number);
      addresses.emplace_back(gpu->latest.pci_address, gpu - gpus_.data());
    }
  }
  std::ranges::sort(numbers);
  std::ranges::sort(addresses);
  for (size_t i = 0; i < numbers.size(); ++i) samples[addresses[i].second].number = numbers[i];
}

std::vector<GpuSample> GpuPoller::Samples(absl::Time now) {
  SettleOrder();
  std::vector<GpuSample> samples;
  for (const Gpu& gpu : gpus_) {
    GpuSample& sample = samples.emplace_back(gpu.latest.sample);
    if (sample.trouble.empty() && now < gpu.fault_time + options_.quarantine) {
      sample.trouble =
          absl::StrCat("it reported ", gpu.fault, ", and returns after ",
                       trainshed::FormatDuration(options_.quarantine), " without a fault");
    }
  }
  NumberByAddress(samples);
  return samples;
}

GpuDiscovery GpuPoller::Discovery() const {
  GpuDiscovery discovery;
  const auto note = [&](const Driver& driver, const std::string& error) {
    if (error.empty()) return;
    discovery.trouble =
        absl::StrCat("an ", VendorName(driver.vendor), " GPU cannot be read: ", error);
  };
  for (const Driver& driver : drivers_) {
    discovery.pending |= !driver.listing;
    if (driver.listing && driver.readers.empty()) note(driver, driver.listing->error);
    for (const Reader& reader : driver.readers) {
      discovery.pending |= reader.answered == absl::InfinitePast();
      if (reader.id.empty()) note(driver, reader.error);
    }
  }
  return discovery;
}

std::vector<GpuProtection> GpuPoller::Protections() const {
  std::vector<GpuProtection> protections;
  for (const Driver& driver : drivers_) Describe(driver, protections);
  if (drivers_.empty()) {
    protections.push_back({"GPU memory", false, "this host has no NVIDIA or AMD driver"});
  }
  return protections;
}

void GpuPoller::Describe(const Driver& driver, std::vector<GpuProtection>& protections) const {
  const auto add = [&](std::string_view what, const std::string& lack, const std::string& how) {
    protections.push_back({absl::StrCat(VendorName(driver.vendor), " ", what), lack.empty(),
                           lack.empty() ? how : lack});
  };
  std::string unmeasured;
  std::string unitemized;
  std::string unwatched;
  const auto note = [](std::string& lacks, std::string_view gpu, const std::string& why) {
    if (!why.empty()) absl::StrAppend(&lacks, lacks.empty() ? "" : "; ", gpu, ": ", why);
  };
  for (const Reader& reader : driver.readers) {
    if (reader.id.empty()) {
      note(unmeasured, "GPU " + reader.key, reader.error.empty() ? "no answer yet" : reader.error);
    }
  }
  int measured = 0;
  for (const Gpu& gpu : gpus_) {
    const GpuSample& sample = gpu.latest.sample;
    if (sample.vendor != driver.vendor) continue;
    note(unmeasured, sample.id, sample.trouble);
    if (!sample.trouble.empty()) continue;
    ++measured;
    note(unitemized, sample.id, gpu.latest.gap);
    note(unwatched, sample.id, gpu.latest.blind_to_faults);
  }
  const ProbeReport listing = driver.listing.value_or(ProbeReport{.error = "no answer yet"});
  if (measured == 0 && unmeasured.empty()) {
    unmeasured = listing.error.empty() ? "the driver shows no GPU" : listing.error;
  }
  add("GPU memory", unmeasured,
      absl::StrCat(Count(measured, "GPU"), " read every ",
                   trainshed::FormatDuration(options_.period), " while there are jobs",
                   listing.method.empty() ? "" : ", through ", listing.method));
  if (measured == 0) return;
  add("memory by process", unitemized, "the driver says what each process holds");
  add("GPU faults", unwatched,
      absl::StrCat("a fault takes a GPU out of service for ",
                   trainshed::FormatDuration(options_.quarantine)));
}

}  // namespace trainshed::server
