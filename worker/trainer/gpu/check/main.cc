// trainshed-trainer-check: what trainshed-gpu-check needs of the trainer, on a host without Keras.
#include <algorithm>
#include <cmath>
#include <cstdio>
#include <string_view>
#include <vector>

#include "absl/strings/numbers.h"
#include "base/status_macros.h"
#include "worker/trainer/backend/random_math.h"
#include "worker/trainer/cpu/cpu_backend.h"
#include "worker/trainer/files/keras_file.h"
#include "worker/trainer/gpu/check/parity.h"
#include "worker/trainer/gpu/gpu_backend.h"
#include "worker/trainer/model/keras_config.h"

namespace trainshed::trainer::gpu {
namespace {

constexpr const char* kUsage =
    "usage: trainshed-trainer-check parity cuda|hip ROUNDS\n"
    "         compares every operation on the first GPU with the CPU\n"
    "       trainshed-trainer-check randomize IN.keras OUT.keras\n"
    "         gives random weights to the model that IN describes";

absl::Status Parity(Vendor vendor, int rounds) {
  ASSIGN_OR_RETURN(const Plugin plugin, Plugin::Open(vendor));
  struct Pass {
    Limits limits;
    Thoroughness thoroughness;
  };
  int trials = 0;
  // Small cases, then the same in many tiles and few blocks, then large ones.
  for (const auto& [limits, thoroughness] :
       {Pass{{}, {.rounds = rounds}}, Pass{{.tile_floats = 2048, .blocks = 3}, {.rounds = rounds}},
        Pass{{}, {.first_round = rounds, .rounds = (rounds + 3) / 4, .size = 8}}}) {
    ASSIGN_OR_RETURN(const int more,
                     CheckParity(*MakeBackend(vendor, limits), *MakeCpuBackend(), thoroughness));
    trials += more;
  }
  std::printf("%d trials matched the CPU on: %s%s\n", trials, plugin.identity().name,
              plugin.identity().has_bfloat16 ? "" : ", which has no bfloat16");
  return absl::OkStatus();
}

absl::Status Randomize(const char* from, const char* to) {
  ASSIGN_OR_RETURN(const KerasFile file, KerasFile::Open(from, from));
  ASSIGN_OR_RETURN(const Model model, ReadKerasConfig(file.config()));
  std::vector<SavedVariable> weights;
  for (const Variable& variable : model.variables) {
    if (!variable.of_optimizer()) weights.push_back({variable.path, variable.shape});
  }
  const auto draw = [&](size_t variable, int64_t first, std::span<float> values) {
    const Shape& shape = weights[variable].shape;
    const int64_t fan_in = shape.empty() ? 1 : ElementCount(shape) / shape.back();
    const float reach = std::clamp(1 / std::sqrt(static_cast<float>(fan_in)), 0.01f, 0.2f);
    for (float& value : values) {
      value =
          Drawn({.low = -reach, .high = reach}, Mix64(variable), static_cast<uint32_t>(first++));
    }
    return absl::OkStatus();
  };
  OptimizerCounters counters;
  if (!model.optimizer.scheduled) counters.learning_rate = model.optimizer.learning_rate;
  return file.Save(to, counters, weights, draw, "");
}

absl::Status Run(int argc, char** argv) {
  const std::string_view command = argc == 4 ? argv[1] : "";
  if (command == "randomize") return Randomize(argv[2], argv[3]);
  int rounds = 0;
  if (command == "parity" && absl::SimpleAtoi(argv[3], &rounds) && rounds > 0 && rounds <= 100000) {
    if (const std::optional<Vendor> vendor = VendorNamed(argv[2])) return Parity(*vendor, rounds);
  }
  return absl::InvalidArgumentError(kUsage);
}

}  // namespace
}  // namespace trainshed::trainer::gpu

int main(int argc, char** argv) {
  const absl::Status status = trainshed::trainer::gpu::Run(argc, argv);
  if (!status.ok()) std::fprintf(stderr, "%s\n", std::string(status.message()).c_str());
  return status.ok() ? 0 : 1;
}
