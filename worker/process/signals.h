// The gentler ways of ending a job's processes.
#pragma once

#include <optional>
#include <set>

#include "worker/process/process_tree.h"

namespace trainshed::worker {

// Asks a job's processes to end, with SIGTERM.
class PoliteStop {
 public:
  // Asks, once each, the processes that have nobody else to tell them: this process's own children,
  // and those of shells, which pass nothing on. A trainer's helpers are left to the trainer, and so
  // is what it writes to through a pipe, since it may need them while it saves. Call it again as
  // processes end.
  void Ask(const ProcessTree& tree);

 private:
  // Those that were there at the first call.
  std::optional<std::set<ProcessId>> present_;
  std::set<ProcessId> asked_;
};

bool IsPython(const ProcessInfo& process);

// Has the tracer end the wait of each Python whose script has finished. False if there is no
// Python.
bool NudgePythons(const ProcessTree& tree);

// Freezes the tree, then aborts its Python processes one at a time, so that each prints its stacks.
void PrintPythonStacks(ProcessTree& tree);

}  // namespace trainshed::worker
