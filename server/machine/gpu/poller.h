#pragma once

#include <poll.h>

#include <list>
#include <string>
#include <vector>

#include "server/machine/gpu/probe_process.h"
#include "server/machine/gpu/watcher.h"

namespace trainshed::server {

// The vendors whose driver is on this host, even in part. It costs a few calls to stat().
std::vector<GpuVendor> InstalledVendors(const Path& sysfs);

// What is known of this host's GPUs, and the probes that find it out: one that lists each vendor's
// GPUs now and then, and one for each GPU. Never blocks. Not thread-safe.
class GpuPoller {
 public:
  GpuPoller(GpuWatcher::Options options, const std::vector<GpuVendor>& vendors);

  // Takes in what the probes have said, and asks those not asked since `wanted`. True if any spoke.
  bool Step(absl::Time wanted, absl::Time now);

  // Step has more to do at an event on one of these, or at this time.
  std::vector<pollfd> Descriptors() const;
  absl::Time Deadline() const;

  // Every GPU that is worth waiting for has had a reading that began at this time or later.
  absl::Time ReadSince(absl::Time wanted) const;

  // New GPUs come last, in their drivers' order.
  std::vector<GpuSample> Samples(absl::Time now);
  GpuDiscovery Discovery() const;
  std::vector<GpuProtection> Protections() const;

 private:
  struct Reader {
    Reader(std::vector<std::string> command, const GpuWatcher::Options& options)
        : key(command.back()),
          probe(std::move(command), options.patience, options.start_patience) {}

    std::string key;
    ProbeProcess probe;
    // When the question that it last answered was put.
    absl::Time answered = absl::InfinitePast();
    // The GPU that it last read, if any.
    std::string id;
    std::string error;
  };

  struct Driver {
    Driver(GpuVendor whose, std::vector<std::string> command, const GpuWatcher::Options& options)
        : vendor(whose), lister(std::move(command), options.patience, options.start_patience) {}

    GpuVendor vendor;
    ProbeProcess lister;
    std::optional<ProbeReport> listing;
    std::list<Reader> readers;
  };

  struct Gpu {
    ProbeReport latest;
    std::string fault;
    absl::Time fault_time = absl::InfinitePast();
  };

  std::vector<std::string> Command(GpuVendor vendor) const;
  void TakeListing(Driver& driver, ProbeReport listing, absl::Time now);
  void TakeReading(GpuVendor vendor, Reader& reader, ProbeReport reading, absl::Time now);
  void SettleOrder();
  void NumberByAddress(std::vector<GpuSample>& samples);
  Gpu* Find(const std::string& id);
  void Blind(const std::string& id, const std::string& why, absl::Time when);
  void Describe(const Driver& driver, std::vector<GpuProtection>& protections) const;

  const GpuWatcher::Options options_;
  std::list<Driver> drivers_;
  std::vector<Gpu> gpus_;
  // How many of them have been given out, and so keep their places.
  size_t ordered_ = 0;
};

}  // namespace trainshed::server
