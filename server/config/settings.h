#pragma once

#include <optional>
#include <string>
#include <vector>

#include "absl/time/time.h"
#include "base/file.h"
#include "base/rpc/host_port.h"
#include "base/units.h"
#include "server/config/kubernetes_settings.h"

namespace trainshed::server {

struct GpuSettings {
  // The IDs, or their beginnings, of those that jobs may use. Unset: all that the server's own
  // CUDA_VISIBLE_DEVICES and the like leave visible, or with `all_gpus` every one.
  std::optional<std::vector<std::string>> chosen;
  bool all_gpus = false;
  std::optional<Bytes> gpu_headroom;
  std::optional<Bytes> display_headroom;
  int display_jobs = 1;
  absl::Duration park_timeout = absl::Minutes(2);
  Path sysfs = "/sys";
};

struct NetworkSettings {
  std::optional<HostPort> listen;
  // A port of 0 stands for that of `listen`.
  std::optional<HostPort> advertise;
  // Where the status page and the metrics are served.
  std::optional<HostPort> http;
  bool always_tls = false;
  Path tls_cert;
  Path tls_key;
  Path tls_ca;

  bool NeedsTls(const HostPort& address) const {
    return always_tls || !tls_cert.empty() || !address.IsLoopback();
  }
};

struct NamedPath {
  std::string name;
  Path path;
};

// What the operator has named for jobs to pick.
struct Catalog {
  // The first is the default.
  std::vector<NamedPath> pythons;
  std::vector<NamedPath> data_folders;
};

enum class ExecutorKind { kLocal, kKubernetes };

// Above the image's own account, and those of systems.
inline constexpr int kLowestMadeAccount = 1001;

// What the operator chooses. What is unset is worked out from the machine.
struct Settings : GpuSettings, NetworkSettings, Catalog {
  // Empty: the state folder's own.
  Path settings_file;
  ExecutorKind executor = ExecutorKind::kLocal;
  KubernetesSettings kubernetes;
  std::optional<Bytes> host_memory;
  std::optional<Bytes> headroom;
  std::optional<int> cpus;
  std::optional<int> max_running;
  Path cgroup;
  bool users_trust_each_other = false;
  // Set: as root, the server makes its users' Unix accounts, and this is the first one's number.
  std::optional<int> first_account;
  int max_queued = 100'000;
  Bytes max_upload = GiB(10);
  Bytes max_log = GiB(4);
  Bytes max_kept = GiB(32);
  Bytes max_cache = GiB(32);
  absl::Duration retention = absl::Hours(30 * 24);
  absl::Duration pause_limit = absl::Minutes(10);
};

}  // namespace trainshed::server
