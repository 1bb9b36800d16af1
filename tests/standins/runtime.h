// What CUDA and HIP have in common: the devices that one process sees, and its memory on them.
#pragma once

#include <cstdint>
#include <map>
#include <mutex>
#include <vector>

#include "tests/standins/ledger.h"

namespace trainshed::standins {

// Both vendors give these codes the same numbers.
enum Code {
  kOk = 0,
  kInvalidValue = 1,
  kOutOfMemory = 2,
  kNotInitialized = 3,
  kNoDevice = 100,
  kInvalidDevice = 101,
  kInvalidContext = 201,
};

// The device of memory that is on the host.
inline constexpr int kHost = -1;
inline constexpr uint64_t kGranularity = 2 << 20;

struct Context {
  int device = kHost;
  // It holds its overhead, and what was allocated in it, while this is above 0.
  int references = 0;
};

struct Stream {
  Context* context = nullptr;
};

// Keeps what is freed into it until it is trimmed, as a synchronisation does to `threshold`.
struct Pool {
  int device = kHost;
  uint64_t threshold = 0;
  uint64_t used = 0;
  uint64_t reserved = 0;
};

// Addresses are numbers only: no memory is behind them. Thread-safe. A forked child holds nothing.
class Runtime {
 public:
  // A library serves one vendor.
  static Runtime& Get(Vendor vendor);

  Code Init();
  bool initialized() const { return !cards_.empty(); }
  int DeviceCount() const { return static_cast<int>(cards_.size()); }
  Code CheckDevice(int device) const;
  Settings SettingsOf(int device) const;
  void MemoryInfo(int device, size_t* free, size_t* total) const;

  Context* PrimaryContext(int device) { return &primary_contexts_.at(device); }
  Code Retain(Context* context);
  // Makes room for that much stack in each thread that the card can run at once.
  Code GrowStacks(Context* context, uint64_t bytes);
  Code Release(Context* context, bool every_reference = false);

  // A kernel computes nothing, and only makes the card busy.
  void Launch(int device) const { ledger_->Launch(cards_[device]); }

  // Managed memory is taken as if every page had been touched from the device.
  Code Allocate(Context* context, uint64_t bytes, uint64_t* address, bool managed = false);
  Code AllocatePitched(Context* context, uint64_t width, uint64_t height, uint64_t* address,
                       size_t* pitch);
  Code AllocateFromPool(Pool* pool, uint64_t bytes, uint64_t* address);
  Code Free(uint64_t address);

  Pool* DefaultPool(int device) { return &default_pools_.at(device); }
  Pool* MakePool(int device);
  void Trim(Pool* pool, uint64_t keep);
  void Synchronize();
  // Both vendors give the attributes the same numbers.
  static Code ReadPool(const Pool* pool, int attribute, void* value);
  static Code SetPool(Pool* pool, int attribute, const void* value);

  // Physical memory lasts until its handle is released and its last mapping is gone.
  Code CreatePhysical(int device, uint64_t bytes, uint64_t* handle);
  uint64_t ReserveAddresses(uint64_t bytes);
  Code Map(uint64_t address, uint64_t handle);
  Code Unmap(uint64_t address, uint64_t bytes);
  Code RetainPhysical(uint64_t address, uint64_t* handle);

 private:
  struct Block {
    int device = kHost;
    uint64_t bytes = 0;
    Context* context = nullptr;
    Pool* pool = nullptr;
    int references = 1;
    bool managed = false;
  };

  explicit Runtime(Vendor vendor);

  bool Take(int device, uint64_t bytes, bool managed = false);
  void Give(int device, uint64_t bytes, bool managed = false);
  uint64_t InSteps(const Pool& pool, uint64_t bytes) const;
  Code Add(const Block& block, uint64_t* address);

  const Vendor vendor_;
  std::recursive_mutex mutex_;
  Ledger* ledger_ = nullptr;
  // The ledger's number for each visible device.
  std::vector<int> cards_;
  std::array<Context, Ledger::kMaxCards> primary_contexts_;
  std::array<Pool, Ledger::kMaxCards> default_pools_;
  std::vector<Pool*> pools_;
  std::map<const Context*, uint64_t> overheads_;
  std::map<uint64_t, Block> blocks_;
  std::map<uint64_t, uint64_t> mappings_;
  uint64_t next_address_ = uint64_t{1} << 56;
};

}  // namespace trainshed::standins
