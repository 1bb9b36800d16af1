// watch_gpus PROBE SYSFS PATIENCE QUARANTINE runs the server's GPU watcher alone, with times that
// suit a test. It answers each line of its input with a line of JSON:
//
//   refresh   the samples, after a fresh reading
//   latest    the samples as they are
//   doctor    the protections
//   activate  the samples, once ten more readings have come unasked

#include <csignal>
#include <iostream>
#include <latch>
#include <nlohmann/json.hpp>

#include "server/machine/gpu/watcher.h"

namespace trainshed::server {
namespace {

using Json = nlohmann::json;

template <typename T>
Json OrNull(const std::optional<T>& value) {
  return value ? Json(*value) : Json();
}

Json ToJson(const std::vector<GpuSample>& samples) {
  Json all = Json::array();
  for (const GpuSample& sample : samples) {
    Json processes = Json::array();
    for (const GpuProcess& process : sample.processes) {
      processes.push_back({process.pid, process.name, OrNull(process.bytes)});
    }
    all.push_back({{"id", sample.id},
                   {"vendor", sample.vendor == GpuVendor::kAmd ? "amd" : "nvidia"},
                   {"model", sample.model},
                   {"total", sample.total},
                   {"used", OrNull(sample.used)},
                   {"utilization", OrNull(sample.utilization_percent)},
                   {"display", sample.display},
                   {"single_process", sample.single_process},
                   {"itemized", sample.itemized},
                   {"processes", processes},
                   {"trouble", sample.trouble},
                   {"taken", absl::ToDoubleSeconds(sample.taken - absl::UnixEpoch())}});
  }
  return all;
}

Json Answer(GpuWatcher& watcher, const std::string& command) {
  if (command == "doctor") {
    Json all;
    for (const GpuProtection& protection : watcher.Protections()) {
      all[protection.name] = {protection.active, protection.detail};
    }
    return all;
  }
  if (command == "refresh") watcher.Refresh();
  if (command == "activate") {
    std::latch done(1);
    watcher.Listen([&done, left = 10](const std::vector<GpuSample>&) mutable {
      if (--left == 0) done.count_down();
    });
    watcher.SetActive(true);
    done.wait();
    watcher.Listen(nullptr);
  }
  return ToJson(watcher.Latest());
}

}  // namespace
}  // namespace trainshed::server

int main(int argc, char** argv) {
  if (argc != 5) return 2;
  signal(SIGCHLD, SIG_IGN);
  const auto watcher = trainshed::server::GpuWatcher::Start({
      .sysfs = argv[2],
      .period = absl::Milliseconds(20),
      .patience = *trainshed::ParseDuration(argv[3]),
      .start_patience = *trainshed::ParseDuration(argv[3]),
      .quarantine = *trainshed::ParseDuration(argv[4]),
      .program = argv[1],
  });
  for (std::string command; std::getline(std::cin, command);) {
    std::cout << trainshed::server::Answer(*watcher, command) << '\n' << std::flush;
  }
}
