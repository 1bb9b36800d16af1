#pragma once

#include <map>
#include <set>
#include <vector>

#include "absl/functional/function_ref.h"
#include "base/process.h"

namespace trainshed::worker {

inline constexpr char kGuestVariable[] = "TRAINSHED_EXEC";

// Every descendant of this process. As it is their subreaper, neither setsid nor a double fork
// takes one out of the tree. Not thread-safe.
class ProcessTree {
 public:
  // Makes this process a subreaper.
  ProcessTree();

  // The living descendants as they are now, parents before their children.
  const std::vector<ProcessInfo>& Refresh();
  const std::vector<ProcessInfo>& processes() const { return processes_; }

  // A guest is a child that `exec` has started, or any process that comes of it. It shares the
  // job's memory, but is none of its work. Its variables must have kGuestVariable.
  void AddGuest(pid_t pid) {
    guest_children_.insert(pid);
    had_guests_ = true;
  }
  // A child that only looks at the job for a moment, and is left out of the tree.
  void AddOnlooker(ProcessId id) { onlookers_.insert(id); }
  // The processes that are no guests.
  std::vector<ProcessInfo> OwnProcesses() const;
  bool has_guests() const { return !guests_.empty(); }
  // Returns whether there was any.
  bool KillGuests() const;

  // Collects the children that have ended, passing on each PID and wait status. Returns whether any
  // descendant is left, which unlike Refresh is exact.
  static bool Reap(absl::FunctionRef<void(pid_t, int)> on_ended);

  // Stops every process, including those that are forked meanwhile.
  void Freeze();
  // Continues those that Freeze stopped, and no others.
  void Thaw();
  // A process may fork before the signal reaches it, so repeat this until Reap finds none left.
  void Kill();

 private:
  void Discover();
  bool IsGuest(const ProcessInfo& process);

  std::vector<ProcessInfo> processes_;
  std::set<ProcessId> frozen_;
  // Those that have not been discovered yet, and those that have.
  std::set<pid_t> guest_children_;
  std::map<pid_t, ProcessId> guests_;
  bool had_guests_ = false;
  std::set<ProcessId> onlookers_;
  std::string last_pid_;
  absl::Time discovered_ = absl::InfinitePast();
};

}  // namespace trainshed::worker
