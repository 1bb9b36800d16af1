#include "worker/memory/helpers.h"

#include <fcntl.h>

#include <algorithm>
#include <cstdio>

namespace trainshed::worker {

bool HasHelper(const ProcessTree& tree, std::string_view name) {
  return std::ranges::count(tree.processes(), name, &ProcessInfo::name) > 0;
}

bool SignalHelpers(const ProcessTree& tree, std::string_view name, int signal) {
  for (const ProcessInfo& process : tree.processes()) {
    if (process.name == name) SignalProcess(process.id, signal);
  }
  return HasHelper(tree, name);
}

void LeaveForJob(const Path& path, std::string_view content) {
  const Path partial = path.native() + ".tmp";
  std::remove(partial.c_str());
  const absl::StatusOr<Fd> file = OpenFile(partial, O_WRONLY | O_CREAT | O_EXCL);
  if (file.ok() && WriteAll(file->get(), content).ok()) std::rename(partial.c_str(), path.c_str());
}

}  // namespace trainshed::worker
