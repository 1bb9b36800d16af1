#include "worker/gpu/gpu_environment.h"

#include <algorithm>

#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "base/home.h"
#include "worker/guard/tally.h"
#include "worker/process/preload.h"

namespace trainshed::worker {
namespace {

using Environment = std::map<std::string, std::string>;

// GKE mounts NVIDIA's driver here, and leaves it to the image to look.
constexpr char kMountedDriver[] = "/usr/local/nvidia/lib64";

void ShowOnlyOwnGpus(const v1::ClaimAttemptResponse& claim_response, Environment& environment) {
  // Numbers and not IDs, since DeepSpeed and vLLM convert them.
  const std::string numbers = absl::StrJoin(
      claim_response.gpus(), ",",
      [](std::string* text, const v1::GpuGrant& gpu) { absl::StrAppend(text, gpu.number()); });
  const v1::DeviceKind kind =
      numbers.empty() ? v1::DEVICE_KIND_HOST : claim_response.gpus(0).kind();
  // These filter beneath HIP's own variable, and could hide the very GPU that it names.
  environment.erase("ROCR_VISIBLE_DEVICES");
  environment.erase("GPU_DEVICE_ORDINAL");
  // Some programs for ROCm want the two to agree. The guard hides NVIDIA's GPUs from those.
  environment["CUDA_VISIBLE_DEVICES"] = numbers;
  environment["HIP_VISIBLE_DEVICES"] = kind == v1::DEVICE_KIND_HIP ? numbers : "";
  if (kind == v1::DEVICE_KIND_CUDA) environment["CUDA_DEVICE_ORDER"] = "PCI_BUS_ID";
  const char* device = kind == v1::DEVICE_KIND_CUDA  ? "cuda"
                       : kind == v1::DEVICE_KIND_HIP ? "hip"
                                                     : "cpu";
  environment["TRAINSHED_DEVICE"] = device;
  environment["TRAINSHED_DEVICE_BUDGET_BYTES"] =
      absl::StrCat(numbers.empty() ? 0 : claim_response.orders().gpus(0).budget_bytes());
  environment.erase(guard::kGpusVariable);
  if (!numbers.empty()) environment[guard::kGpusVariable] = absl::StrCat(device, ":", numbers);
}

// What a framework takes beyond its need would be learned as its peak, and kept from other jobs.
// Each of these has one name, so a script that sets it has the last word.
void TameFrameworks(const v1::ClaimAttemptResponse& claim_response, Environment& environment) {
  environment.try_emplace("TF_FORCE_GPU_ALLOW_GROWTH", "true");
  environment.try_emplace("XLA_PYTHON_CLIENT_PREALLOCATE", "false");
  // TensorFlow leaves up to 1.8 GiB of what is free to its libraries, which is most of a small cap.
  // A learned budget has their memory in it already, and only this much to spare.
  const Bytes reserve = claim_response.gpus(0).learned()
                            ? MiB(64)
                            : std::min(claim_response.orders().gpus(0).room_bytes() / 8, GiB(1));
  environment.try_emplace("TF_DEVICE_MIN_SYS_MEMORY_IN_MB",
                          absl::StrCat(std::max<Bytes>(1, reserve / MiB(1))));
}

}  // namespace

absl::Status AddGpuVariables(const v1::ClaimAttemptResponse& claim_response, const Path& tally,
                             Environment& environment) {
  ShowOnlyOwnGpus(claim_response, environment);
  if (claim_response.gpus().empty()) return absl::OkStatus();
  TameFrameworks(claim_response, environment);
  environment[GuardTally::kVariable] = tally.native();
  if (claim_response.placed_elsewhere() && Exists(kMountedDriver)) {
    std::string& folders = environment["LD_LIBRARY_PATH"];
    if (!absl::StrContains(folders, kMountedDriver)) {
      absl::StrAppend(&folders, folders.empty() ? "" : ":", kMountedDriver);
    }
  }
  return Preload(kGuardLibraryName, environment);
}

}  // namespace trainshed::worker
