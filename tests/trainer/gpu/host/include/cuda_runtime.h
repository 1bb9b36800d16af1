// Stands in for NVIDIA's header of this name, when g++ compiles the CUDA plug-in for the tests.
#pragma once

#include <cstddef>

#define HOST_GPU_NAME(name) cuda##name
#include "tests/trainer/gpu/host/language.h"

HOST_GPU_SAME(HostAlloc);
HOST_GPU_SAME(FreeHost);

struct cudaDeviceProp {
  char name[256];
  int major, minor;
};

inline cudaError_t cudaGetDeviceProperties(cudaDeviceProp* properties, int device) {
  trainshed::host_gpu::DeviceComputeCapability(&properties->major, &properties->minor, device);
  return trainshed::host_gpu::DeviceGetName(properties->name, sizeof properties->name, device);
}

inline const char* cudaGetErrorName(cudaError_t error) {
  return trainshed::host_gpu::ErrorName(error, /*hip=*/false);
}

template <class Argument>
cudaError_t cudaLaunchKernel(void (*kernel)(Argument), dim3 grid, dim3 block, void** arguments,
                             size_t /*shared_bytes*/, cudaStream_t stream) {
  return trainshed::host_gpu::Launch(
      [kernel, argument = *static_cast<Argument*>(arguments[0])] { kernel(argument); }, grid.x,
      block.x, stream);
}
