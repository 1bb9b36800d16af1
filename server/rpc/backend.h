#pragma once

#include <functional>

#include "server/config/settings.h"
#include "server/executor/executor.h"
#include "server/jobs/coordinator.h"
#include "server/jobs/intake.h"
#include "server/jobs/janitor.h"
#include "server/machine/host_probe.h"
#include "server/rpc/channel_board.h"
#include "server/rpc/stream_hub.h"
#include "server/store/blob_store.h"
#include "server/store/disk_reserve.h"
#include "server/store/log_store.h"
#include "server/users/accounts.h"
#include "server/users/users.h"
#include "trainshed/v1/job_service.pb.h"

namespace trainshed::server {

// What the services delegate to. It owns none of it.
struct Backend {
  const Store* store = nullptr;
  const LogStore* logs = nullptr;
  const BlobStore* blobs = nullptr;
  DiskReserve* reserve = nullptr;
  HostProbe* probe = nullptr;
  GpuInventory* gpus = nullptr;
  Coordinator* coordinator = nullptr;
  const Intake* intake = nullptr;
  const JobFiles* files = nullptr;
  Janitor* janitor = nullptr;
  // Apart, so that bulk output never delays a worker's orders.
  StreamHub* followers = nullptr;
  StreamHub* workers = nullptr;
  ChannelBoard* channels = nullptr;
  Users* users = nullptr;
  // Null where jobs do not run on this host.
  const Accounts* accounts = nullptr;
  const Catalog* catalog = nullptr;
  // For access codes, as PEM. Empty unless the server made its own.
  std::string own_certificate;
  // Calls come through the socket that only the server's own user can open.
  bool on_own_socket = false;
  absl::Duration pause_limit;
  absl::Duration park_timeout;
  Bytes max_kept = 0;
  Bytes max_cache = 0;
  // The parts of it that never change, and the protections that do.
  v1::ServerInfo info;
  std::function<std::vector<v1::Protection>(bool check_logout)> changing_protections;
  std::function<void()> stop;
  Layout layout;
  // As in dashboard_service.proto.
  std::function<absl::StatusOr<std::string>(const Principal&, const std::string& host)>
      dashboard_link;
};

}  // namespace trainshed::server
