// Reads a run's micro-batches ahead of the steps that use them, on a thread of its own.
#pragma once

#include <array>
#include <condition_variable>
#include <cstddef>
#include <mutex>
#include <thread>
#include <vector>

#include "absl/status/statusor.h"
#include "worker/trainer/data/example_reader.h"
#include "worker/trainer/data/schedule.h"

namespace trainshed::trainer {

// One reader for each of the model's feeds.
struct Readers {
  std::vector<ExampleReader> training;
  // Empty if the examples for validation are in the same arrays.
  std::vector<ExampleReader> validation;
};

// The two places that micro-batches take turns in: for each, an address for each reader.
using Slots = std::array<std::vector<std::byte*>, 2>;

// Large micro-batches are read straight into the slots. Small ones are read many at a time and
// copied there, since waking a thread for each would take longer than its step.
// One thread at a time may use it, and it allocates nothing once it is made.
class BatchStream {
 public:
  // What it holds beside its readers.
  static constexpr Bytes kMemory = MiB(1);

  // The slots must outlive this object.
  BatchStream(Readers readers, const Schedule& schedule, Position start, int64_t micro_batch,
              Slots slots);
  ~BatchStream();

  // Where the next micro-batch will be.
  int next_slot() const { return static_cast<int>(taken_ % 2); }
  // Whether Release gives the slot to the reading thread. If not, Take is what writes to it.
  bool reads_into_slots() const { return buffer_.empty(); }

  // Waits until next_slot() holds the schedule's next micro-batch, which must exist.
  absl::Status Take();
  // The one that was taken is no longer needed.
  void Release();

 private:
  // What is handed from one thread to the other at once.
  struct Load {
    std::vector<std::byte*> starts;
    int64_t parts = 0;
    // Why the part after those is missing.
    absl::Status failure;
  };

  void ReadAhead(Position position);
  absl::Status ReadPart(Position position, int64_t first, int64_t count, Load& load);
  Bytes PartSize(size_t reader) const {
    return micro_batch_ * readers_.training[reader].example_size();
  }

  Readers readers_;
  const Schedule schedule_;
  const int64_t micro_batch_;
  const Slots slots_;
  int64_t parts_in_load_ = 1;
  std::vector<std::byte> buffer_;
  std::array<Load, 2> loads_;
  int64_t taken_ = 0;

  // Not Abseil's, which ThreadSanitizer cannot follow.
  std::mutex mutex_;
  std::condition_variable changed_;
  int64_t loads_read_ = 0;
  int64_t loads_released_ = 0;
  bool stopping_ = false;
  std::thread thread_;
};

}  // namespace trainshed::trainer
