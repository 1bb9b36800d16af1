#pragma once

#include <atomic>
#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "scheduler/readings.h"
#include "server/config/settings.h"
#include "server/executor/executor.h"
#include "server/machine/gpu/watcher.h"
#include "server/machine/park_trials.h"

namespace trainshed::server {

// The GPUs that the operator gives to jobs, read in the scheduler's terms: with their headroom, and
// with each process attributed to its job or to another program. Thread-safe.
class GpuInventory {
 public:
  struct Readings {
    std::vector<scheduler::GpuReading> gpus;
    scheduler::GpuSearch search;
  };

  // A GPU as `devices` shows it, apart from what the scheduler knows.
  struct Listing {
    std::string id;
    std::string model;
    // Other programs, largest first.
    std::vector<GpuProcess> holders;
  };

  // INVALID_ARGUMENT if the settings name a GPU that is known not to be there. `executor` must
  // outlive it. The outcomes of trials of parking are kept in `trials`.
  static absl::StatusOr<std::unique_ptr<GpuInventory>> Open(const GpuSettings& settings,
                                                            const Executor* executor, Path trials);

  // As in GpuWatcher.
  void Listen(std::function<void(Readings)> listener);
  Readings Latest() const;
  // While no job is alive, parking is tried on any GPU that has not had its trial.
  void SetActive(bool active);
  void Hurry();
  void Refresh();
  // Nobody reads the GPUs of an idle server, and a job must not be admitted against old figures.
  void RefreshIfIdle();

  std::vector<Listing> List() const;
  std::vector<v1::Protection> Protections() const;

 private:
  GpuInventory(GpuSettings settings, const Executor* executor, std::unique_ptr<GpuWatcher> watcher,
               Path trials);

  std::vector<GpuSample> Chosen(std::vector<GpuSample> samples) const;
  std::string WhyNoneChosen() const;
  v1::Protection DescribeParking() const;
  Readings Translate(const GpuDiscovery& discovery, std::vector<GpuSample> samples) const;

  const GpuSettings settings_;
  const Executor* const executor_;
  // Null with --gpus none, so that no driver is even loaded.
  const std::unique_ptr<GpuWatcher> watcher_;
  std::atomic<bool> active_ = false;
  ParkTrials trials_;
};

}  // namespace trainshed::server
