#include "worker/guard/preload/devices.h"

#include <unistd.h>

#include <algorithm>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <string_view>

#include "worker/guard/preload/seat.h"
#include "worker/guard/preload/visible.h"

namespace trainshed::guard {
namespace {

char Lower(char letter) {
  return letter >= 'A' && letter <= 'Z' ? static_cast<char>(letter - 'A' + 'a') : letter;
}

bool HasUuid(std::string_view id, const char* uuid) {
  if (!id.starts_with("GPU-") && !id.starts_with("MIG-")) return false;
  id.remove_prefix(4);
  for (const char letter : id) {
    if (letter != '-' && Lower(letter) != Lower(*uuid++)) return false;
  }
  return *uuid == '\0';
}

std::string_view IdOf(int gpu) {
  const char* id = JobTally()->gpus[gpu].id;
  return {id, strnlen(id, kMaxIdLength)};
}

}  // namespace

int Devices::GpuOf(int device) {
  const bool fits = device >= 0 && device < kRemembered;
  if (fits && known_[device]) return gpus_[device];
  const std::optional<int> gpu = Identify(device);
  if (gpu && fits) {
    gpus_[device] = *gpu;
    known_[device] = true;
  }
  return gpu.value_or(kUncounted);
}

std::optional<int> Devices::Identify(int device) const {
  Uuid uuid = {};
  if (!read_uuid_(device, uuid)) return std::nullopt;
  for (int gpu = 0; gpu < std::min<int64_t>(JobTally()->gpu_count, kMaxGpus); ++gpu) {
    if (HasUuid(IdOf(gpu), uuid)) return gpu;
  }
  // Some AMD cards have no UUID, and in a pod none is known, so those go by their numbers.
  const std::optional<GpuChoice> choice = ChooseGpus(std::getenv(variable_));
  if (!choice || device >= choice->count) return kForeign;
  const int gpu = choice->gpus[device];
  return IdOf(gpu) == "GPU-XX" || !IdOf(gpu).starts_with("GPU-") ? gpu : kForeign;
}

void ExplainForeignGpu() {
  static constinit std::atomic<bool> said = false;
  if (said.exchange(true)) return;
  dprintf(STDERR_FILENO,
          "trainshed: memory is refused on a GPU that was not given to this job; in "
          "CUDA_VISIBLE_DEVICES and HIP_VISIBLE_DEVICES, name the job's GPUs by number, from 0\n");
}

}  // namespace trainshed::guard
