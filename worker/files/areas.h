#pragma once

#include <optional>
#include <string>

#include "trainshed/store/v1/job_files.pb.h"
#include "worker/files/workspace.h"

namespace trainshed::worker {

using store::v1::WriteHistory;
using store::v1::WrittenFile;

// Translates between absolute paths and the job's folders, which is how its history names files.
class Areas {
 public:
  explicit Areas(const Workspace& workspace);

  // With every link followed, as the tracer gives paths.
  const Path& RootOf(v1::FileArea area) const;
  Path PathOf(const WrittenFile& file) const;
  // Where the copy of it is that was kept when `attempt` died. Empty for one outside the folders.
  Path KeptPathOf(const WrittenFile& file, int attempt) const;

  // Only the area and the path are set. Nothing for what is not the job's work: Trainshed's own
  // files, devices, environments and caches.
  std::optional<WrittenFile> Locate(const std::string& path) const;

 private:
  JobFolders folders_;
  Path folder_;
  Path output_;
  Path checkpoints_;
  Path state_;
};

}  // namespace trainshed::worker
