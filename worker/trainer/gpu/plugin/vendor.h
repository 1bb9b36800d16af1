// All that differs between CUDA and HIP. For the latter, the build defines TRAINSHED_HIP as the
// major version of the runtime that it links to.
#pragma once

#ifdef TRAINSHED_HIP
#include <hip/hip_runtime.h>
#define VENDOR(name) hip##name
#define VENDOR_PREFIX "hip"
#else
#include <cuda_runtime.h>
#define VENDOR(name) cuda##name
#define VENDOR_PREFIX "cuda"
#endif

#include <cstddef>
#include <cstdio>

#include "worker/trainer/gpu/abi.h"

namespace trainshed::trainer::gpu::plugin {

using Error = VENDOR(Error_t);

// How one BLAS library spells what both have.
struct BlasDialect {
  struct File {
    const char* name;
    int oldest_driver;
    // The name is below a folder of the job's Python's sys.path.
    bool from_pip;
  };

  const char* name;
  // Best first.
  File files[6];
  const char* create;
  const char* destroy;
  const char* set_stream;
  const char* set_workspace;
  // With a mode of 0, this keeps the library from trading accuracy or repeatability for speed.
  const char* set_mode;
  const char* gemm;
  const char* batched_gemm;
  // Batched, with a type for each operand. Its signature is the vendor's own.
  const char* mixed_gemm;
  const char* status_name;
  int plain, transposed;
  // For `mixed_gemm`.
  int bfloat16_type, float_type, float_sums, default_algorithm;
  // Statuses.
  int out_of_memory, wrong_architecture, unsupported;
};

#ifdef TRAINSHED_HIP

inline constexpr BlasDialect kBlas = {
    .name = "rocBLAS",
    // It must use the same runtime as the plug-in, and each ROCm release has its own number.
    .files = {{TRAINSHED_HIP >= 7   ? "librocblas.so.5"
               : TRAINSHED_HIP == 6 ? "librocblas.so.4"
                                    : "librocblas.so.3",
               0},
              {TRAINSHED_HIP < 6 ? "librocblas.so.0" : nullptr, 0}},
    .create = "rocblas_create_handle",
    .destroy = "rocblas_destroy_handle",
    .set_stream = "rocblas_set_stream",
    .set_workspace = "rocblas_set_workspace",
    .set_mode = "rocblas_set_atomics_mode",  // rocblas_atomics_not_allowed
    .gemm = "rocblas_sgemm",
    .batched_gemm = "rocblas_sgemm_strided_batched",
    .mixed_gemm = "rocblas_gemm_strided_batched_ex",
    .status_name = "rocblas_status_to_string",
    .plain = 111,
    .transposed = 112,
    .bfloat16_type = 168,  // rocblas_datatype_bf16_r
    .float_type = 151,     // rocblas_datatype_f32_r
    .float_sums = 151,
    .default_algorithm = 0,  // rocblas_gemm_algo_standard
    .out_of_memory = 5,
    .wrong_architecture = 15,
    .unsupported = 2,
};

inline constexpr const char* kAllocatePinnedName = "hipHostMalloc";
inline Error AllocatePinned(void** memory, size_t bytes) { return hipHostMalloc(memory, bytes, 0); }
inline Error FreePinned(void* memory) { return hipHostFree(memory); }

// Not from the device's properties, whose layout differs between releases.
inline Error DescribeDevice(GpuIdentity& identity) {
  int major = 0, minor = 0;
  const Error error = hipDeviceComputeCapability(&major, &minor, 0);
  // gfx10 has no instructions for it. Nor has gfx906, but that has the same numbers as gfx908 and
  // gfx90a, and is left to rocBLAS and the self-check.
  identity.has_bfloat16 = major == 9 || major >= 11;
  return error != hipSuccess ? error : hipDeviceGetName(identity.name, sizeof identity.name, 0);
}

template <class Argument>
Error LaunchKernel(void (*kernel)(Argument), dim3 grid, dim3 block, hipStream_t stream,
                   Argument argument) {
  // A library may have left an error that it has dealt with.
  static_cast<void>(hipGetLastError());
  hipLaunchKernelGGL(kernel, grid, block, 0, stream, argument);
  return hipGetLastError();
}

__device__ inline void Barrier() {
#if defined(__HIP_DEVICE_COMPILE__) && HIP_VERSION_MAJOR < 6
  // In these headers, __syncthreads calls a function that newer device libraries lack.
  __builtin_amdgcn_fence(__ATOMIC_RELEASE, "workgroup");
  __builtin_amdgcn_s_barrier();
  __builtin_amdgcn_fence(__ATOMIC_ACQUIRE, "workgroup");
#else
  __syncthreads();
#endif
}

#else

inline constexpr BlasDialect kBlas = {
    .name = "cuBLAS",
    // Streams and memory belong to the driver, so any version that the driver can run will do.
    .files = {{"nvidia/cu13/lib/libcublas.so.13", 13000, true},
              {"nvidia/cublas/lib/libcublas.so.12", 12000, true},
              {"libcublas.so.13", 13000},
              {"/usr/local/cuda/lib64/libcublas.so.13", 13000},
              {"libcublas.so.12", 12000},
              {"/usr/local/cuda/lib64/libcublas.so.12", 12000}},
    .create = "cublasCreate_v2",
    .destroy = "cublasDestroy_v2",
    .set_stream = "cublasSetStream_v2",
    .set_workspace = "cublasSetWorkspace_v2",
    .set_mode = "cublasSetMathMode",  // CUBLAS_DEFAULT_MATH, which has no TF32.
    .gemm = "cublasSgemm_v2",
    .batched_gemm = "cublasSgemmStridedBatched",
    .mixed_gemm = "cublasGemmStridedBatchedEx",
    .status_name = "cublasGetStatusName",
    .plain = 0,
    .transposed = 1,
    .bfloat16_type = 14,
    .float_type = 0,
    .float_sums = 68,
    .default_algorithm = -1,
    .out_of_memory = 3,
    .wrong_architecture = 8,
    .unsupported = 15,
};

inline constexpr const char* kAllocatePinnedName = "cudaHostAlloc";
inline Error AllocatePinned(void** memory, size_t bytes) { return cudaHostAlloc(memory, bytes, 0); }
inline Error FreePinned(void* memory) { return cudaFreeHost(memory); }

inline Error DescribeDevice(GpuIdentity& identity) {
  cudaDeviceProp properties{};
  const Error error = cudaGetDeviceProperties(&properties, 0);
  std::snprintf(identity.name, sizeof identity.name, "%s", properties.name);
  // Before Ampere, cuBLAS either refuses it or has no tensor cores to run it on.
  identity.has_bfloat16 = properties.major >= 8;
  return error;
}

template <class Argument>
Error LaunchKernel(void (*kernel)(Argument), dim3 grid, dim3 block, cudaStream_t stream,
                   Argument argument) {
  void* arguments[] = {&argument};
  return cudaLaunchKernel(kernel, grid, block, arguments, 0, stream);
}

__device__ inline void Barrier() { __syncthreads(); }

#endif

}  // namespace trainshed::trainer::gpu::plugin
