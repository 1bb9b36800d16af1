#include "worker/park/cuda_driver.h"

#include <dlfcn.h>

#include "absl/strings/str_cat.h"

namespace trainshed::park {

absl::StatusOr<void*> FindDriverFunction(const char* name) {
  static void* const library = dlopen("libcuda.so.1", RTLD_NOW);
  if (library == nullptr) return absl::NotFoundError("libcuda.so.1 cannot be loaded");
  void* function = dlsym(library, name);
  if (function != nullptr) return function;
  return absl::UnimplementedError(absl::StrCat("the driver lacks ", name));
}

absl::Status ToStatus(const char* name, CUresult result) {
  if (result == CUDA_SUCCESS) return absl::OkStatus();
  const char* code = nullptr;
  if (const absl::StatusOr<void*> describe = FindDriverFunction("cuGetErrorName"); describe.ok()) {
    reinterpret_cast<decltype(cuGetErrorName)*>(*describe)(result, &code);
  }
  return absl::InternalError(
      absl::StrCat(name, " failed with ", code == nullptr ? absl::StrCat(result) : code));
}

}  // namespace trainshed::park
