// What the engine asks of a CPU or a GPU.
#pragma once

#include <cstddef>
#include <span>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "base/units.h"
#include "worker/trainer/backend/ops.h"

namespace trainshed::trainer {

// Batches arrive through two slots, so that one is filled while the other is used.
constexpr int kStagingSlots = 2;

struct Footprint {
  Bytes host = 0;
  Bytes device = 0;  // Zero on the CPU.
};

// What planning needs to know of a backend. Answers without opening a device.
class BackendCosts {
 public:
  virtual ~BackendCosts() = default;

  // The scratch memory that `op` needs. It may depend on which operands are absent, but not on
  // where the others are.
  virtual Bytes WorkspaceBytes(const Op& op) const = 0;

  // All that the backend holds after Allocate(arena, slot) and while it runs: the arena, the
  // slots, and its own libraries, threads or GPU context.
  virtual Footprint FootprintOf(Bytes arena, Bytes slot) const = 0;

  // The host memory, beyond FootprintOf, that stays taken once all of `ops` are prepared. They may
  // be of any number of programs.
  virtual Bytes CodeBytes(std::span<const Op> /*ops*/) const { return 0; }

  // Whether `op`, which has `positions`, is quicker than a PoolBackward and the dense form.
  virtual bool PrefersSparse(const ConvolutionBackward& op) const {
    return op.window.out_height * op.window.out_width >= 16 * int64_t{op.picks};
  }
};

// Calls take effect in the order in which they are made, but may return sooner, so an error may
// come from a later call than the one that caused it. Not thread-safe.
class Backend {
 public:
  virtual ~Backend() = default;

  virtual const BackendCosts& costs() const = 0;

  // Makes an arena full of zeros, and the staging slots. Called once, before all that follows.
  virtual absl::Status Allocate(Bytes arena, Bytes slot) = 0;

  // Whether the device multiplies in bfloat16. If not, operations that allow it stay in float32.
  virtual bool HasBfloat16() const { return false; }

  // Copy to and from the arena. They wait for all earlier work, and for the copy.
  virtual absl::Status Write(Offset to, std::span<const std::byte> bytes) = 0;
  virtual absl::Status Read(Offset from, std::span<std::byte> bytes) = 0;

  // The host's side of a slot, aligned to kAlignment. It never moves. Any thread may fill it,
  // except between Upload and the return of AwaitSlot.
  virtual std::byte* Slot(int slot) = 0;
  // Makes the slot's contents those that later runs see.
  virtual absl::Status Upload(int slot) = 0;
  // Waits until the host's side may be filled again. Called after the runs that use the upload.
  virtual absl::Status AwaitSlot(int slot) = 0;

  // Makes `ops` ready to run many times, and returns a number for them. Does not keep `ops`.
  virtual absl::StatusOr<int> Prepare(std::span<const Op> ops) = 0;
  // Carries out a program's operations in order. Allocates nothing.
  virtual absl::Status Run(int program, int slot) = 0;
};

}  // namespace trainshed::trainer
