// The stand-in libcudart's allocations and copies.

#include <sys/mman.h>

#include <atomic>
#include <cstdint>
#include <cstring>
#include <map>
#include <mutex>

#include "tests/standins/cudart/state.h"

namespace trainshed::standins::cudart {
namespace {

std::atomic<size_t> bytes_read = 0;

// The stand-in driver's addresses are beyond any that a process can map.
bool IsOnGpu(const void* address) { return reinterpret_cast<uintptr_t>(address) >> 56 != 0; }

struct PinnedMemory {
  std::mutex mutex;
  std::map<const void*, size_t> sizes;
};

// Never destroyed, since programs free memory as they exit.
PinnedMemory& Pinned() {
  static auto* const pinned = new PinnedMemory;
  return *pinned;
}

bool IsPinned(const void* address) {
  const std::lock_guard lock(Pinned().mutex);
  auto block = Pinned().sizes.upper_bound(address);
  if (block == Pinned().sizes.begin()) return false;
  --block;
  return address < static_cast<const char*>(block->first) + block->second;
}

template <typename... Arguments>
cudaError_t InContext(const char* base_name, Arguments... arguments) {
  RETURN_IF_FAILED(Enter());
  return Drive(base_name, arguments...);
}

}  // namespace

// NOLINTBEGIN(readability-inconsistent-declaration-parameter-name): the vendor's names are not
// ours.
extern "C" {

cudaError_t cudaMalloc(void** address, size_t size) {
  *address = nullptr;
  return size == 0 ? Enter() : InContext("cuMemAlloc", address, size);
}

cudaError_t cudaFree(void* address) { return InContext("cuMemFree", address); }

cudaError_t cudaMemGetInfo(size_t* free, size_t* total) {
  return InContext("cuMemGetInfo", free, total);
}

cudaError_t cudaMallocAsync(void** address, size_t size, cudaStream_t stream) {
  return InContext("cuMemAllocAsync", address, size, stream);
}

cudaError_t cudaFreeAsync(void* address, cudaStream_t stream) {
  return InContext("cuMemFreeAsync", address, stream);
}

cudaError_t cudaDeviceGetDefaultMemPool(cudaMemPool_t* pool, int device) {
  return InContext("cuDeviceGetDefaultMemPool", pool, device);
}

cudaError_t cudaMemPoolGetAttribute(cudaMemPool_t pool, cudaMemPoolAttr attribute, void* value) {
  return Drive("cuMemPoolGetAttribute", pool, attribute, value);
}

cudaError_t cudaMemPoolSetAttribute(cudaMemPool_t pool, cudaMemPoolAttr attribute, void* value) {
  return Drive("cuMemPoolSetAttribute", pool, attribute, value);
}

cudaError_t cudaMemPoolTrimTo(cudaMemPool_t pool, size_t keep) {
  return Drive("cuMemPoolTrimTo", pool, keep);
}

// The real driver's pinned memory is a shared mapping too, and is there from the start.
cudaError_t cudaHostAlloc(void** address, size_t size, unsigned /*flags*/) {
  RETURN_IF_FAILED(Enter());
  *address =
      mmap(nullptr, size, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS | MAP_POPULATE, -1, 0);
  if (*address == MAP_FAILED) return Note(cudaErrorMemoryAllocation);
  const std::lock_guard lock(Pinned().mutex);
  Pinned().sizes[*address] = size;
  return cudaSuccess;
}

cudaError_t cudaFreeHost(void* address) {
  const std::lock_guard lock(Pinned().mutex);
  const auto block = Pinned().sizes.extract(address);
  return Note(block && munmap(address, block.mapped()) == 0 ? cudaSuccess : cudaErrorInvalidValue);
}

cudaError_t cudaPointerGetAttributes(cudaPointerAttributes* attributes, const void* address) {
  *attributes = {.type = IsOnGpu(address)    ? cudaMemoryTypeDevice
                         : IsPinned(address) ? cudaMemoryTypeHost
                                             : cudaMemoryTypeUnregistered,
                 .device = CurrentDevice()};
  return cudaSuccess;
}

// No call of NVIDIA's: how much this process has copied from the GPU, for tests.
size_t cudaStandInBytesRead() { return bytes_read; }

cudaError_t cudaMemcpy(void* to, const void* from, size_t size, cudaMemcpyKind /*kind*/) {
  if (!IsOnGpu(to) && IsOnGpu(from)) {
    std::memset(to, 0, size);
    bytes_read += size;
  }
  if (!IsOnGpu(to) && !IsOnGpu(from)) std::memmove(to, from, size);
  return Enter();
}

cudaError_t cudaMemcpyAsync(void* to, const void* from, size_t size, cudaMemcpyKind kind,
                            cudaStream_t /*stream*/) {
  return cudaMemcpy(to, from, size, kind);
}

cudaError_t cudaMemcpyPeerAsync(void*, int, const void*, int, size_t, cudaStream_t) {
  return Enter();
}

cudaError_t cudaMemset(void*, int, size_t) { return Enter(); }
cudaError_t cudaMemsetAsync(void*, int, size_t, cudaStream_t) { return Enter(); }

// The handle is plain data, so unlike virtual memory this needs no descriptor of the other process.
cudaError_t cudaIpcGetMemHandle(cudaIpcMemHandle_t* handle, void* address) {
  *handle = {};
  std::memcpy(handle->reserved, static_cast<const void*>(&address), sizeof address);
  return Enter();
}

cudaError_t cudaIpcOpenMemHandle(void** address, cudaIpcMemHandle_t handle, unsigned /*flags*/) {
  std::memcpy(static_cast<void*>(address), handle.reserved, sizeof *address);
  return Enter();
}

cudaError_t cudaIpcCloseMemHandle(void* /*address*/) { return cudaSuccess; }

}  // extern "C"
// NOLINTEND(readability-inconsistent-declaration-parameter-name)

}  // namespace trainshed::standins::cudart
