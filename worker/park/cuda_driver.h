// Calls NVIDIA's driver, which is loaded only if the machine has it.
#pragma once

#include <cuda.h>

#include "absl/status/statusor.h"

namespace trainshed::park {

absl::StatusOr<void*> FindDriverFunction(const char* name);
// An error names the function and the driver's code.
absl::Status ToStatus(const char* name, CUresult result);

template <typename Function, typename... Arguments>
absl::Status CallDriver(const char* name, Arguments... arguments) {
  const absl::StatusOr<void*> function = FindDriverFunction(name);
  if (!function.ok()) return function.status();
  return ToStatus(name, reinterpret_cast<Function*>(*function)(arguments...));
}

}  // namespace trainshed::park

#define CUDA(function, ...) \
  ::trainshed::park::CallDriver<decltype(function)>(#function __VA_OPT__(, ) __VA_ARGS__)
