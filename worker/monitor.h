#pragma once

#include <sys/types.h>

#include <string>

#include "absl/time/time.h"
#include "worker/diagnosis/diagnosis.h"
#include "worker/files/workspace.h"
#include "worker/gpu/gpu_keeper.h"
#include "worker/kernel_deaths.h"
#include "worker/link/control_channel.h"
#include "worker/memory/meter.h"
#include "worker/output/output_pump.h"
#include "worker/process/process_tree.h"
#include "worker/reach/job_door.h"
#include "worker/tracer/trace.h"

namespace trainshed::worker {

// A job that has just been launched, and what watches it. The monitor owns none of it.
struct Watched {
  pid_t command = 0;
  const v1::ClaimAttemptResponse* claim_response = nullptr;
  const Workspace* workspace = nullptr;
  ProcessTree* tree = nullptr;
  Meter* meter = nullptr;
  GpuKeeper* gpus = nullptr;
  const OutputPump* pump = nullptr;
  // These two are null for a program that only prepares the job.
  KernelDeaths* kernel_deaths = nullptr;
  JobDoor* door = nullptr;
  const Trace* trace = nullptr;
  LogSpool* spool = nullptr;
  ControlChannel* control = nullptr;
  // Hangs up if the warden dies, and becomes readable if its pod is being taken away.
  int warden = -1;
  // For such a program: what the job is busy with.
  std::string preparing;
  // As in Invocation.
  int pool_threads = 1;
};

struct Observation {
  // `free_disk` and `free_shm` are left unset, for the caller to fill in.
  Ending ending;
  absl::Duration run_time;
  // The job was killed because its warden was.
  bool warden_lost = false;
  // The job was stopped because its pod was told to end.
  bool evicted = false;
  // As in Parker::loss. The job was killed for it.
  std::string gpu_loss;
  v1::CpuUse cpu;
  // For a rank of a gang that hung or was ended by another rank. Both are as in GangWatch.
  std::optional<Stuck> standstill;
  std::optional<absl::Time> failures_since;
};

// Holds the job to its budget, its time limits and the server's orders. Returns only when every one
// of its processes is gone. SIGCHLD must be blocked in every thread.
Observation Monitor(const Watched& watched);

}  // namespace trainshed::worker
