// The folders that an attempt works in.
#pragma once

#include "absl/status/status.h"
#include "base/cache_layout.h"
#include "base/file.h"
#include "base/job_folders.h"
#include "trainshed/v1/spec.pb.h"

namespace trainshed {
class BlobClient;
}

namespace trainshed::worker {

class Chore;
class ServerLink;

struct Workspace {
  JobFolders folders;
  Path workdir;
  Path checkpoints;
  // The job's HOME. Empty: that of its account.
  Path home;
  // See Assignment.shared_writes.
  Path shared_writes;
  CacheLayout cache;
};

// Only works out the paths.
Workspace LocateWorkspace(const Path& job_dir, const v1::JobSpec& spec);

// Makes what is missing. If no earlier attempt has, it unpacks the upload and inputs, and brings
// what the job starts with from other jobs. It may be interrupted anywhere.
absl::Status PrepareWorkspace(const Workspace& workspace, const v1::JobSpec& spec,
                              const ServerLink& link, Chore& chore);
// The part of that which no other node shares.
absl::Status PrepareLocalFiles(const JobFolders& folders);

}  // namespace trainshed::worker
