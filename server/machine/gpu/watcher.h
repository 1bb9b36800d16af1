#pragma once

#include <functional>
#include <memory>
#include <vector>

#include "absl/time/time.h"
#include "base/file.h"
#include "server/machine/gpu/sample.h"

namespace trainshed::server {

// Keeps reading this host's GPUs. Drivers are called in other processes, so a call that hangs,
// fails or crashes costs that GPU's service and nothing more. SIGCHLD must be ignored.
// Thread-safe.
class GpuWatcher {
 public:
  struct Options {
    // Device files are looked for in "dev" beside it.
    Path sysfs = "/sys";
    absl::Duration period = absl::Milliseconds(250);
    // How long one GPU's reading may take.
    absl::Duration patience = absl::Seconds(5);
    // How long a driver may take to start. Without persistence mode it is seconds for each GPU.
    absl::Duration start_patience = absl::Minutes(2);
    // How long a GPU stays out of service after a fault.
    absl::Duration quarantine = absl::Minutes(10);
    // By default, trainshed-gpu-probe beside the running program.
    Path program;
  };
  using Listener = std::function<void(std::vector<GpuSample>)>;

  // Returns once the first reading is in or patience has run out. On a host with no GPU driver it
  // starts no process and no thread.
  static std::unique_ptr<GpuWatcher> Start(Options options);

  // Never waits for a driver.
  virtual ~GpuWatcher() = default;

  // `listener` is called after each reading, on the watcher's thread, and may call anything here
  // but Listen and Refresh. Replacing it, with nullptr for none, waits for a call in flight.
  virtual void Listen(Listener listener) = 0;

  // In a stable order: a GPU that vanished stays, with its trouble, and a new one comes last.
  // One that has never answered has no ID, and only Protections tells of it.
  virtual std::vector<GpuSample> Latest() const = 0;

  // It is brought up to date together with Latest.
  virtual GpuDiscovery Discovery() const = 0;

  // GPUs are read every period only while the watcher is active, which at first it is not.
  virtual void SetActive(bool active) = 0;

  // Starts a reading now, without waiting for it.
  virtual void Hurry() = 0;

  // Waits, for at most a second, until a reading begun after this call has reached the listener.
  virtual void Refresh() = 0;

  virtual std::vector<GpuProtection> Protections() const = 0;
};

}  // namespace trainshed::server
