#include "worker/guard/preload/holdings.h"

#include <cstdlib>

#include "worker/guard/preload/budget.h"
#include "worker/guard/preload/process_state.h"
#include "worker/guard/preload/table.h"

namespace trainshed::guard {

struct Block {
  Holding holding;
  // References to its handle, and mappings.
  int64_t uses;
};

namespace {

struct Handle {
  Block* block;
  int64_t references;
};

struct Mapping {
  Block* block;
  uint64_t size;
};

// A process that holds something has a seat, so refunding takes no lock and may be done under ours.
// Whatever cannot be recorded for want of host memory is refunded, and left to the outside reading.
struct State {
  Table<Holding> by_address;
  Table<Handle> handles;
  Table<Mapping> mappings;

  void Disinherit() { *this = {}; }
};

void Refund(const Holding& holding) { guard::Refund(holding.gpu, holding.size); }

// For a holding that has left `by_address`.
void Forget(const Holding& holding) {
  if (holding.unlisted) NoteUnlisted(holding.gpu, -holding.size);
}

void EndUse(Block* block) {
  if (--block->uses > 0) return;
  Refund(block->holding);
  std::free(block);
}

// Passes one of the block's uses to the handle.
void AddReference(Table<Handle>& handles, uint64_t handle, Block* block) {
  if (Handle* known = handles.Find(handle); known != nullptr && known->block == block) {
    ++known->references;
    return;
  }
  // The driver reuses a handle only when its memory has gone, by some way that we did not see.
  if (const std::optional<Handle> stale = handles.Take(handle)) {
    stale->block->uses -= stale->references - 1;
    EndUse(stale->block);
  }
  if (!handles.Add(handle, {block, 1})) EndUse(block);
}

}  // namespace

void Hold(uint64_t address, const Holding& holding) {
  const Locked<State> state;
  if (const std::optional<Holding> stale = state->by_address.Take(address)) {
    Forget(*stale);
    Refund(*stale);
  }
  if (!state->by_address.Add(address, holding)) return Refund(holding);
  if (holding.unlisted) NoteUnlisted(holding.gpu, holding.size);
}

std::optional<Holding> Take(uint64_t address) {
  const std::optional<Holding> holding = Locked<State>()->by_address.Take(address);
  if (holding) Forget(*holding);
  return holding;
}

bool HoldsAny() { return !Locked<State>()->by_address.empty(); }

void RefundOwner(uint64_t owner) {
  if (owner == kNoOwner) return;
  Locked<State>()->by_address.RemoveIf([&](uint64_t, const Holding& holding) {
    if (holding.owner != owner) return false;
    Forget(holding);
    Refund(holding);
    return true;
  });
}

void HoldBlock(uint64_t handle, const Holding& holding) {
  auto* block = static_cast<Block*>(std::malloc(sizeof(Block)));
  if (block == nullptr) return Refund(holding);
  *block = {holding, 1};
  AddReference(Locked<State>()->handles, handle, block);
}

void NoteRetained(uint64_t handle, uint64_t address) {
  const Locked<State> state;
  Block* block = nullptr;
  state->mappings.RemoveIf([&](uint64_t start, const Mapping& mapping) {
    if (address - start < mapping.size) block = mapping.block;
    return false;
  });
  if (block == nullptr) return;
  ++block->uses;
  AddReference(state->handles, handle, block);
}

void NoteMapped(uint64_t handle, uint64_t address, uint64_t size) {
  const Locked<State> state;
  if (const std::optional<Mapping> stale = state->mappings.Take(address)) EndUse(stale->block);
  const Handle* known = state->handles.Find(handle);
  if (known != nullptr && state->mappings.Add(address, {known->block, size})) ++known->block->uses;
}

void NoteUnmapped(uint64_t address, uint64_t size) {
  const Locked<State> state;
  // One call may undo many mappings. They are usually end to end, which saves a search.
  uint64_t done = 0;
  while (done < size) {
    const std::optional<Mapping> mapping = state->mappings.Take(address + done);
    if (!mapping) break;
    EndUse(mapping->block);
    done += mapping->size;
  }
  if (done >= size) return;
  state->mappings.RemoveIf([&](uint64_t start, const Mapping& mapping) {
    if (start - address >= size) return false;
    EndUse(mapping.block);
    return true;
  });
}

Block* BeginRelease(uint64_t handle) {
  const Locked<State> state;
  Handle* known = state->handles.Find(handle);
  if (known == nullptr) return nullptr;
  Block* block = known->block;
  if (--known->references == 0) state->handles.Take(handle);
  return block;
}

void EndRelease(uint64_t handle, Block* block, bool released) {
  if (block == nullptr) return;
  const Locked<State> state;
  if (released) {
    EndUse(block);
  } else {
    AddReference(state->handles, handle, block);
  }
}

}  // namespace trainshed::guard
