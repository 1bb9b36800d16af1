#include "worker/memory/helpers.h"

#include <algorithm>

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

}  // namespace trainshed::worker
