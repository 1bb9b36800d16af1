// What a job's processes have open, as /proc shows it. Thread-safe.
#pragma once

#include "absl/status/statusor.h"
#include "base/file.h"
#include "trainshed/v1/worker_service.pb.h"
#include "worker/files/areas.h"

namespace trainshed::worker {

// The files in the job's folders that are open or mapped for writing.
v1::OpenFiles FindOpenFiles(const Areas& areas);

// Connects to a loopback port, but only if one of the job's processes is what listens there. On one
// host all jobs share their ports, with each other and with every other program.
absl::StatusOr<Fd> ConnectToOwnPort(int port);

}  // namespace trainshed::worker
