// What the plug-ins use of cuBLAS and rocBLAS: column-major, with BLAS's rules for arguments.
#include <oneapi/dnnl/dnnl.h>

#include <algorithm>
#include <bit>
#include <cstdint>
#include <vector>

#include "tests/trainer/gpu/host/memory.h"
#include "tests/trainer/gpu/host/runtime.h"

namespace trainshed::host_gpu {
namespace {

struct Dialect {
  int plain, transposed;
  int invalid, failed, unsupported;
  int bfloat16_type, float_type, float_sums, default_algorithm;
};

constexpr Dialect kCublas = {.plain = 0,
                             .transposed = 1,
                             .invalid = 7,
                             .failed = 13,
                             .unsupported = 15,
                             .bfloat16_type = 14,
                             .float_type = 0,
                             .float_sums = 68,
                             .default_algorithm = -1};
constexpr Dialect kRocblas = {.plain = 111,
                              .transposed = 112,
                              .invalid = 4,
                              .failed = 6,
                              .unsupported = 2,
                              .bfloat16_type = 168,
                              .float_type = 151,
                              .float_sums = 151,
                              .default_algorithm = 0};

struct Handle {
  Stream* stream = nullptr;
  bool has_workspace = false;
};

struct Matrix {
  const void* first;
  int leading;
  int64_t stride;
  bool bfloat16 = false;

  int64_t Extent(int rows, int columns) const { return int64_t{columns - 1} * leading + rows; }

  bool Holds(int rows, int columns, int batches) const {
    const int64_t elements = (batches - 1) * stride + Extent(rows, columns);
    // The real ones would take these, but leave their fastest kernels unused.
    if (bfloat16 &&
        (reinterpret_cast<uintptr_t>(first) % 16 != 0 || leading % 8 != 0 || stride % 8 != 0))
      return false;
    return leading >= std::max(1, rows) && stride >= 0 &&
           OnDevice(first, elements * (bfloat16 ? 2 : 4));
  }

  // One matrix of the batch as floats, which `copy` holds if they were not.
  const float* Floats(int64_t batch, int rows, int columns, std::vector<float>& copy) const {
    if (!bfloat16) return static_cast<const float*>(first) + batch * stride;
    const uint16_t* values = static_cast<const uint16_t*>(first) + batch * stride;
    copy.resize(Extent(rows, columns));
    std::transform(values, values + copy.size(), copy.begin(),
                   [](uint32_t bits) { return std::bit_cast<float>(bits << 16); });
    return copy.data();
  }
};

int Create(Handle** handle) {
  if (const int status = InjectedFailure("BlasCreate")) return status;
  *handle = new Handle;
  return 0;
}

int Destroy(Handle* handle) {
  delete handle;
  return 0;
}

int SetStream(Handle* handle, Stream* stream) {
  *handle = {.stream = stream};
  return 0;
}

int SetWorkspace(const Dialect& dialect, Handle* handle, void* memory, size_t bytes) {
  handle->has_workspace = OnDevice(memory, bytes) && reinterpret_cast<uintptr_t>(memory) % 256 == 0;
  return handle->has_workspace ? 0 : dialect.invalid;
}

int Multiply(const Dialect& dialect, Handle* handle, int a_form, int b_form, int m, int n, int k,
             float alpha, Matrix a, Matrix b, float beta, Matrix c, int batches) {
  if (const int status = InjectedFailure("BlasGemm")) return status;
  const bool flip_a = a_form == dialect.transposed;
  const bool flip_b = b_form == dialect.transposed;
  if ((!flip_a && a_form != dialect.plain) || (!flip_b && b_form != dialect.plain) ||
      std::min({m, n, k, batches}) < 1 || batches > 65535 ||
      !a.Holds(flip_a ? k : m, flip_a ? m : k, batches) ||
      !b.Holds(flip_b ? n : k, flip_b ? k : n, batches) || !c.Holds(m, n, batches) ||
      (batches > 1 && c.stride < m) ||
      // The real ones would allocate a workspace, outside the plan.
      !handle->has_workspace) {
    return dialect.invalid;
  }
  if (InjectedFailure("Arithmetic") != 0) alpha *= 1.01f;
  const Error error = Enqueue(handle->stream, [=] {
    OpenWholeDevice();
    std::vector<float> a_copy, b_copy;
    for (int64_t batch = 0; batch < batches; ++batch) {
      // oneDNN is row-major, so it sees each matrix transposed, and Ct = Bt At.
      if (dnnl_sgemm(flip_b ? 'T' : 'N', flip_a ? 'T' : 'N', n, m, k, alpha,
                     b.Floats(batch, flip_b ? n : k, flip_b ? k : n, b_copy), b.leading,
                     a.Floats(batch, flip_a ? k : m, flip_a ? m : k, a_copy), a.leading, beta,
                     static_cast<float*>(const_cast<void*>(c.first)) + batch * c.stride,
                     c.leading) != dnnl_success) {
        return kLaunchFailure;
      }
    }
    return kSuccess;
  });
  return error == kSuccess ? 0 : dialect.failed;
}

struct Types {
  int a, b, c, sums, algorithm;
};

// Only bfloat16 operands with a result and sums in float32. Returns a status.
int CheckTypes(const Dialect& dialect, Types types) {
  if (const int status = InjectedFailure("BlasMixedGemm")) return status;
  const bool known = types.a == dialect.bfloat16_type && types.b == dialect.bfloat16_type &&
                     types.c == dialect.float_type && types.sums == dialect.float_sums &&
                     types.algorithm == dialect.default_algorithm;
  return known && InjectedFailure("Generation") == 0 ? 0 : dialect.unsupported;
}

}  // namespace

// NOLINTBEGIN(bugprone-macro-parentheses): the arguments are functions' names.
#define DEFINE_BLAS(dialect, create, destroy, set_stream, set_workspace, set_mode, gemm, batched) \
  int create(Handle** handle) { return Create(handle); }                                          \
  int destroy(Handle* handle) { return Destroy(handle); }                                         \
  int set_stream(Handle* handle, Stream* stream) { return SetStream(handle, stream); }            \
  int set_workspace(Handle* handle, void* memory, size_t bytes) {                                 \
    return SetWorkspace(dialect, handle, memory, bytes);                                          \
  }                                                                                               \
  int set_mode(Handle*, int mode) { return mode == 0 ? 0 : dialect.invalid; }                     \
  int batched(Handle* handle, int a_form, int b_form, int m, int n, int k, const float* alpha,    \
              const float* a, int lda, int64_t stride_a, const float* b, int ldb,                 \
              int64_t stride_b, const float* beta, float* c, int ldc, int64_t stride_c,           \
              int batches) {                                                                      \
    return Multiply(dialect, handle, a_form, b_form, m, n, k, *alpha, {a, lda, stride_a},         \
                    {b, ldb, stride_b}, *beta, {c, ldc, stride_c}, batches);                      \
  }                                                                                               \
  int gemm(Handle* handle, int a_form, int b_form, int m, int n, int k, const float* alpha,       \
           const float* a, int lda, const float* b, int ldb, const float* beta, float* c,         \
           int ldc) {                                                                             \
    return batched(handle, a_form, b_form, m, n, k, alpha, a, lda, 0, b, ldb, 0, beta, c, ldc, 0, \
                   1);                                                                            \
  }
// NOLINTEND(bugprone-macro-parentheses)

extern "C" {

DEFINE_BLAS(kCublas, cublasCreate_v2, cublasDestroy_v2, cublasSetStream_v2, cublasSetWorkspace_v2,
            cublasSetMathMode, cublasSgemm_v2, cublasSgemmStridedBatched)
DEFINE_BLAS(kRocblas, rocblas_create_handle, rocblas_destroy_handle, rocblas_set_stream,
            rocblas_set_workspace, rocblas_set_atomics_mode, rocblas_sgemm,
            rocblas_sgemm_strided_batched)

int cublasGemmStridedBatchedEx(Handle* handle, int a_form, int b_form, int m, int n, int k,
                               const float* alpha, const void* a, int a_type, int lda,
                               int64_t stride_a, const void* b, int b_type, int ldb,
                               int64_t stride_b, const float* beta, void* c, int c_type, int ldc,
                               int64_t stride_c, int batches, int sum_type, int algorithm) {
  if (const int status = CheckTypes(kCublas, {a_type, b_type, c_type, sum_type, algorithm}))
    return status;
  return Multiply(kCublas, handle, a_form, b_form, m, n, k, *alpha, {a, lda, stride_a, true},
                  {b, ldb, stride_b, true}, *beta, {c, ldc, stride_c}, batches);
}

int rocblas_gemm_strided_batched_ex(Handle* handle, int a_form, int b_form, int m, int n, int k,
                                    const float* alpha, const void* a, int a_type, int lda,
                                    int64_t stride_a, const void* b, int b_type, int ldb,
                                    int64_t stride_b, const float* beta, const void* c, int c_type,
                                    int ldc, int64_t stride_c, void* d, int d_type, int ldd,
                                    int64_t stride_d, int batches, int sum_type, int algorithm,
                                    int32_t solution, uint32_t flags) {
  if (const int status = CheckTypes(kRocblas, {a_type, b_type, c_type, sum_type, algorithm}))
    return status;
  if (d != c || d_type != c_type || ldd != ldc || stride_d != stride_c || solution != 0 ||
      flags != 0)
    return kRocblas.invalid;
  return Multiply(kRocblas, handle, a_form, b_form, m, n, k, *alpha, {a, lda, stride_a, true},
                  {b, ldb, stride_b, true}, *beta, {d, ldd, stride_d}, batches);
}

const char* cublasGetStatusName(int status) {
  switch (status) {
    case 1:
      return "CUBLAS_STATUS_NOT_INITIALIZED";
    case 3:
      return "CUBLAS_STATUS_ALLOC_FAILED";
    case 7:
      return "CUBLAS_STATUS_INVALID_VALUE";
    case 8:
      return "CUBLAS_STATUS_ARCH_MISMATCH";
    case 15:
      return "CUBLAS_STATUS_NOT_SUPPORTED";
    default:
      return "CUBLAS_STATUS_EXECUTION_FAILED";
  }
}

const char* rocblas_status_to_string(int status) {
  switch (status) {
    case 2:
      return "rocblas_status_not_implemented";
    case 4:
      return "rocblas_status_invalid_size";
    case 5:
      return "rocblas_status_memory_error";
    case 15:
      return "rocblas_status_arch_mismatch";
    default:
      return "rocblas_status_internal_error";
  }
}

}  // extern "C"

}  // namespace trainshed::host_gpu
