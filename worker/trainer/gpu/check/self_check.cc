#include "worker/trainer/gpu/check/self_check.h"

#include <cstdlib>
#include <optional>
#include <string>

#include "absl/strings/str_cat.h"
#include "base/digest.h"
#include "base/file.h"
#include "worker/trainer/cpu/cpu_backend.h"
#include "worker/trainer/gpu/check/parity.h"
#include "worker/trainer/gpu/gpu_backend.h"

namespace trainshed::trainer::gpu {
namespace {

std::optional<Path> CacheFolder() {
  const char* cache = std::getenv("XDG_CACHE_HOME");
  if (cache != nullptr && *cache == '/') return Path(cache) / "trainshed/gpu-checks";
  const char* home = std::getenv("HOME");
  if (home != nullptr && *home == '/') return Path(home) / ".cache/trainshed/gpu-checks";
  return std::nullopt;
}

// All that a pass holds for. The runtime's own number misses a driver's small releases.
std::string Describe(const Plugin& plugin) {
  const GpuIdentity& gpu = plugin.identity();
  const char* module = plugin.vendor() == Vendor::kCuda ? "/sys/module/nvidia/version"
                                                        : "/proc/sys/kernel/osrelease";
  return absl::StrCat("GPU ", gpu.name, " at ", gpu.bus_id, "\ndriver ", gpu.driver_version, " ",
                      ReadFile(module).value_or("\n"), "BLAS ", gpu.blas_file, "\nplug-in ",
                      Digest(ReadFile(PluginPath(plugin.vendor())).value_or("")), "\n");
}

absl::Status CompareWithCpu(const Plugin& plugin) {
  const Limits limits{.bfloat16 = plugin.identity().has_bfloat16 != 0};
  return CheckParity(*MakeBackend(plugin.vendor(), limits), *MakeCpuBackend(/*threads=*/1), {})
      .status();
}

// The GPU is full, or could not be opened.
bool IsNoVerdict(const absl::Status& status) {
  return absl::IsResourceExhausted(status) || absl::IsFailedPrecondition(status);
}

}  // namespace

absl::Status CheckOnFirstUse(Plugin& plugin) {
  const std::string description = Describe(plugin);
  const std::optional<Path> folder = CacheFolder();
  const std::string passed = Digest(description), passed_in_float32 = passed + "-float32";
  if (folder && Exists(*folder / passed)) return absl::OkStatus();
  if (folder && Exists(*folder / passed_in_float32)) {
    plugin.ForgoBfloat16();
    return absl::OkStatus();
  }

  absl::Status status = CompareWithCpu(plugin);
  // A library that refuses bfloat16, or gets it wrong, must not cost jobs the GPU.
  if (!status.ok() && !IsNoVerdict(status) && plugin.identity().has_bfloat16 != 0) {
    plugin.ForgoBfloat16();
    if (const absl::Status plain = CompareWithCpu(plugin); plain.ok() || IsNoVerdict(plain))
      status = plain;
  }
  if (IsNoVerdict(status)) return status;
  if (!status.ok()) {
    return absl::UnimplementedError(
        absl::StrCat("the GPU (", plugin.identity().name,
                     ") failed its self-check against the CPU: ", status.message()));
  }
  const std::string& name = plugin.identity().has_bfloat16 != 0 ? passed : passed_in_float32;
  // Without a cache, the check only runs again.
  if (folder && MakeFolders(*folder).ok()) WriteFile(*folder / name, description).IgnoreError();
  return absl::OkStatus();
}

}  // namespace trainshed::trainer::gpu
