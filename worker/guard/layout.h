// The file that a worker shares with the guard in each of its job's processes.
//
// Any process may die between any two instructions, so nothing here is a lock, and no total is
// kept: each process counts in a seat of its own, and a total is the sum over the seats.
#pragma once

#include <atomic>
#include <cstdint>

#define TRAINSHED_GUARD_VARIABLE "TRAINSHED_GUARD_ACCOUNT"

namespace trainshed::guard {

// Changes with the layout, since a long job's new processes may load a newer guard.
inline constexpr uint64_t kMagic = 0x3330'4452'4155'4754;
inline constexpr int kMaxGpus = 16;
inline constexpr int kSeats = 256;
inline constexpr int kMaxIdLength = 63;
// Every size is clamped to this, so that sums over the seats cannot overflow.
inline constexpr int64_t kMaxSize = int64_t{1} << 52;
// Added to the file's path, names the FIFO that wakes the worker.
inline constexpr char kBellSuffix[] = ".bell";
// The job's variable that holds the kind of its GPUs and their numbers, in the tally's order, as
// in "cuda:2,1". It is apart from the tally, which a process opens only when it uses a GPU.
inline constexpr char kGpusVariable[] = "TRAINSHED_GUARD_GPUS";

using Figure = std::atomic<int64_t>;

struct Limits {
  int64_t budget = 0;
  int64_t room = 0;
  int64_t ceiling = 0;
  int64_t uncounted = 0;
  int64_t worth_waiting = 0;
  // Starts at 1, and rises whenever the budget changes.
  int64_t budget_edition = 0;

  bool operator==(const Limits&) const = default;
};

struct SharedLimits {
  Figure budget, room, ceiling, uncounted, worth_waiting, budget_edition;
};

// One process's part of one GPU.
struct Share {
  Figure counted;
  // `counted`, plus what the process is about to count if no sibling is doing the same.
  Figure claimed;
  // The part of `counted` that the driver leaves out of the process's figure.
  Figure unlisted;
  Figure wanted;
  Figure touched;
};

struct GpuTally {
  char id[kMaxIdLength + 1];

  // The worker fills the copy that is not in use, then moves on to it.
  std::atomic<uint64_t> limits_edition;
  SharedLimits limits[2];

  // A futex, which changes when waiting allocations should look again.
  std::atomic<uint32_t> news;
  // Set before each sleep and cleared by the waker, so a dead sleeper costs one needless wake.
  std::atomic<uint32_t> has_sleepers;
  // The budget under which a wait last ran out.
  Figure timed_out_edition;

  Figure high_water;
  // Since the worker last looked.
  Figure unlisted_freed;
  // These two are as in GuardReading.
  Figure needed;
  Figure told_of_less;
  Figure refused_total;
  Figure refused_size;
  Figure refusals;
  Figure touched;
  // Some process has shared GPU memory with another. Never cleared.
  Figure exchanged;

  alignas(64) Share shares[kSeats];
};

struct Tally {
  uint64_t magic;
  int64_t gpu_count;
  int64_t wait_limit_ns;
  // No seat from here on has ever been taken.
  Figure seats_used;
  std::atomic<uint8_t> taken[kSeats];
  GpuTally gpus[kMaxGpus];
};

}  // namespace trainshed::guard
