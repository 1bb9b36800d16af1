#include "server/machine/gpu/watcher.h"

#include <algorithm>
#include <condition_variable>
#include <mutex>
#include <thread>

#include "base/doorbell.h"
#include "base/home.h"
#include "base/process.h"
#include "server/machine/gpu/poller.h"

namespace trainshed::server {
namespace {

// How long the readings of quick GPUs are held back for a slow one's.
constexpr absl::Duration kGrace = absl::Milliseconds(100);
constexpr absl::Duration kRefreshLimit = absl::Seconds(1);

class Watcher : public GpuWatcher {
 public:
  Watcher(const Options& options, const std::vector<GpuVendor>& vendors)
      : period_(options.period),
        poller_(options, vendors),
        discovery_(poller_.Discovery()),
        protections_(poller_.Protections()) {
    if (vendors.empty()) return;
    thread_ = std::thread(&Watcher::Run, this, MonotonicNow() + options.patience / 2);
    AwaitReading(options.patience);
  }

  ~Watcher() override {
    if (!thread_.joinable()) return;
    Change([&] { stopping_ = true; });
    thread_.join();
  }

  void Listen(Listener listener) override {
    const std::lock_guard lock(listener_mutex_);
    listener_ = std::move(listener);
  }

  std::vector<GpuSample> Latest() const override {
    const std::lock_guard lock(mutex_);
    return samples_;
  }

  GpuDiscovery Discovery() const override {
    const std::lock_guard lock(mutex_);
    return discovery_;
  }

  void SetActive(bool active) override {
    const std::lock_guard lock(mutex_);
    if (std::exchange(active_, active) != active) doorbell_.Ring();
  }

  void Hurry() override {
    Change([&] { wanted_ = MonotonicNow(); });
  }

  void Refresh() override {
    if (thread_.joinable()) AwaitReading(kRefreshLimit);
  }

  std::vector<GpuProtection> Protections() const override {
    const std::lock_guard lock(mutex_);
    return protections_;
  }

 private:
  void Change(const std::function<void()>& change) {
    const std::lock_guard lock(mutex_);
    change();
    doorbell_.Ring();
  }

  void AwaitReading(absl::Duration limit) {
    const absl::Time start = MonotonicNow();
    Hurry();
    std::unique_lock lock(mutex_);
    delivered_.wait_for(lock, absl::ToChronoNanoseconds(limit),
                        [&] { return delivered_since_ >= start; });
  }

  // Until `earliest`, the first delivery waits for every GPU, which keeps them in the drivers'
  // order.
  void Run(absl::Time earliest) {
    // When what the poller has learned must go out, even if some GPUs are yet to answer.
    absl::Time overdue = absl::InfiniteFuture();
    absl::Time served = absl::InfinitePast();
    while (true) {
      std::unique_lock lock(mutex_);
      if (stopping_) return;
      const absl::Time now = MonotonicNow();
      if (active_ && now >= wanted_ + period_) wanted_ = now;
      const absl::Time wanted = wanted_;
      const absl::Time next_reading = active_ ? wanted + period_ : absl::InfiniteFuture();
      lock.unlock();

      if (poller_.Step(wanted, now)) overdue = std::min(overdue, std::max(now + kGrace, earliest));
      const absl::Time since = poller_.ReadSince(wanted);
      const bool undelivered = served < wanted || overdue < absl::InfiniteFuture();
      if (now >= overdue || (since == wanted && undelivered)) {
        Deliver(since, now);
        served = since;
        earliest = absl::InfinitePast();
        overdue = absl::InfiniteFuture();
      }
      std::vector<pollfd> descriptors = poller_.Descriptors();
      doorbell_.Wait(std::min({next_reading, overdue, poller_.Deadline()}) - MonotonicNow(),
                     absl::MakeSpan(descriptors));
    }
  }

  void Deliver(absl::Time since, absl::Time now) {
    std::vector<GpuSample> samples = poller_.Samples(now);
    {
      const std::lock_guard lock(mutex_);
      samples_ = samples;
      discovery_ = poller_.Discovery();
      protections_ = poller_.Protections();
    }
    {
      const std::lock_guard lock(listener_mutex_);
      if (listener_) listener_(std::move(samples));
    }
    const std::lock_guard lock(mutex_);
    delivered_since_ = std::max(delivered_since_, since);
    delivered_.notify_all();
  }

  const absl::Duration period_;
  // The thread's alone.
  GpuPoller poller_;
  Doorbell doorbell_;

  std::mutex listener_mutex_;
  Listener listener_;

  mutable std::mutex mutex_;
  std::condition_variable delivered_;
  std::vector<GpuSample> samples_;
  GpuDiscovery discovery_;
  std::vector<GpuProtection> protections_;
  // Each GPU is owed a reading that begins at this time or later.
  absl::Time wanted_ = absl::InfinitePast();
  absl::Time delivered_since_ = absl::InfinitePast();
  bool active_ = false;
  bool stopping_ = false;

  std::thread thread_;
};

}  // namespace

std::unique_ptr<GpuWatcher> GpuWatcher::Start(Options options) {
  const std::vector<GpuVendor> vendors = InstalledVendors(options.sysfs);
  if (!vendors.empty() && options.program.empty()) {
    // If it is missing, the failure to run it is each driver's trouble.
    options.program = SiblingProgram(kProbeProgram).value_or(kProbeProgram);
  }
  return std::make_unique<Watcher>(options, vendors);
}

}  // namespace trainshed::server
