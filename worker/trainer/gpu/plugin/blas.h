// cuBLAS or rocBLAS, loaded at run time: each is hundreds of megabytes, and the host's to install.
#pragma once

#include <dlfcn.h>

#include <climits>
#include <cstdint>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <type_traits>

#include "worker/trainer/gpu/abi.h"
#include "worker/trainer/gpu/plugin/errors.h"
#include "worker/trainer/gpu/plugin/vendor.h"

#if defined(__NVCC__) && __has_include(<cublas_v2.h>)
#include <cublas_v2.h>
#endif

namespace trainshed::trainer::gpu::plugin {

// The two libraries agree on these signatures, given that a handle is a pointer and an enumeration
// is an int.
template <class Status, class Handle, class Operation, class Mode>
struct BlasFunctions {
  Status (*create)(Handle*);
  Status (*destroy)(Handle);
  Status (*set_stream)(Handle, VENDOR(Stream_t));
  Status (*set_workspace)(Handle, void*, size_t);
  Status (*set_mode)(Handle, Mode);
  Status (*gemm)(Handle, Operation, Operation, int m, int n, int k, const float* alpha,
                 const float* a, int lda, const float* b, int ldb, const float* beta, float* c,
                 int ldc);
  Status (*batched_gemm)(Handle, Operation, Operation, int m, int n, int k, const float* alpha,
                         const float* a, int lda, long long stride_a, const float* b, int ldb,
                         long long stride_b, const float* beta, float* c, int ldc,
                         long long stride_c, int batches);
  const char* (*status_name)(Status);
};

// Here they differ: rocBLAS has a matrix D for the result, which may be C, and two more options.
template <class Status, class Handle, class Operation, class Type, class SumType, class Algorithm>
using MixedGemm = Status (*)(Handle, Operation, Operation, int m, int n, int k, const void* alpha,
                             const void* a, Type, int lda, long long stride_a, const void* b, Type,
                             int ldb, long long stride_b, const void* beta, void* c, Type, int ldc,
                             long long stride_c,
#ifdef TRAINSHED_HIP
                             void* d, Type, int ldd, long long stride_d, int batches, SumType,
                             Algorithm, int32_t solution, uint32_t flags);
#else
                             int batches, SumType, Algorithm);
#endif

#ifdef CUBLAS_VER_MAJOR
// Compiles only if NVIDIA's header agrees.
using CublasFunctions =
    BlasFunctions<cublasStatus_t, cublasHandle_t, cublasOperation_t, cublasMath_t>;
static_assert(sizeof(CublasFunctions{cublasCreate_v2, cublasDestroy_v2, cublasSetStream_v2,
                                     cublasSetWorkspace_v2, cublasSetMathMode, cublasSgemm_v2,
                                     cublasSgemmStridedBatched, cublasGetStatusName}) > 0);
static_assert(kBlas.plain == CUBLAS_OP_N && kBlas.transposed == CUBLAS_OP_T &&
              kBlas.out_of_memory == CUBLAS_STATUS_ALLOC_FAILED &&
              kBlas.wrong_architecture == CUBLAS_STATUS_ARCH_MISMATCH &&
              kBlas.unsupported == CUBLAS_STATUS_NOT_SUPPORTED && CUBLAS_DEFAULT_MATH == 0);
using CublasMixedGemm = MixedGemm<cublasStatus_t, cublasHandle_t, cublasOperation_t, cudaDataType,
                                  cublasComputeType_t, cublasGemmAlgo_t>;
static_assert(sizeof(static_cast<CublasMixedGemm>(cublasGemmStridedBatchedEx)) > 0);
static_assert(kBlas.bfloat16_type == CUDA_R_16BF && kBlas.float_type == CUDA_R_32F &&
              kBlas.float_sums == CUBLAS_COMPUTE_32F &&
              kBlas.default_algorithm == CUBLAS_GEMM_DEFAULT);
#endif

// Filled by LoadBlas. The library is never unloaded.
inline BlasFunctions<int, GpuBlas*, int, int> blas;
// Null if the library lacks it, which only rules out bfloat16.
inline MixedGemm<int, GpuBlas*, int, int, int, int> mixed_gemm;

// Where pip may have put packages: the sys.path of the job's Python, with a 0 after each folder and
// an empty one last. Only Python itself knows that, given virtual environments and shims.
inline const char* PythonFolders() {
  static char folders[1 << 16] = {};
  static bool has_asked = false;
  if (has_asked) return folders;
  has_asked = true;
  // NOLINTNEXTLINE(bugprone-command-processor): the command is fixed.
  FILE* python = popen(
      "exec python3 -c 'import sys; print(*filter(None, sys.path), sep=chr(0), end=chr(0))' "
      "2>/dev/null </dev/null",
      "re");
  if (python == nullptr) return folders;
  folders[std::fread(folders, 1, sizeof folders - 2, python)] = '\0';
  pclose(python);
  return folders;
}

inline void* OpenFromPip(const char* name) {
  for (const char* folder = PythonFolders(); *folder != '\0'; folder += std::strlen(folder) + 1) {
    char path[PATH_MAX];
    if (std::snprintf(path, sizeof path, "%s/%s", folder, name) >= PATH_MAX) continue;
    if (void* library = dlopen(path, RTLD_NOW | RTLD_LOCAL)) return library;
  }
  return nullptr;
}

inline void* OpenBlasLibrary(int driver_version) {
  const char* chosen = std::getenv("TRAINSHED_BLAS_LIBRARY");
  if (chosen != nullptr && *chosen != '\0') return dlopen(chosen, RTLD_NOW | RTLD_LOCAL);
  for (const BlasDialect::File& file : kBlas.files) {
    if (file.name == nullptr || driver_version < file.oldest_driver) continue;
    void* library =
        file.from_pip ? OpenFromPip(file.name) : dlopen(file.name, RTLD_NOW | RTLD_LOCAL);
    if (library != nullptr) return library;
  }
  return nullptr;
}

inline GpuResult LoadBlas(GpuIdentity& identity) {
  void* library = OpenBlasLibrary(identity.driver_version);
  const auto find = [library](const char* name, auto& function) {
    function = reinterpret_cast<std::remove_reference_t<decltype(function)>>(dlsym(library, name));
    return function != nullptr;
  };
  if (library != nullptr && find(kBlas.create, blas.create) && find(kBlas.destroy, blas.destroy) &&
      find(kBlas.set_stream, blas.set_stream) && find(kBlas.set_workspace, blas.set_workspace) &&
      find(kBlas.set_mode, blas.set_mode) && find(kBlas.gemm, blas.gemm) &&
      find(kBlas.batched_gemm, blas.batched_gemm) && find(kBlas.status_name, blas.status_name)) {
    find(kBlas.mixed_gemm, mixed_gemm);
    static_assert(sizeof identity.blas_file >= PATH_MAX);
    Dl_info found{};
    if (dladdr(reinterpret_cast<void*>(blas.gemm), &found) == 0 ||
        realpath(found.dli_fname, identity.blas_file) == nullptr) {
      identity.blas_file[0] = '\0';
    }
    return kGpuOk;
  }
  const char* reason = dlerror();
  std::snprintf(last_error, sizeof last_error,
                "cannot load %s (TRAINSHED_BLAS_LIBRARY may name it): %s", kBlas.name,
                reason != nullptr ? reason : "the driver supports no version of it");
  return kGpuNoDriver;
}

inline GpuResult CheckBlas(const char* call, int status) {
  if (status == 0) return kGpuOk;
  std::snprintf(last_error, sizeof last_error, "%s gave %s", call, blas.status_name(status));
  if (status == kBlas.out_of_memory) return kGpuOutOfMemory;
  return status == kBlas.wrong_architecture || status == kBlas.unsupported ? kGpuNoKernel
                                                                           : kGpuFailed;
}

inline GpuResult DestroyBlas(GpuBlas* handle) {
  return CheckBlas(kBlas.destroy, blas.destroy(handle));
}

inline GpuResult CreateBlas(GpuStream* stream, void* workspace, size_t bytes, GpuBlas** made) {
  GpuBlas* handle = nullptr;
  RETURN_IF_FAILED(CheckBlas(kBlas.create, blas.create(&handle)));
  const GpuResult result = [&] {
    // In this order, since a change of stream makes cuBLAS forget its workspace.
    RETURN_IF_FAILED(CheckBlas(
        kBlas.set_stream, blas.set_stream(handle, reinterpret_cast<VENDOR(Stream_t)>(stream))));
    RETURN_IF_FAILED(CheckBlas(kBlas.set_workspace, blas.set_workspace(handle, workspace, bytes)));
    return CheckBlas(kBlas.set_mode, blas.set_mode(handle, 0));
  }();
  if (result == kGpuOk) {
    *made = handle;
  } else {
    blas.destroy(handle);
  }
  return result;
}

inline GpuResult Gemm(GpuBlas* handle, const GpuGemm* product) {
  const GpuGemm& p = *product;
  const int a_form = p.transpose_a != 0 ? kBlas.transposed : kBlas.plain;
  const int b_form = p.transpose_b != 0 ? kBlas.transposed : kBlas.plain;
  const float one = 1;
  if (p.bfloat16 != 0) {
    const auto multiply = [&](auto... rest) {
      return CheckBlas(
          kBlas.mixed_gemm,
          mixed_gemm(handle, a_form, b_form, p.m, p.n, p.k, &one, p.a, kBlas.bfloat16_type, p.lda,
                     p.batch_stride_a, p.b, kBlas.bfloat16_type, p.ldb, p.batch_stride_b, &p.beta,
                     p.c, kBlas.float_type, p.ldc, p.batch_stride_c, rest...));
    };
#ifdef TRAINSHED_HIP
    return multiply(p.c, kBlas.float_type, p.ldc, p.batch_stride_c, p.batches, kBlas.float_sums,
                    kBlas.default_algorithm, 0, 0u);
#else
    return multiply(p.batches, kBlas.float_sums, kBlas.default_algorithm);
#endif
  }
  const auto* a = static_cast<const float*>(p.a);
  const auto* b = static_cast<const float*>(p.b);
  if (p.batches == 1) {
    return CheckBlas(kBlas.gemm, blas.gemm(handle, a_form, b_form, p.m, p.n, p.k, &one, a, p.lda, b,
                                           p.ldb, &p.beta, p.c, p.ldc));
  }
  return CheckBlas(
      kBlas.batched_gemm,
      blas.batched_gemm(handle, a_form, b_form, p.m, p.n, p.k, &one, a, p.lda, p.batch_stride_a, b,
                        p.ldb, p.batch_stride_b, &p.beta, p.c, p.ldc, p.batch_stride_c, p.batches));
}

}  // namespace trainshed::trainer::gpu::plugin
