// The C interface between the trainer and a GPU plug-in. A plug-in holds all that needs a vendor's
// toolkit: the compiled kernels, and the calls into the runtime and the BLAS library.
#pragma once

#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

// Changes with any change to this file. `abi_version` stays the table's first field.
enum { kGpuAbiVersion = 2 };

typedef enum {
  kGpuOk = 0,
  kGpuOutOfMemory = 1,
  // There is no GPU, or no driver or BLAS library that suits.
  kGpuNoDriver = 2,
  // There is no code for this GPU.
  kGpuNoKernel = 3,
  kGpuFailed = 4,
} GpuResult;

typedef struct GpuStream GpuStream;
typedef struct GpuEvent GpuEvent;
typedef struct GpuGraph GpuGraph;
typedef struct GpuBlas GpuBlas;

typedef struct {
  char name[256];
  char bus_id[32];
  // The newest runtime that the driver supports, in the vendor's numbering.
  int32_t driver_version;
  // With links followed, so that its name holds its whole version.
  char blas_file[4096];
  // Whether the GPU and that library multiply bfloat16.
  int32_t has_bfloat16;
} GpuIdentity;

// C = A B + beta C, column-major as in BLAS, for each of `batches` evenly spaced sets of matrices.
typedef struct {
  const void* a;
  const void* b;
  float* c;
  int64_t batch_stride_a, batch_stride_b, batch_stride_c;
  int32_t m, n, k;
  int32_t lda, ldb, ldc;
  int32_t transpose_a, transpose_b;
  int32_t batches;
  float beta;
  // A and B are bfloat16, and not float. Only if the GPU has_bfloat16.
  int32_t bfloat16;
} GpuGemm;

// A function that takes a stream only queues its work, so any later call may report that work's
// failure. The functions that free or destroy take what the matching function made.
typedef struct {
  uint32_t abi_version;
  // Equal only if both sides were built with the same release and the same list of kernels.
  uint64_t kernels_fingerprint;
  // What went wrong in this thread's last call that failed, with the vendor's name for the error.
  const char* (*last_error)(void);

  // Starts the runtime on the first GPU that the process may see.
  GpuResult (*open)(GpuIdentity* identity);
  GpuResult (*memory_info)(size_t* free_bytes, size_t* total_bytes);

  GpuResult (*allocate)(size_t bytes, void** memory);
  GpuResult (*free)(void* memory);
  GpuResult (*allocate_pinned)(size_t bytes, void** memory);
  GpuResult (*free_pinned)(void* memory);

  GpuResult (*create_stream)(GpuStream** stream);
  GpuResult (*destroy_stream)(GpuStream* stream);
  GpuResult (*finish_stream)(GpuStream* stream);

  GpuResult (*create_event)(GpuEvent** event);
  GpuResult (*destroy_event)(GpuEvent* event);
  GpuResult (*record_event)(GpuStream* stream, GpuEvent* event);
  // Waiting for an event that was never recorded returns at once.
  GpuResult (*stream_waits_for)(GpuStream* stream, GpuEvent* event);
  GpuResult (*host_waits_for)(GpuEvent* event);

  GpuResult (*upload)(GpuStream* stream, void* device, const void* host, size_t bytes);
  GpuResult (*download)(GpuStream* stream, void* host, const void* device, size_t bytes);
  GpuResult (*zero)(GpuStream* stream, void* device, size_t bytes);
  // `kernel` is a place in the list of kernels, and `argument` is copied before the call returns.
  GpuResult (*launch)(GpuStream* stream, uint32_t kernel, uint32_t blocks, const void* argument);

  // Sums are in float32, and the same each time.
  GpuResult (*create_blas)(GpuStream* stream, void* workspace, size_t bytes, GpuBlas** blas);
  GpuResult (*destroy_blas)(GpuBlas* blas);
  GpuResult (*gemm)(GpuBlas* blas, const GpuGemm* product);

  // Between these two, the stream's work is not run but kept. The second must follow the first,
  // even after a failure.
  GpuResult (*begin_graph)(GpuStream* stream);
  GpuResult (*end_graph)(GpuStream* stream, GpuGraph** graph);
  GpuResult (*launch_graph)(GpuStream* stream, GpuGraph* graph);
  GpuResult (*destroy_graph)(GpuGraph* graph);
} GpuApi;

// The one function that a plug-in exports. It does not touch the GPU.
__attribute__((visibility("default"))) const GpuApi* TrainshedGpuApi(void);

#ifdef __cplusplus
}
#endif
