#include "tests/standins/runtime.h"

#include <algorithm>
#include <charconv>
#include <cstdlib>
#include <memory>
#include <string_view>
#include <utility>

namespace trainshed::standins {
namespace {

constexpr uint64_t kAlignment = 512;
constexpr uint64_t kAddressSpace = uint64_t{1} << 48;

enum PoolAttribute { kThreshold = 4, kReserved, kMostReserved, kUsed, kMostUsed };

uint64_t RoundUp(uint64_t bytes) { return (bytes + kAlignment - 1) / kAlignment * kAlignment; }

// Indices or UUIDs. The list ends at the first entry that names no card.
std::vector<int> VisibleCards(Ledger& ledger, Vendor vendor) {
  std::vector<int> all = ledger.CardsOf(vendor);
  if (vendor == kNvidia) {
    // Unless it is told to go by address, CUDA puts the fastest first; here, that is the largest.
    const char* order = getenv("CUDA_DEVICE_ORDER");
    const bool by_address = order != nullptr && std::string_view(order) == "PCI_BUS_ID";
    std::ranges::sort(all, {}, [&](int card) {
      const Settings settings = ledger.SettingsOf(card);
      return std::pair(by_address ? 0 : -settings.total, settings.pci_bus);
    });
  }
  const char* setting = vendor == kAmd ? getenv("HIP_VISIBLE_DEVICES") : nullptr;
  if (setting == nullptr) setting = getenv("CUDA_VISIBLE_DEVICES");
  if (setting == nullptr) return all;
  std::vector<int> visible;
  for (std::string_view rest = setting; !rest.empty();) {
    const std::string_view entry = rest.substr(0, rest.find(','));
    rest.remove_prefix(std::min(rest.size(), entry.size() + 1));
    size_t index = all.size();
    if (entry.starts_with("GPU-")) {
      const auto named = [&](int card) {
        return std::string_view(ledger.SettingsOf(card).id.data()).starts_with(entry);
      };
      index = std::ranges::find_if(all, named) - all.begin();
    } else if (std::from_chars(entry.begin(), entry.end(), index).ptr != entry.end()) {
      break;
    }
    if (index >= all.size()) break;
    if (std::ranges::count(visible, all[index]) == 0) visible.push_back(all[index]);
  }
  return visible;
}

}  // namespace

Runtime& Runtime::Get(Vendor vendor) {
  // Never destroyed, since programs free memory as they exit.
  static Runtime* const runtime = [vendor] {
    pthread_atfork([] { Get(kNvidia).mutex_.lock(); }, [] { Get(kNvidia).mutex_.unlock(); },
                   [] {
                     Runtime& inherited = Get(kNvidia);
                     std::construct_at(&inherited.mutex_);
                     inherited.blocks_.clear();
                     inherited.mappings_.clear();
                     inherited.overheads_.clear();
                     for (Pool* pool : inherited.pools_) pool->used = pool->reserved = 0;
                   });
    return new Runtime(vendor);
  }();
  return *runtime;
}

Runtime::Runtime(Vendor vendor) : vendor_(vendor) {
  for (int device = 0; device < Ledger::kMaxCards; ++device) {
    primary_contexts_[device].device = default_pools_[device].device = device;
    pools_.push_back(&default_pools_[device]);
  }
}

Code Runtime::Init() {
  const std::lock_guard lock(mutex_);
  if (initialized()) return kOk;
  ledger_ = Ledger::OfThisProcess();
  if (ledger_ != nullptr) cards_ = VisibleCards(*ledger_, vendor_);
  return initialized() ? kOk : kNoDevice;
}

Code Runtime::CheckDevice(int device) const {
  if (!initialized()) return kNotInitialized;
  return device >= 0 && device < DeviceCount() ? kOk : kInvalidDevice;
}

Settings Runtime::SettingsOf(int device) const { return ledger_->SettingsOf(cards_[device]); }

void Runtime::MemoryInfo(int device, size_t* free, size_t* total) const {
  const Card card = ledger_->Read(cards_[device]);
  const int64_t usable = card.settings.total - card.settings.reserved;
  if (total != nullptr) *total = vendor_ == kAmd ? card.settings.total : usable;
  if (free != nullptr) *free = usable - card.used;
}

Code Runtime::Retain(Context* context) {
  const std::lock_guard lock(mutex_);
  if (context->references == 0) {
    const uint64_t overhead = SettingsOf(context->device).context;
    if (!Take(context->device, overhead)) return kOutOfMemory;
    overheads_[context] = overhead;
  }
  ++context->references;
  return kOk;
}

Code Runtime::GrowStacks(Context* context, uint64_t bytes) {
  // An H100 of 80 GiB runs 132 times 2,048 threads, and starts with 1 KiB for each.
  constexpr uint64_t kCardBytesPerThread = (uint64_t{80} << 30) / 132 / 2048;
  constexpr uint64_t kFirstStack = 1024;
  if (context == nullptr) return kInvalidContext;
  const std::lock_guard lock(mutex_);
  const auto card = SettingsOf(context->device);
  const uint64_t overhead = card.context + card.total / kCardBytesPerThread *
                                               (std::max(bytes, kFirstStack) - kFirstStack);
  if (overhead <= overheads_[context]) return kOk;
  if (!Take(context->device, overhead - overheads_[context])) return kOutOfMemory;
  overheads_[context] = overhead;
  return kOk;
}

Code Runtime::Release(Context* context, bool every_reference) {
  const std::lock_guard lock(mutex_);
  if (context->references == 0) return every_reference ? kOk : kInvalidContext;
  context->references = every_reference ? 0 : context->references - 1;
  if (context->references > 0) return kOk;
  std::erase_if(blocks_, [&](const auto& entry) {
    const Block& block = entry.second;
    if (block.context == context) Give(block.device, block.bytes, block.managed);
    return block.context == context;
  });
  Give(context->device, std::exchange(overheads_[context], 0));
  return kOk;
}

Code Runtime::Allocate(Context* context, uint64_t bytes, uint64_t* address, bool managed) {
  const std::lock_guard lock(mutex_);
  if (address == nullptr || bytes == 0) return kInvalidValue;
  if (!Take(context->device, bytes, managed)) return kOutOfMemory;
  return Add({.device = context->device, .bytes = bytes, .context = context, .managed = managed},
             address);
}

Code Runtime::AllocatePitched(Context* context, uint64_t width, uint64_t height, uint64_t* address,
                              size_t* pitch) {
  uint64_t bytes = 0;
  if (pitch == nullptr) return kInvalidValue;
  if (__builtin_mul_overflow(RoundUp(width), height, &bytes)) return kOutOfMemory;
  *pitch = RoundUp(width);
  return Allocate(context, bytes, address);
}

uint64_t Runtime::InSteps(const Pool& pool, uint64_t bytes) const {
  if (pool.device == kHost || bytes == 0) return bytes;
  const uint64_t step = SettingsOf(pool.device).pool_step;
  return std::max(bytes, (bytes + step - 1) / step * step);
}

Code Runtime::AllocateFromPool(Pool* pool, uint64_t bytes, uint64_t* address) {
  const std::lock_guard lock(mutex_);
  if (pool == nullptr || address == nullptr) return kInvalidValue;
  if (bytes == 0) {
    *address = 0;
    return kOk;
  }
  const uint64_t lacking = InSteps(*pool, bytes - std::min(bytes, pool->reserved - pool->used));
  if (!Take(pool->device, lacking)) return kOutOfMemory;
  pool->reserved += lacking;
  pool->used += bytes;
  return Add({.device = pool->device, .bytes = bytes, .pool = pool}, address);
}

Code Runtime::Free(uint64_t address) {
  const std::lock_guard lock(mutex_);
  if (address == 0) return kOk;
  const auto found = blocks_.find(address);
  if (found == blocks_.end()) return kInvalidValue;
  Block& block = found->second;
  if (--block.references > 0) return kOk;
  if (block.pool != nullptr) {
    block.pool->used -= block.bytes;
  } else {
    Give(block.device, block.bytes, block.managed);
  }
  blocks_.erase(found);
  return kOk;
}

Pool* Runtime::MakePool(int device) {
  const std::lock_guard lock(mutex_);
  return pools_.emplace_back(new Pool{.device = device});
}

void Runtime::Trim(Pool* pool, uint64_t keep) {
  const std::lock_guard lock(mutex_);
  keep = InSteps(*pool, std::clamp(keep, pool->used, pool->reserved));
  Give(pool->device, std::exchange(pool->reserved, keep) - keep);
}

void Runtime::Synchronize() {
  const std::lock_guard lock(mutex_);
  for (Pool* pool : pools_) Trim(pool, pool->threshold);
}

Code Runtime::ReadPool(const Pool* pool, int attribute, void* value) {
  if (attribute < kThreshold || attribute > kMostUsed) return kInvalidValue;
  // The high-water marks are not kept.
  *static_cast<uint64_t*>(value) = attribute == kThreshold ? pool->threshold
                                   : attribute < kUsed     ? pool->reserved
                                                           : pool->used;
  return kOk;
}

Code Runtime::SetPool(Pool* pool, int attribute, const void* value) {
  if (attribute == kThreshold) pool->threshold = *static_cast<const uint64_t*>(value);
  return kOk;
}

Code Runtime::CreatePhysical(int device, uint64_t bytes, uint64_t* handle) {
  const std::lock_guard lock(mutex_);
  if (handle == nullptr || bytes == 0 || bytes % kGranularity != 0) return kInvalidValue;
  if (!Take(device, bytes)) return kOutOfMemory;
  return Add({.device = device, .bytes = bytes}, handle);
}

uint64_t Runtime::ReserveAddresses(uint64_t bytes) {
  const std::lock_guard lock(mutex_);
  return std::exchange(next_address_, next_address_ + RoundUp(bytes));
}

Code Runtime::Map(uint64_t address, uint64_t handle) {
  const std::lock_guard lock(mutex_);
  if (!blocks_.contains(handle) || !mappings_.emplace(address, handle).second) return kInvalidValue;
  ++blocks_[handle].references;
  return kOk;
}

Code Runtime::Unmap(uint64_t address, uint64_t bytes) {
  const std::lock_guard lock(mutex_);
  auto mapping = mappings_.find(address);
  if (mapping == mappings_.end()) return kInvalidValue;
  while (mapping != mappings_.end() && mapping->first < address + bytes) {
    Free(mapping->second);
    mapping = mappings_.erase(mapping);
  }
  return kOk;
}

Code Runtime::RetainPhysical(uint64_t address, uint64_t* handle) {
  const std::lock_guard lock(mutex_);
  const auto mapping = mappings_.find(address);
  if (mapping == mappings_.end()) return kInvalidValue;
  *handle = mapping->second;
  ++blocks_[*handle].references;
  return kOk;
}

bool Runtime::Take(int device, uint64_t bytes, bool managed) {
  if (bytes >= kAddressSpace) return false;
  return device == kHost || bytes == 0 || ledger_->Hold(cards_[device], bytes, managed);
}

void Runtime::Give(int device, uint64_t bytes, bool managed) {
  if (device == kHost || bytes == 0) return;
  ledger_->Hold(cards_[device], -static_cast<int64_t>(bytes), managed);
}

Code Runtime::Add(const Block& block, uint64_t* address) {
  *address = ReserveAddresses(block.bytes);
  blocks_[*address] = block;
  return kOk;
}

}  // namespace trainshed::standins
