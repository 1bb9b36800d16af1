// Keeps a process on its job's GPUs, whichever numbers it puts in CUDA_VISIBLE_DEVICES or
// HIP_VISIBLE_DEVICES. A script that says 0 means its first GPU, and not the machine's.
#pragma once

#include <optional>

#include "worker/guard/layout.h"

namespace trainshed::guard {

inline constexpr char kCudaVariable[] = "CUDA_VISIBLE_DEVICES";
inline constexpr char kHipVariable[] = "HIP_VISIBLE_DEVICES";

// Some of the job's GPUs, as indices in its tally.
struct GpuChoice {
  int gpus[kMaxGpus] = {};
  int count = 0;
};

// What a list means in this job; a null one means all its GPUs. Nothing if the list does not begin
// with a number, or the job's GPUs are not known.
std::optional<GpuChoice> ChooseGpus(const char* list);

// While it lives, CUDA_VISIBLE_DEVICES names by UUID the GPUs that it meant. NVIDIA's driver reads
// the variable once, in cuInit, so the program never sees the change. Needs a tally.
class CudaGpusByUuid {
 public:
  CudaGpusByUuid();
  CudaGpusByUuid(const CudaGpusByUuid&) = delete;
  CudaGpusByUuid& operator=(const CudaGpusByUuid&) = delete;
  ~CudaGpusByUuid();

 private:
  bool changed_ = false;
  // Null if the variable was not set.
  char* before_ = nullptr;
};

}  // namespace trainshed::guard
