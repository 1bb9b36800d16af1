// HIP's hooks. They have no symbol version, so they satisfy a reference to any: hip_4.2, hip_6.0...

#include <bit>
#include <cstring>

#include "worker/guard/preload/calls.h"
#include "worker/guard/preload/hip_api.h"
#include "worker/guard/preload/visible.h"

#define ENTRY(function) entry_for<"libamdhip64", #function>
#define DRIVER(function) DriverCall<decltype(function)>(ENTRY(function))

namespace trainshed::guard {
namespace {

int64_t ReadPool(uint64_t pool, PoolFigure figure) {
  uint64_t size = 0;
  DRIVER(hipMemPoolGetAttribute)(std::bit_cast<hipMemPool_t>(pool), static_cast<int>(figure),
                                 &size);
  return Clamped(size);
}

void TrimPool(uint64_t pool) { DRIVER(hipMemPoolTrimTo)(std::bit_cast<hipMemPool_t>(pool), 0); }

struct Vendor {
  using Result = hipError_t;
  static constexpr PoolDriver kPools = {ReadPool, TrimPool};
  static constexpr size_t kPitchAlignment = 256;

  // The runtime is made to refuse something itself, so that hipGetLastError agrees with us.
  template <typename Pointer>
  static hipError_t Refuse(Pointer* out) {
    void* impossible = nullptr;
    DRIVER(hipMalloc)(&impossible, size_t{1} << 62);
    *out = nullptr;
    return hipErrorOutOfMemory;
  }

  static void Free(void* address) { DRIVER(hipFree)(address); }
};
using Hip = Calls<Vendor>;

// HIP's sixteen bytes are already text.
bool ReadUuid(int device, Devices::Uuid& text) {
  hipUUID uuid = {};
  if (DRIVER(hipDeviceGetUuid)(&uuid, device) != hipSuccess) return false;
  std::memcpy(text, uuid.bytes, sizeof uuid.bytes);
  return true;
}

constinit Devices devices(ReadUuid, kHipVariable);

// HIP has no contexts to speak of: resetting a device frees what is on it.
Place PlaceOn(int gpu) { return {gpu, gpu < 0 ? kNoOwner : Key(&JobTally()->gpus[gpu])}; }

Place CurrentPlace() {
  int device = 0;
  if (!Guarding() || DRIVER(hipGetDevice)(&device) != hipSuccess) return {};
  return PlaceOn(devices.GpuOf(device));
}

// With no pool named, it is the current one of the stream's device. During a capture the call only
// adds a graph's node.
PoolPlace StreamPlace(hipStream_t stream, hipMemPool_t pool = nullptr) {
  if (!Guarding()) return {};
  int capture = hipStreamCaptureStatusNone;
  if (stream != nullptr) DRIVER(hipStreamIsCapturing)(stream, &capture);
  if (capture != hipStreamCaptureStatusNone) return {};
  if (const std::optional<int> gpu = pool == nullptr ? std::nullopt : GpuOfPool(Key(pool))) {
    return {*gpu, Key(pool)};
  }
  // The default streams are 0, 1 and 2, and belong to the current device.
  int device = 0;
  const bool found =
      (Key(stream) > 2 && DRIVER(hipStreamGetDevice)(stream, &device) == hipSuccess) ||
      DRIVER(hipGetDevice)(&device) == hipSuccess;
  if (!found) return {};
  if (pool == nullptr) DRIVER(hipDeviceGetMemPool)(&pool, device);
  return {devices.GpuOf(device), Key(pool)};
}

int GpuAt(const hipMemLocation& location) {
  return location.type == hipMemLocationTypeDevice ? devices.GpuOf(location.id) : kUncounted;
}

template <typename Properties>
hipError_t LimitProperties(hipError_t result, Properties* properties, int device) {
  return Hip::Then(
      result, [&] { Hip::Report(devices.GpuOf(device), nullptr, &properties->totalGlobalMem); });
}

#define HOOK(function) \
  Hook { ENTRY(function), AddressOf<function> }

constexpr Hook kHooks[] = {
    HOOK(hipGetProcAddress),
    HOOK(hipMalloc),
    HOOK(hipExtMallocWithFlags),
    HOOK(hipMallocManaged),
    HOOK(hipMallocPitch),
    HOOK(hipMemAllocPitch),
    HOOK(hipMalloc3D),
    HOOK(hipFree),
    HOOK(hipMallocAsync),
    HOOK(hipMallocFromPoolAsync),
    HOOK(hipFreeAsync),
    HOOK(hipMemPoolCreate),
    HOOK(hipMemPoolDestroy),
    HOOK(hipMemPoolTrimTo),
    HOOK(hipDeviceSynchronize),
    HOOK(hipStreamSynchronize),
    HOOK(hipEventSynchronize),
    HOOK(hipDeviceGetMemPool),
    HOOK(hipDeviceGetDefaultMemPool),
    HOOK(hipMemCreate),
    HOOK(hipMemRelease),
    HOOK(hipMemMap),
    HOOK(hipMemUnmap),
    HOOK(hipMemRetainAllocationHandle),
    HOOK(hipDeviceReset),
    HOOK(hipMemGetInfo),
    HOOK(hipDeviceTotalMem),
    HOOK(hipGetDeviceProperties),
    HOOK(hipGetDevicePropertiesR0000),
    HOOK(hipGetDevicePropertiesR0600),
};

}  // namespace

std::span<const Hook> HipHooks() { return kHooks; }

}  // namespace trainshed::guard

using namespace trainshed::guard;  // NOLINT(google-build-using-namespace): hooks must be global.

// The runtime hands out its exports, but not always the one that is named.
hipError_t hipGetProcAddress(const char* name, void** function, int version, uint64_t flags,
                             int* status) {
  return Hip::Then(DRIVER(hipGetProcAddress)(name, function, version, flags, status), [&] {
    for (const Hook& hook : HipHooks()) {
      if (!hook.entry.Is(*function)) continue;
      *function = hook.address();
      return;
    }
  });
}

hipError_t hipMalloc(void** address, size_t size) {
  return Hip::Allocate(CurrentPlace(), address, size,
                       [&] { return DRIVER(hipMalloc)(address, size); });
}

hipError_t hipExtMallocWithFlags(void** address, size_t size, unsigned int flags) {
  return Hip::Allocate(CurrentPlace(), address, size,
                       [&] { return DRIVER(hipExtMallocWithFlags)(address, size, flags); });
}

hipError_t hipMallocManaged(void** address, size_t size, unsigned int flags) {
  return Hip::Allocate(CurrentPlace(), address, size,
                       [&] { return DRIVER(hipMallocManaged)(address, size, flags); });
}

hipError_t hipMallocPitch(void** address, size_t* pitch, size_t width, size_t height) {
  return Hip::AllocatePitched(CurrentPlace(), address, pitch, width, height, [&] {
    return DRIVER(hipMallocPitch)(address, pitch, width, height);
  });
}

hipError_t hipMemAllocPitch(void** address, size_t* pitch, size_t width, size_t height,
                            unsigned int element_size) {
  return Hip::AllocatePitched(CurrentPlace(), address, pitch, width, height, [&] {
    return DRIVER(hipMemAllocPitch)(address, pitch, width, height, element_size);
  });
}

hipError_t hipMalloc3D(hipPitchedPtr* pitched, hipExtent extent) {
  const auto call = [&] { return DRIVER(hipMalloc3D)(pitched, extent); };
  if (pitched == nullptr) return call();
  return Hip::AllocatePitched(CurrentPlace(), &pitched->ptr, &pitched->pitch, extent.width,
                              ClampedProduct(extent.height, extent.depth), call);
}

hipError_t hipFree(void* address) {
  return Hip::Free(address, [&] { return DRIVER(hipFree)(address); });
}

hipError_t hipMallocAsync(void** address, size_t size, hipStream_t stream) {
  return Hip::AllocateFromPool(StreamPlace(stream), address, size,
                               [&] { return DRIVER(hipMallocAsync)(address, size, stream); });
}

hipError_t hipMallocFromPoolAsync(void** address, size_t size, hipMemPool_t pool,
                                  hipStream_t stream) {
  return Hip::AllocateFromPool(StreamPlace(stream, pool), address, size, [&] {
    return DRIVER(hipMallocFromPoolAsync)(address, size, pool, stream);
  });
}

hipError_t hipFreeAsync(void* address, hipStream_t stream) {
  return Hip::Free(address, [&] { return DRIVER(hipFreeAsync)(address, stream); });
}

hipError_t hipMemPoolCreate(hipMemPool_t* pool, const hipMemPoolProps* properties) {
  return Hip::Then(DRIVER(hipMemPoolCreate)(pool, properties),
                   [&] { NotePool(Key(*pool), GpuAt(properties->location)); });
}

hipError_t hipMemPoolDestroy(hipMemPool_t pool) {
  return Hip::DestroyPool(pool, [&] { return DRIVER(hipMemPoolDestroy)(pool); });
}

hipError_t hipMemPoolTrimTo(hipMemPool_t pool, size_t keep) {
  return Hip::Then(DRIVER(hipMemPoolTrimTo)(pool, keep), RecountPools);
}

hipError_t hipDeviceSynchronize() {
  return Hip::Then(DRIVER(hipDeviceSynchronize)(), RecountPools);
}

hipError_t hipStreamSynchronize(hipStream_t stream) {
  return Hip::Then(DRIVER(hipStreamSynchronize)(stream), RecountPools);
}

hipError_t hipEventSynchronize(hipEvent_t event) {
  return Hip::Then(DRIVER(hipEventSynchronize)(event), RecountPools);
}

hipError_t hipDeviceGetMemPool(hipMemPool_t* pool, int device) {
  return Hip::Then(DRIVER(hipDeviceGetMemPool)(pool, device),
                   [&] { NotePool(Key(*pool), devices.GpuOf(device)); });
}

hipError_t hipDeviceGetDefaultMemPool(hipMemPool_t* pool, int device) {
  return Hip::Then(DRIVER(hipDeviceGetDefaultMemPool)(pool, device),
                   [&] { NotePool(Key(*pool), devices.GpuOf(device)); });
}

hipError_t hipMemCreate(hipMemGenericAllocationHandle_t* handle, size_t size,
                        const hipMemAllocationProp* properties, unsigned long long flags) {
  // ROCm 5 laid the properties out otherwise, with a zero where the type now is.
  const bool known = Guarding() && properties != nullptr && properties->type != 0;
  return Hip::Create(known ? GpuAt(properties->location) : kUncounted, handle, size,
                     [&] { return DRIVER(hipMemCreate)(handle, size, properties, flags); });
}

hipError_t hipMemRelease(hipMemGenericAllocationHandle_t handle) {
  return Hip::Release(handle, [&] { return DRIVER(hipMemRelease)(handle); });
}

hipError_t hipMemMap(void* address, size_t size, size_t offset,
                     hipMemGenericAllocationHandle_t handle, unsigned long long flags) {
  return Hip::Mapped(DRIVER(hipMemMap)(address, size, offset, handle, flags), handle, address,
                     size);
}

hipError_t hipMemUnmap(void* address, size_t size) {
  return Hip::Then(DRIVER(hipMemUnmap)(address, size), [&] { NoteUnmapped(Key(address), size); });
}

hipError_t hipMemRetainAllocationHandle(hipMemGenericAllocationHandle_t* handle, void* address) {
  return Hip::Then(DRIVER(hipMemRetainAllocationHandle)(handle, address),
                   [&] { NoteRetained(Key(*handle), Key(address)); });
}

hipError_t hipDeviceReset() {
  const uint64_t owner = CurrentPlace().owner;
  return Hip::Then(DRIVER(hipDeviceReset)(), [&] {
    RefundOwner(owner);
    RecountPools();
  });
}

hipError_t hipMemGetInfo(size_t* free, size_t* total) {
  return Hip::Then(DRIVER(hipMemGetInfo)(free, total),
                   [&] { Hip::Report(CurrentPlace().gpu, free, total); });
}

hipError_t hipDeviceTotalMem(size_t* total, int device) {
  return Hip::Then(DRIVER(hipDeviceTotalMem)(total, device),
                   [&] { Hip::Report(devices.GpuOf(device), nullptr, total); });
}

hipError_t hipGetDeviceProperties(hipDeviceProp_tR0000* properties, int device) {
  return LimitProperties(DRIVER(hipGetDeviceProperties)(properties, device), properties, device);
}

hipError_t hipGetDevicePropertiesR0000(hipDeviceProp_tR0000* properties, int device) {
  return LimitProperties(DRIVER(hipGetDevicePropertiesR0000)(properties, device), properties,
                         device);
}

hipError_t hipGetDevicePropertiesR0600(hipDeviceProp_tR0600* properties, int device) {
  return LimitProperties(DRIVER(hipGetDevicePropertiesR0600)(properties, device), properties,
                         device);
}
