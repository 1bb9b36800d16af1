// The stand-in libcuda's cuGetProcAddress.

#include <string_view>

#include "tests/standins/cuda_api.h"

namespace trainshed::standins {
namespace {

struct Entry {
  std::string_view base_name;
  // The version of CUDA that brought it, as in cudaTypedefs.h.
  int since;
  std::string_view name;
  void* function;
};

#define ENTRY(base_name, since, name) {#base_name, since, #name, reinterpret_cast<void*>(&(name))}

// Where two entries suit a request, the later one wins.
const Entry kEntries[] = {
    ENTRY(cuCtxCreate, 3020, cuCtxCreate_v2),
    ENTRY(cuCtxCreate, 11040, cuCtxCreate_v3),
    ENTRY(cuCtxCreate, 12050, cuCtxCreate_v4),
    ENTRY(cuCtxDestroy, 4000, cuCtxDestroy_v2),
    ENTRY(cuCtxGetCurrent, 4000, cuCtxGetCurrent),
    ENTRY(cuCtxGetDevice, 2000, cuCtxGetDevice),
    ENTRY(cuCtxGetDevice, 13000, cuCtxGetDevice_v2),
    ENTRY(cuCtxPopCurrent, 4000, cuCtxPopCurrent_v2),
    ENTRY(cuCtxPushCurrent, 4000, cuCtxPushCurrent_v2),
    ENTRY(cuCtxSetCurrent, 4000, cuCtxSetCurrent),
    ENTRY(cuCtxSynchronize, 2000, cuCtxSynchronize),
    ENTRY(cuCtxSynchronize, 13000, cuCtxSynchronize_v2),
    ENTRY(cuDeviceGet, 2000, cuDeviceGet),
    ENTRY(cuDeviceGetAttribute, 2000, cuDeviceGetAttribute),
    ENTRY(cuDeviceGetCount, 2000, cuDeviceGetCount),
    ENTRY(cuDeviceGetDefaultMemPool, 11020, cuDeviceGetDefaultMemPool),
    ENTRY(cuDeviceGetMemPool, 11020, cuDeviceGetMemPool),
    ENTRY(cuDeviceGetName, 2000, cuDeviceGetName),
    ENTRY(cuDeviceGetUuid, 9020, cuDeviceGetUuid),
    ENTRY(cuDeviceGetUuid, 11040, cuDeviceGetUuid_v2),
    ENTRY(cuDevicePrimaryCtxGetState, 7000, cuDevicePrimaryCtxGetState),
    ENTRY(cuDevicePrimaryCtxRelease, 7000, cuDevicePrimaryCtxRelease),
    ENTRY(cuDevicePrimaryCtxRelease, 11000, cuDevicePrimaryCtxRelease_v2),
    ENTRY(cuDevicePrimaryCtxReset, 7000, cuDevicePrimaryCtxReset),
    ENTRY(cuDevicePrimaryCtxReset, 11000, cuDevicePrimaryCtxReset_v2),
    ENTRY(cuDevicePrimaryCtxRetain, 7000, cuDevicePrimaryCtxRetain),
    ENTRY(cuDeviceTotalMem, 3020, cuDeviceTotalMem_v2),
    ENTRY(cuDriverGetVersion, 2020, cuDriverGetVersion),
    ENTRY(cuGetErrorName, 6000, cuGetErrorName),
    ENTRY(cuGetErrorString, 6000, cuGetErrorString),
    ENTRY(cuGetProcAddress, 11030, cuGetProcAddress),
    ENTRY(cuGetProcAddress, 12000, cuGetProcAddress_v2),
    ENTRY(cuInit, 2000, cuInit),
    ENTRY(cuLaunchKernel, 4000, cuLaunchKernel),
    ENTRY(cuMemAddressFree, 10020, cuMemAddressFree),
    ENTRY(cuMemAddressReserve, 10020, cuMemAddressReserve),
    ENTRY(cuMemAlloc, 2000, cuMemAlloc),
    ENTRY(cuMemAlloc, 3020, cuMemAlloc_v2),
    ENTRY(cuMemAllocAsync, 11020, cuMemAllocAsync),
    ENTRY(cuMemAllocAsync, 11020, cuMemAllocAsync_ptsz),
    ENTRY(cuMemAllocFromPoolAsync, 11020, cuMemAllocFromPoolAsync),
    ENTRY(cuMemAllocFromPoolAsync, 11020, cuMemAllocFromPoolAsync_ptsz),
    ENTRY(cuIpcGetMemHandle, 4010, cuIpcGetMemHandle),
    ENTRY(cuMemAllocManaged, 6000, cuMemAllocManaged),
    ENTRY(cuMemAllocPitch, 3020, cuMemAllocPitch_v2),
    ENTRY(cuMemCreate, 10020, cuMemCreate),
    ENTRY(cuMemExportToShareableHandle, 10020, cuMemExportToShareableHandle),
    ENTRY(cuMemFree, 2000, cuMemFree),
    ENTRY(cuMemFree, 3020, cuMemFree_v2),
    ENTRY(cuMemFreeAsync, 11020, cuMemFreeAsync),
    ENTRY(cuMemFreeAsync, 11020, cuMemFreeAsync_ptsz),
    ENTRY(cuMemGetAllocationGranularity, 10020, cuMemGetAllocationGranularity),
    ENTRY(cuMemGetInfo, 2000, cuMemGetInfo),
    ENTRY(cuMemGetInfo, 3020, cuMemGetInfo_v2),
    ENTRY(cuMemImportFromShareableHandle, 10020, cuMemImportFromShareableHandle),
    ENTRY(cuMemMap, 10020, cuMemMap),
    ENTRY(cuMemPoolCreate, 11020, cuMemPoolCreate),
    ENTRY(cuMemPoolDestroy, 11020, cuMemPoolDestroy),
    ENTRY(cuMemPoolGetAttribute, 11020, cuMemPoolGetAttribute),
    ENTRY(cuMemPoolSetAttribute, 11020, cuMemPoolSetAttribute),
    ENTRY(cuMemPoolTrimTo, 11020, cuMemPoolTrimTo),
    ENTRY(cuMemRelease, 10020, cuMemRelease),
    ENTRY(cuMemRetainAllocationHandle, 11000, cuMemRetainAllocationHandle),
    ENTRY(cuMemSetAccess, 10020, cuMemSetAccess),
    ENTRY(cuMemUnmap, 10020, cuMemUnmap),
    ENTRY(cuModuleLoadData, 2000, cuModuleLoadData),
    ENTRY(cuModuleUnload, 2000, cuModuleUnload),
    ENTRY(cuStreamCreate, 2000, cuStreamCreate),
    ENTRY(cuStreamDestroy, 4000, cuStreamDestroy_v2),
    ENTRY(cuStreamGetCtx, 9020, cuStreamGetCtx),
    ENTRY(cuStreamGetDevice, 12080, cuStreamGetDevice),
    ENTRY(cuStreamIsCapturing, 10000, cuStreamIsCapturing),
    ENTRY(cuStreamSynchronize, 2000, cuStreamSynchronize),
    ENTRY(cuStreamSynchronize, 7000, cuStreamSynchronize_ptsz),
};

}  // namespace

// NOLINTBEGIN(readability-inconsistent-declaration-parameter-name): the vendor's names are not
// ours.
extern "C" {

CUresult cuGetProcAddress_v2(const char* base_name, void** function, int version, cuuint64_t flags,
                             CUdriverProcAddressQueryResult* status) {
  if (base_name == nullptr || function == nullptr) return CUDA_ERROR_INVALID_VALUE;
  *function = nullptr;
  if (version > CUDA_VERSION) return CUDA_ERROR_INVALID_VALUE;
  const bool per_thread = (flags & CU_GET_PROC_ADDRESS_PER_THREAD_DEFAULT_STREAM) != 0;
  CUdriverProcAddressQueryResult outcome = CU_GET_PROC_ADDRESS_SYMBOL_NOT_FOUND;
  for (const Entry& entry : kEntries) {
    if (entry.base_name != base_name || (entry.name.ends_with("_ptsz") && !per_thread)) continue;
    if (entry.since <= version) *function = entry.function;
    outcome = *function == nullptr ? CU_GET_PROC_ADDRESS_VERSION_NOT_SUFFICIENT
                                   : CU_GET_PROC_ADDRESS_SUCCESS;
  }
  if (status != nullptr) *status = outcome;
  return CUDA_SUCCESS;
}

CUresult cuGetProcAddress(const char* base_name, void** function, int version, cuuint64_t flags) {
  RETURN_IF_FAILED(cuGetProcAddress_v2(base_name, function, version, flags, nullptr));
  return *function == nullptr ? CUDA_ERROR_NOT_FOUND : CUDA_SUCCESS;
}

}  // extern "C"
// NOLINTEND(readability-inconsistent-declaration-parameter-name)

}  // namespace trainshed::standins
