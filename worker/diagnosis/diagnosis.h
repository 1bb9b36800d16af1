// Names the cause of an attempt's end. Pure: it reads no file, process or clock.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "absl/time/time.h"
#include "base/cause.h"
#include "base/units.h"
#include "worker/diagnosis/output_scanner.h"
#include "worker/diagnosis/stuck.h"

namespace trainshed::worker {

// What the worker itself did to the job, or saw the kernel do.
enum class Intervention {
  kNone,
  // The watchdog killed the tree at its hard cap.
  kOverBudget,
  // The kernel killed it at its cgroup's limit.
  kCgroupOom,
  // The kernel's OOM killer chose a victim somewhere on the machine just before the job ended.
  kSystemOom,
  // It was silent too long. Its Python processes were sent SIGABRT first, to print their stacks.
  kHang,
  kTimeout,
  // The server ordered a stop.
  kStopOrder,
  // The driver's reading showed it past a hard cap of GPU memory, so it was killed.
  kOverGpuCap,
};

// What the worker knows of one of the job's GPUs.
struct GpuEnding {
  std::string id;
  Bytes total = 0;
  Bytes budget = 0;
  bool hard_cap = false;
  // The most that its budget could have been, at the end.
  Bytes room = 0;
  Bytes peak = 0;
  // The last allocation that the guard refused, and the budget that it needed.
  Bytes refused_size = 0;
  Bytes refused_total = 0;
  absl::Duration since_refusal = absl::InfiniteDuration();
  // It asked what was free while other jobs had part of the GPU, and could be given more.
  bool told_of_less = false;
};

// What the worker measured.
struct Ending {
  // Exactly one is set: how the command's own process ended.
  std::optional<int> exit_code;
  std::optional<int> signal;
  Intervention intervention = Intervention::kNone;
  // The silence that made it a hang, or the time limit that it reached.
  absl::Duration limit;
  // For a hang, as far as the stacks could be read from outside.
  Stuck stuck;
  Bytes host_budget = 0;
  // The user declared the budget, so only they can raise it.
  bool hard_cap = false;
  Bytes peak_host = 0;
  // The free space, when the job ended, on the fullest disk that it writes to, and in /dev/shm.
  std::optional<Bytes> free_disk;
  std::optional<Bytes> free_shm;
  std::optional<GpuEnding> gpu;
  // For one of several nodes: the rank of its first process. The server then names the rank.
  std::optional<int> first_rank;
};

// All of its text is printable: one line of valid UTF-8 each.
struct Diagnosis {
  Cause cause = Cause::kNone;
  // One sentence, with the numbers, and the user's file and line where Python gave them.
  std::string summary;
  // What would help. Empty after a success.
  std::string advice;
  // Strongest first.
  std::vector<std::string> evidence;
  // Equal for two attempts that failed in the same way, whatever their addresses, PIDs and times.
  std::string signature;
  // The budget that a GPU allocation which failed just before the end needed, or 0.
  Bytes needed_gpu = 0;
  // After a success: why it may not be one, in a sentence. Usually empty.
  std::string warning;
  // The process that failed, if the job has several ranks and it is known which.
  std::optional<int> rank;
  // When the line was read that the cause rests on, if there is one.
  std::optional<absl::Time> time;
};

Diagnosis Diagnose(const Ending& ending, const OutputFindings& output);

// For a job that was stopped: the failure that it was about to exit with, if its output has shown
// one after `since`.
std::optional<Diagnosis> DiagnoseCutShort(Ending ending, const OutputFindings& output,
                                          absl::Time since);

}  // namespace trainshed::worker
