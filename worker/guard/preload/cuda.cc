// The CUDA driver API's hooks.

// Makes the header declare every variant under its exported name, and so check each signature here.
#define __CUDA_API_VERSION_INTERNAL
#pragma GCC visibility push(default)
#include <cuda.h>
#pragma GCC visibility pop

#include <atomic>
#include <bit>
#include <cstdio>
#include <cstring>

#include "worker/guard/preload/calls.h"
#include "worker/guard/preload/seat.h"
#include "worker/guard/preload/visible.h"

#define ENTRY(function) entry_for<"libcuda", #function>
#define DRIVER(function) DriverCall<decltype(function)>(ENTRY(function))

namespace trainshed::guard {
namespace {

static_assert(static_cast<int>(PoolFigure::kReserved) == CU_MEMPOOL_ATTR_RESERVED_MEM_CURRENT &&
              static_cast<int>(PoolFigure::kUsed) == CU_MEMPOOL_ATTR_USED_MEM_CURRENT);

int64_t ReadPool(uint64_t pool, PoolFigure figure) {
  cuuint64_t size = 0;
  DRIVER(cuMemPoolGetAttribute)(std::bit_cast<CUmemoryPool>(pool),
                                static_cast<CUmemPool_attribute>(figure), &size);
  return Clamped(size);
}

void TrimPool(uint64_t pool) { DRIVER(cuMemPoolTrimTo)(std::bit_cast<CUmemoryPool>(pool), 0); }

struct Vendor {
  using Result = CUresult;
  static constexpr PoolDriver kPools = {ReadPool, TrimPool};
  static constexpr size_t kPitchAlignment = 512;
  static CUresult Refuse(const void*) { return CUDA_ERROR_OUT_OF_MEMORY; }
  static void Free(CUdeviceptr address) { DRIVER(cuMemFree_v2)(address); }
};
using Cuda = Calls<Vendor>;

bool ReadUuid(int device, Devices::Uuid& text) {
  CUuuid uuid = {};
  if (DRIVER(cuDeviceGetUuid_v2)(&uuid, device) != CUDA_SUCCESS &&
      DRIVER(cuDeviceGetUuid)(&uuid, device) != CUDA_SUCCESS) {
    return false;
  }
  for (size_t i = 0; i < sizeof uuid.bytes; ++i) {
    std::snprintf(text + 2 * i, 3, "%02x", static_cast<unsigned char>(uuid.bytes[i]));
  }
  return true;
}

constinit Devices devices(ReadUuid, kCudaVariable);

// With no context the driver's own call fails, and says why.
Place CurrentPlace() {
  CUcontext context = nullptr;
  CUdevice device = 0;
  if (!Guarding() || DRIVER(cuCtxGetCurrent)(&context) != CUDA_SUCCESS ||
      DRIVER(cuCtxGetDevice)(&device) != CUDA_SUCCESS) {
    return {};
  }
  return {devices.GpuOf(device), Key(context)};
}

std::optional<CUdevice> DeviceOfStream(CUstream stream) {
  CUcontext current = nullptr;
  CUcontext context = nullptr;
  DRIVER(cuCtxGetCurrent)(&current);
  // cuStreamGetDevice would need a driver for CUDA 12.8.
  const bool pushed = DRIVER(cuStreamGetCtx)(stream, &context) == CUDA_SUCCESS &&
                      context != current && DRIVER(cuCtxPushCurrent_v2)(context) == CUDA_SUCCESS;
  CUdevice device = 0;
  const bool found = DRIVER(cuCtxGetDevice)(&device) == CUDA_SUCCESS;
  if (pushed) DRIVER(cuCtxPopCurrent_v2)(&context);
  return found ? std::optional(device) : std::nullopt;
}

// With no pool named, it is the current one of the stream's device. During a capture the call only
// adds a graph's node.
PoolPlace StreamPlace(CUstream stream, CUmemoryPool pool = nullptr) {
  if (!Guarding()) return {};
  CUstreamCaptureStatus capture = CU_STREAM_CAPTURE_STATUS_NONE;
  DRIVER(cuStreamIsCapturing)(stream, &capture);
  if (capture != CU_STREAM_CAPTURE_STATUS_NONE) return {};
  if (const std::optional<int> gpu = pool == nullptr ? std::nullopt : GpuOfPool(Key(pool))) {
    return {*gpu, Key(pool)};
  }
  const std::optional<CUdevice> device = DeviceOfStream(stream);
  if (!device) return {};
  if (pool == nullptr) DRIVER(cuDeviceGetMemPool)(&pool, *device);
  return {devices.GpuOf(*device), Key(pool)};
}

CUstream PerThread(CUstream stream) { return stream == nullptr ? CU_STREAM_PER_THREAD : stream; }

int GpuAt(const CUmemLocation& location) {
  return location.type == CU_MEM_LOCATION_TYPE_DEVICE ? devices.GpuOf(location.id) : kUncounted;
}

// A managed pool may have no location, and then its memory is counted where its stream runs.
void NotePoolAt(CUmemoryPool pool, const CUmemLocation& location) {
  const bool anywhere = location.type == CU_MEM_LOCATION_TYPE_NONE;
  NotePool(Key(pool), anywhere ? std::nullopt : std::optional(GpuAt(location)));
}

bool PrimaryIsActive(CUdevice device) {
  unsigned int flags = 0;
  int active = 0;
  return DRIVER(cuDevicePrimaryCtxGetState)(device, &flags, &active) == CUDA_SUCCESS && active != 0;
}

// Retaining a context that is already active creates nothing, and tells its handle.
uint64_t PrimaryOwner(CUdevice device) {
  CUcontext context = nullptr;
  if (!Guarding() || !HoldsAny() || !PrimaryIsActive(device) ||
      DRIVER(cuDevicePrimaryCtxRetain)(&context, device) != CUDA_SUCCESS) {
    return kNoOwner;
  }
  DRIVER(cuDevicePrimaryCtxRelease_v2)(device);
  return Key(context);
}

CUresult ResetPrimary(CUdevice device, DriverCall<CUresult(CUdevice)> reset) {
  const uint64_t owner = PrimaryOwner(device);
  return Cuda::Then(reset(device), [&] { RefundOwner(owner); });
}

// Only the last release destroys the context.
CUresult ReleasePrimary(CUdevice device, DriverCall<CUresult(CUdevice)> release) {
  const uint64_t owner = PrimaryOwner(device);
  return Cuda::Then(release(device), [&] {
    if (owner != kNoOwner && !PrimaryIsActive(device)) RefundOwner(owner);
  });
}

// The driver cannot park a process whose memory another one maps, or that maps another's.
CUresult Exchanged(CUresult result) {
  Tally* tally = result == CUDA_SUCCESS && Guarding() ? JobTally() : nullptr;
  if (tally != nullptr) tally->gpus[0].exchanged = 1;
  return result;
}

// One name stands for functions of different signatures, so the driver answers first. Its answer is
// replaced only if it is a function that we know: an export, or what `look_up` gives for the
// version and flags that a hook was written for, since a driver need not hand out its exports.
template <typename LookUp>
void Substitute(const char* name, void** function, LookUp look_up) {
  for (const Hook& hook : CudaHooks()) {
    if (std::strcmp(hook.base_name, name) != 0 || !hook.entry.Is(*function)) continue;
    *function = hook.address();
    return;
  }
  for (const Hook& hook : CudaHooks()) {
    if (std::strcmp(hook.base_name, name) != 0 || hook.entry.Next() == nullptr) continue;
    const cuuint64_t flags = hook.per_thread_stream ? CU_GET_PROC_ADDRESS_PER_THREAD_DEFAULT_STREAM
                                                    : CU_GET_PROC_ADDRESS_LEGACY_STREAM;
    void* known = nullptr;
    if (look_up(&known, hook.version, flags) != CUDA_SUCCESS) continue;
    if (known == nullptr || known != *function) continue;
    *function = hook.address();
    return;
  }
}

#define HOOK(function, ...) \
  Hook { ENTRY(function), AddressOf<function>, __VA_ARGS__ }

constexpr Hook kHooks[] = {
    HOOK(cuGetProcAddress, "cuGetProcAddress", 11030),
    HOOK(cuGetProcAddress_v2, "cuGetProcAddress", 12000),
    HOOK(cuInit, "cuInit", 2000),
    HOOK(cuMemAlloc_v2, "cuMemAlloc", 3020),
    HOOK(cuMemAllocPitch_v2, "cuMemAllocPitch", 3020),
    HOOK(cuMemAllocManaged, "cuMemAllocManaged", 6000),
    HOOK(cuMemFree_v2, "cuMemFree", 3020),
    HOOK(cuMemAllocAsync, "cuMemAllocAsync", 11020),
    HOOK(cuMemAllocAsync_ptsz, "cuMemAllocAsync", 11020, true),
    HOOK(cuMemAllocFromPoolAsync, "cuMemAllocFromPoolAsync", 11020),
    HOOK(cuMemAllocFromPoolAsync_ptsz, "cuMemAllocFromPoolAsync", 11020, true),
    HOOK(cuMemFreeAsync, "cuMemFreeAsync", 11020),
    HOOK(cuMemFreeAsync_ptsz, "cuMemFreeAsync", 11020, true),
    HOOK(cuMemPoolCreate, "cuMemPoolCreate", 11020),
    HOOK(cuMemPoolDestroy, "cuMemPoolDestroy", 11020),
    HOOK(cuMemPoolTrimTo, "cuMemPoolTrimTo", 11020),
    HOOK(cuCtxSynchronize, "cuCtxSynchronize", 2000),
    HOOK(cuCtxSynchronize_v2, "cuCtxSynchronize", 13000),
    HOOK(cuStreamSynchronize, "cuStreamSynchronize", 2000),
    HOOK(cuStreamSynchronize_ptsz, "cuStreamSynchronize", 7000, true),
    HOOK(cuEventSynchronize, "cuEventSynchronize", 2000),
    HOOK(cuDeviceGetMemPool, "cuDeviceGetMemPool", 11020),
    HOOK(cuDeviceGetDefaultMemPool, "cuDeviceGetDefaultMemPool", 11020),
    HOOK(cuMemGetMemPool, "cuMemGetMemPool", 13000),
    HOOK(cuMemGetDefaultMemPool, "cuMemGetDefaultMemPool", 13000),
    HOOK(cuMemCreate, "cuMemCreate", 10020),
    HOOK(cuMemRelease, "cuMemRelease", 10020),
    HOOK(cuMemMap, "cuMemMap", 10020),
    HOOK(cuMemUnmap, "cuMemUnmap", 10020),
    HOOK(cuMemRetainAllocationHandle, "cuMemRetainAllocationHandle", 11000),
    HOOK(cuIpcGetMemHandle, "cuIpcGetMemHandle", 4010),
    HOOK(cuIpcOpenMemHandle_v2, "cuIpcOpenMemHandle", 11000),
    HOOK(cuMemExportToShareableHandle, "cuMemExportToShareableHandle", 10020),
    HOOK(cuMemImportFromShareableHandle, "cuMemImportFromShareableHandle", 10020),
    HOOK(cuMemPoolExportPointer, "cuMemPoolExportPointer", 11020),
    HOOK(cuMemPoolImportPointer, "cuMemPoolImportPointer", 11020),
    HOOK(cuCtxDestroy, "cuCtxDestroy", 2000),
    HOOK(cuCtxDestroy_v2, "cuCtxDestroy", 4000),
    HOOK(cuDevicePrimaryCtxReset, "cuDevicePrimaryCtxReset", 7000),
    HOOK(cuDevicePrimaryCtxReset_v2, "cuDevicePrimaryCtxReset", 11000),
    HOOK(cuDevicePrimaryCtxRelease, "cuDevicePrimaryCtxRelease", 7000),
    HOOK(cuDevicePrimaryCtxRelease_v2, "cuDevicePrimaryCtxRelease", 11000),
    HOOK(cuMemGetInfo_v2, "cuMemGetInfo", 3020),
    HOOK(cuDeviceTotalMem_v2, "cuDeviceTotalMem", 3020),
};

}  // namespace

std::span<const Hook> CudaHooks() { return kHooks; }

}  // namespace trainshed::guard

using namespace trainshed::guard;  // NOLINT(google-build-using-namespace): hooks must be global.

// NOLINTBEGIN(readability-inconsistent-declaration-parameter-name)

CUresult cuGetProcAddress(const char* name, void** function, int version, cuuint64_t flags) {
  const auto look_up = [&](void** out, int for_version, cuuint64_t with_flags) {
    return DRIVER(cuGetProcAddress)(name, out, for_version, with_flags);
  };
  return Cuda::Then(look_up(function, version, flags),
                    [&] { Substitute(name, function, look_up); });
}

CUresult cuGetProcAddress_v2(const char* name, void** function, int version, cuuint64_t flags,
                             CUdriverProcAddressQueryResult* status) {
  const auto look_up = [&](void** out, int for_version, cuuint64_t with_flags) {
    CUdriverProcAddressQueryResult ignored = {};
    return DRIVER(cuGetProcAddress_v2)(name, out, for_version, with_flags, &ignored);
  };
  return Cuda::Then(DRIVER(cuGetProcAddress_v2)(name, function, version, flags, status),
                    [&] { Substitute(name, function, look_up); });
}

CUresult cuInit(unsigned int flags) {
  static constinit std::atomic<bool> done = false;
  if (done || !Guarding()) return DRIVER(cuInit)(flags);
  const CudaGpusByUuid own_gpus;
  return Cuda::Then(DRIVER(cuInit)(flags), [] { done = true; });
}

CUresult cuMemAlloc_v2(CUdeviceptr* address, size_t size) {
  return Cuda::Allocate(CurrentPlace(), address, size,
                        [&] { return DRIVER(cuMemAlloc_v2)(address, size); });
}

CUresult cuMemAllocPitch_v2(CUdeviceptr* address, size_t* pitch, size_t width, size_t height,
                            unsigned int element_size) {
  return Cuda::AllocatePitched(CurrentPlace(), address, pitch, width, height, [&] {
    return DRIVER(cuMemAllocPitch_v2)(address, pitch, width, height, element_size);
  });
}

CUresult cuMemAllocManaged(CUdeviceptr* address, size_t size, unsigned int flags) {
  Place place = CurrentPlace();
  place.unlisted = true;
  return Cuda::Allocate(place, address, size,
                        [&] { return DRIVER(cuMemAllocManaged)(address, size, flags); });
}

CUresult cuMemFree_v2(CUdeviceptr address) {
  return Cuda::Free(address, [&] { return DRIVER(cuMemFree_v2)(address); });
}

CUresult cuMemAllocAsync(CUdeviceptr* address, size_t size, CUstream stream) {
  return Cuda::AllocateFromPool(StreamPlace(stream), address, size,
                                [&] { return DRIVER(cuMemAllocAsync)(address, size, stream); });
}

CUresult cuMemAllocAsync_ptsz(CUdeviceptr* address, size_t size, CUstream stream) {
  return Cuda::AllocateFromPool(StreamPlace(PerThread(stream)), address, size, [&] {
    return DRIVER(cuMemAllocAsync_ptsz)(address, size, stream);
  });
}

CUresult cuMemAllocFromPoolAsync(CUdeviceptr* address, size_t size, CUmemoryPool pool,
                                 CUstream stream) {
  return Cuda::AllocateFromPool(StreamPlace(stream, pool), address, size, [&] {
    return DRIVER(cuMemAllocFromPoolAsync)(address, size, pool, stream);
  });
}

CUresult cuMemAllocFromPoolAsync_ptsz(CUdeviceptr* address, size_t size, CUmemoryPool pool,
                                      CUstream stream) {
  return Cuda::AllocateFromPool(StreamPlace(PerThread(stream), pool), address, size, [&] {
    return DRIVER(cuMemAllocFromPoolAsync_ptsz)(address, size, pool, stream);
  });
}

// Memory that is not a pool's may be freed in this way too.
CUresult cuMemFreeAsync(CUdeviceptr address, CUstream stream) {
  return Cuda::Free(address, [&] { return DRIVER(cuMemFreeAsync)(address, stream); });
}

CUresult cuMemFreeAsync_ptsz(CUdeviceptr address, CUstream stream) {
  return Cuda::Free(address, [&] { return DRIVER(cuMemFreeAsync_ptsz)(address, stream); });
}

CUresult cuMemPoolCreate(CUmemoryPool* pool, const CUmemPoolProps* properties) {
  return Cuda::Then(DRIVER(cuMemPoolCreate)(pool, properties),
                    [&] { NotePoolAt(*pool, properties->location); });
}

CUresult cuMemPoolDestroy(CUmemoryPool pool) {
  return Cuda::DestroyPool(pool, [&] { return DRIVER(cuMemPoolDestroy)(pool); });
}

CUresult cuMemPoolTrimTo(CUmemoryPool pool, size_t keep) {
  return Cuda::Then(DRIVER(cuMemPoolTrimTo)(pool, keep), RecountPools);
}

CUresult cuCtxSynchronize() { return Cuda::Then(DRIVER(cuCtxSynchronize)(), RecountPools); }

CUresult cuCtxSynchronize_v2(CUcontext context) {
  return Cuda::Then(DRIVER(cuCtxSynchronize_v2)(context), RecountPools);
}

CUresult cuStreamSynchronize(CUstream stream) {
  return Cuda::Then(DRIVER(cuStreamSynchronize)(stream), RecountPools);
}

CUresult cuStreamSynchronize_ptsz(CUstream stream) {
  return Cuda::Then(DRIVER(cuStreamSynchronize_ptsz)(stream), RecountPools);
}

CUresult cuEventSynchronize(CUevent event) {
  return Cuda::Then(DRIVER(cuEventSynchronize)(event), RecountPools);
}

CUresult cuDeviceGetMemPool(CUmemoryPool* pool, CUdevice device) {
  return Cuda::Then(DRIVER(cuDeviceGetMemPool)(pool, device),
                    [&] { NotePool(Key(*pool), devices.GpuOf(device)); });
}

CUresult cuDeviceGetDefaultMemPool(CUmemoryPool* pool, CUdevice device) {
  return Cuda::Then(DRIVER(cuDeviceGetDefaultMemPool)(pool, device),
                    [&] { NotePool(Key(*pool), devices.GpuOf(device)); });
}

CUresult cuMemGetMemPool(CUmemoryPool* pool, CUmemLocation* location, CUmemAllocationType type) {
  return Cuda::Then(DRIVER(cuMemGetMemPool)(pool, location, type),
                    [&] { NotePoolAt(*pool, *location); });
}

CUresult cuMemGetDefaultMemPool(CUmemoryPool* pool, CUmemLocation* location,
                                CUmemAllocationType type) {
  return Cuda::Then(DRIVER(cuMemGetDefaultMemPool)(pool, location, type),
                    [&] { NotePoolAt(*pool, *location); });
}

CUresult cuMemCreate(CUmemGenericAllocationHandle* handle, size_t size,
                     const CUmemAllocationProp* properties, unsigned long long flags) {
  const int gpu = Guarding() && properties != nullptr ? GpuAt(properties->location) : kUncounted;
  return Cuda::Create(gpu, handle, size,
                      [&] { return DRIVER(cuMemCreate)(handle, size, properties, flags); });
}

CUresult cuMemRelease(CUmemGenericAllocationHandle handle) {
  return Cuda::Release(handle, [&] { return DRIVER(cuMemRelease)(handle); });
}

CUresult cuMemMap(CUdeviceptr address, size_t size, size_t offset,
                  CUmemGenericAllocationHandle handle, unsigned long long flags) {
  return Cuda::Mapped(DRIVER(cuMemMap)(address, size, offset, handle, flags), handle, address,
                      size);
}

CUresult cuMemUnmap(CUdeviceptr address, size_t size) {
  return Cuda::Then(DRIVER(cuMemUnmap)(address, size), [&] { NoteUnmapped(address, size); });
}

CUresult cuMemRetainAllocationHandle(CUmemGenericAllocationHandle* handle, void* address) {
  return Cuda::Then(DRIVER(cuMemRetainAllocationHandle)(handle, address),
                    [&] { NoteRetained(*handle, Key(address)); });
}

CUresult cuIpcGetMemHandle(CUipcMemHandle* shared, CUdeviceptr address) {
  return Exchanged(DRIVER(cuIpcGetMemHandle)(shared, address));
}

CUresult cuIpcOpenMemHandle_v2(CUdeviceptr* address, CUipcMemHandle shared, unsigned int flags) {
  return Exchanged(DRIVER(cuIpcOpenMemHandle_v2)(address, shared, flags));
}

CUresult cuMemExportToShareableHandle(void* shared, CUmemGenericAllocationHandle handle,
                                      CUmemAllocationHandleType type, unsigned long long flags) {
  return Exchanged(DRIVER(cuMemExportToShareableHandle)(shared, handle, type, flags));
}

CUresult cuMemImportFromShareableHandle(CUmemGenericAllocationHandle* handle, void* shared,
                                        CUmemAllocationHandleType type) {
  return Exchanged(DRIVER(cuMemImportFromShareableHandle)(handle, shared, type));
}

CUresult cuMemPoolExportPointer(CUmemPoolPtrExportData* shared, CUdeviceptr address) {
  return Exchanged(DRIVER(cuMemPoolExportPointer)(shared, address));
}

CUresult cuMemPoolImportPointer(CUdeviceptr* address, CUmemoryPool pool,
                                CUmemPoolPtrExportData* shared) {
  return Exchanged(DRIVER(cuMemPoolImportPointer)(address, pool, shared));
}

CUresult cuCtxDestroy(CUcontext context) {
  return Cuda::Then(DRIVER(cuCtxDestroy)(context), [&] { RefundOwner(Key(context)); });
}

CUresult cuCtxDestroy_v2(CUcontext context) {
  return Cuda::Then(DRIVER(cuCtxDestroy_v2)(context), [&] { RefundOwner(Key(context)); });
}

CUresult cuDevicePrimaryCtxReset(CUdevice device) {
  return ResetPrimary(device, DRIVER(cuDevicePrimaryCtxReset));
}

CUresult cuDevicePrimaryCtxReset_v2(CUdevice device) {
  return ResetPrimary(device, DRIVER(cuDevicePrimaryCtxReset_v2));
}

CUresult cuDevicePrimaryCtxRelease(CUdevice device) {
  return ReleasePrimary(device, DRIVER(cuDevicePrimaryCtxRelease));
}

CUresult cuDevicePrimaryCtxRelease_v2(CUdevice device) {
  return ReleasePrimary(device, DRIVER(cuDevicePrimaryCtxRelease_v2));
}

CUresult cuMemGetInfo_v2(size_t* free, size_t* total) {
  return Cuda::Then(DRIVER(cuMemGetInfo_v2)(free, total),
                    [&] { Cuda::Report(CurrentPlace().gpu, free, total); });
}

CUresult cuDeviceTotalMem_v2(size_t* total, CUdevice device) {
  return Cuda::Then(DRIVER(cuDeviceTotalMem_v2)(total, device),
                    [&] { Cuda::Report(devices.GpuOf(device), nullptr, total); });
}

// NOLINTEND(readability-inconsistent-declaration-parameter-name)
