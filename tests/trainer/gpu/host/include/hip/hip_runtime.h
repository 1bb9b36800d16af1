// Stands in for AMD's header of this name, when g++ compiles the HIP plug-in for the tests.
#pragma once

#include <cstddef>

#define HOST_GPU_NAME(name) hip##name
#include "tests/trainer/gpu/host/language.h"

HOST_GPU_ALIAS(HostMalloc, HostAlloc);
HOST_GPU_ALIAS(HostFree, FreeHost);
HOST_GPU_SAME(DeviceGetName);
HOST_GPU_SAME(DeviceComputeCapability);

inline const char* hipGetErrorName(hipError_t error) {
  return trainshed::host_gpu::ErrorName(error, /*hip=*/true);
}

template <class Argument>
void hipLaunchKernelGGL(void (*kernel)(Argument), dim3 grid, dim3 block, size_t /*shared_bytes*/,
                        hipStream_t stream, Argument argument) {
  trainshed::host_gpu::Launch([kernel, argument] { kernel(argument); }, grid.x, block.x, stream);
}
