// A job's private folders, which its workers fill and the server removes.
#pragma once

#include <string>

#include "base/file.h"

namespace trainshed {

struct JobFolders {
  Path root;
  // For what only one machine's processes share, where `root` is on a network volume. Optional.
  Path local;

  // Where a job that does not run in place runs.
  Path work() const { return root / "work"; }
  // Present once `work` holds the whole upload: the manifest that it was made from.
  Path unpacked() const { return root / "unpacked"; }
  // The inode of each of that manifest's entries, which tells a file from one moved into its place.
  Path unpacked_inodes() const { return root / "unpacked-inodes"; }
  // Present once the job has the files of the job that it resumes.
  Path inherited() const { return root / "inherited"; }
  Path input() const { return root / "input"; }
  // Present once `input` is whole: the ID of the boot in which it was written.
  Path input_unpacked() const { return root / "input-unpacked"; }
  // The socket that the job may listen on.
  Path channel() const { return Local() / "channel"; }
  // A notebook's job asks about its kernel's death in the first, and is answered in the second.
  Path kernel_death() const { return Local() / "kernel-death"; }
  Path kernel_diagnosis() const { return Local() / "kernel-diagnosis"; }
  // A notebook's job finds its present budget of host memory there, in bytes.
  Path budget() const { return Local() / "budget"; }
  Path output() const { return root / "output"; }
  // Emptied for each attempt.
  Path metrics() const { return Local() / "metrics"; }
  // The same for our callback in Lightning, which finds it by the name of the one above.
  Path observed() const { return Local() / "metrics.observed"; }
  // What attempts have been given of the job's piped input, and a mark that it was all.
  Path piped_input() const { return root / "stdin"; }
  Path piped_input_ended() const { return root / "stdin-ended"; }
  // Made afresh for each attempt that has a GPU.
  Path guard_tally() const { return Local() / "guard"; }
  Path checkpoints() const { return root / "checkpoints"; }
  // The copies of dead attempts' files. Each has a folder for each area; see base/rpc/job_files.h.
  Path attempts() const { return root / "attempts"; }
  Path attempt(int number) const { return attempts() / std::to_string(number); }
  // A trainshed.store.v1.WriteHistory.
  Path history() const { return root / "history"; }
  // The same of the job that this one resumes.
  Path inherited_history() const { return root / "inherited-history"; }
  // Written just before a command starts: the attempt's number, and the ID of the boot.
  Path started() const { return root / "started"; }
  // Made afresh for each attempt: the tracer's files, and links to Python packages.
  Path trace() const { return Local() / "trace"; }
  // Under flock() while a worker in a pod lives: the first by rank 0, and the second, shared, by
  // any other rank.
  Path lock() const { return root / "lock"; }
  Path ranks_lock() const { return root / "ranks-lock"; }
  // Where those ranks leave their tracers' journals for rank 0.
  Path journals() const { return root / "journals"; }
  Path journal(int rank) const { return journals() / std::to_string(rank); }

 private:
  const Path& Local() const { return local.empty() ? root : local; }
};

}  // namespace trainshed
