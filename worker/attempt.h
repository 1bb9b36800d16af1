// What the three phases of an attempt share: prepare.h, run.h and deliver.h.
#pragma once

#include <functional>
#include <optional>
#include <string>

#include "absl/status/status.h"
#include "base/account.h"
#include "worker/files/attempt_files.h"
#include "worker/files/workspace.h"
#include "worker/link/control_channel.h"
#include "worker/link/server_link.h"
#include "worker/output/log_spool.h"
#include "worker/reach/job_door.h"

namespace trainshed::worker {

struct AttemptContext {
  const v1::ClaimAttemptResponse* claim_response = nullptr;
  const Workspace* workspace = nullptr;
  AttemptFiles* files = nullptr;
  // Optional.
  Path cgroup;
  // The job's, if the worker is root and acts as it.
  std::optional<Account> account;
  const ServerLink* link = nullptr;
  ControlChannel* control = nullptr;
  LogSpool* spool = nullptr;
  JobDoor* door = nullptr;
  // Hangs up if the warden dies.
  int warden = -1;
  // Called just before the command starts. An error prevents it.
  std::function<absl::Status()> before_launch;
};

}  // namespace trainshed::worker
