#include "worker/files/checkpoints.h"

#include <algorithm>

#include "base/rpc/job_files.h"
#include "base/rpc/manifest.h"

namespace trainshed::worker {
namespace {

// Until `visit` returns false.
void VisitFiles(const Path& folder,
                absl::FunctionRef<bool(const std::string&, const struct stat&)> visit) {
  if (struct stat info{}; stat(folder.c_str(), &info) == 0 && S_ISREG(info.st_mode)) {
    visit(folder.filename(), info);
    return;
  }
  bool goes_on = true;
  WalkFolder(
      folder,
      [&](const std::string& path, const struct stat& info) {
        if (goes_on && S_ISREG(info.st_mode) && !IsLog(path)) goes_on = visit(path, info);
        return goes_on;
      },
      [](const std::string&, const absl::Status&) {});
}

}  // namespace

bool HasCheckpoint(const Path& folder) {
  bool found = false;
  VisitFiles(folder, [&](const std::string& path, const struct stat&) {
    found = !IsTemporary(path);
    return !found;
  });
  return found;
}

absl::Time LastCheckpointWrite(const Path& folder) {
  absl::Time last = absl::InfinitePast();
  VisitFiles(folder, [&](const std::string&, const struct stat& info) {
    last = std::max(last, absl::TimeFromTimespec(info.st_mtim));
    return true;
  });
  return last;
}

}  // namespace trainshed::worker
