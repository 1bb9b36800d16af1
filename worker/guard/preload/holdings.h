// What this process has been charged for, so that the right amount is refunded when it goes. An
// address or a handle that is not known here is ignored.
#pragma once

#include <cstdint>
#include <optional>

namespace trainshed::guard {

// The owner of memory that outlives every context.
inline constexpr uint64_t kNoOwner = 0;

struct Holding {
  int gpu = 0;
  int64_t size = 0;
  // The context that takes the memory with it.
  uint64_t owner = kNoOwner;
  // The driver leaves it out of the process's figure. Only for memory known by its address.
  bool unlisted = false;
};

// Memory known by its address. Take it before the driver frees it, since another thread may be
// given the same address at once.
void Hold(uint64_t address, const Holding& holding);
std::optional<Holding> Take(uint64_t address);
bool HoldsAny();
void RefundOwner(uint64_t owner);

// Memory known by a handle, which lasts until it has neither a reference nor a mapping.
struct Block;
void HoldBlock(uint64_t handle, const Holding& holding);
void NoteRetained(uint64_t handle, uint64_t address);
void NoteMapped(uint64_t handle, uint64_t address, uint64_t size);
void NoteUnmapped(uint64_t address, uint64_t size);
// These go before and after the driver's call, for the same reason as Take.
Block* BeginRelease(uint64_t handle);
void EndRelease(uint64_t handle, Block* block, bool released);

}  // namespace trainshed::guard
