// Tells which of the job's GPUs a process means. Its own numbering will not do, since it may have
// narrowed or reordered the visible devices.
#pragma once

#include <atomic>
#include <optional>

namespace trainshed::guard {

// In place of an index among the job's GPUs: memory that the guard leaves to the driver, and a GPU
// that belongs to other jobs.
inline constexpr int kUncounted = -1;
inline constexpr int kForeign = -2;

// One vendor's devices. Needs a tally.
class Devices {
 public:
  // Writes a device's UUID as text, without dashes or a prefix. False if there is no such device.
  using Uuid = char[33];
  using ReadUuid = bool (*)(int device, Uuid& uuid);

  // `variable` is where the vendor reads which devices are visible.
  constexpr Devices(ReadUuid read_uuid, const char* variable)
      : read_uuid_(read_uuid), variable_(variable) {}

  int GpuOf(int device);

 private:
  static constexpr int kRemembered = 64;

  std::optional<int> Identify(int device) const;

  ReadUuid read_uuid_;
  const char* variable_;
  std::atomic<bool> known_[kRemembered] = {};
  std::atomic<int> gpus_[kRemembered] = {};
};

// Says, once, why memory on a foreign GPU is refused.
void ExplainForeignGpu();

}  // namespace trainshed::guard
