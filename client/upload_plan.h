// Chooses what an upload holds.
#pragma once

#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "base/file.h"
#include "trainshed/v1/blob_service.pb.h"

namespace trainshed {

struct UploadPlan {
  v1::Manifest manifest;
  // Left out on purpose. A folder is named once, with a trailing '/'.
  std::vector<std::string> ignored;
  // Left out because a manifest cannot hold it, each as "PATH: why".
  std::vector<std::string> unsendable;
};

// Describes `root`, which is absolute, less `.git`, Trainshed's own state folder, the relative
// paths in `excluded`, and what .gitignore and .trainshedignore files name. Inside a Git checkout
// the ignore files above `root` count too. No .gitignore keeps out what Git tracks, nor
// what is in `checkpoint_dir`. More than `max_bytes` is refused before any file is
// read, with the names of the largest parts.
absl::StatusOr<UploadPlan> PlanUpload(const Path& root, const std::vector<std::string>& excluded,
                                      Bytes max_bytes, const Path& checkpoint_dir = {});

}  // namespace trainshed
