// The built-in trainer names the cause of its own failure, in its last line.
#include <array>

#include "worker/diagnosis/rules.h"

namespace trainshed::worker {
namespace {

using enum Cause;
using enum Rank;

constexpr std::string_view kStopped = "The trainer stopped: {reason}";

// The line may quote the names of users' files and layers, so these outrank every other rule.
constexpr auto kTrainerRules = std::to_array<Rule>({
    {kUserError, kRoot, R"(^trainshed-trainer: user_error: (?<reason>the .*loss .* NaN or .+))",
     kStopped,
     "Look for NaN or very large values in the data, scale the inputs, lower the learning rate, or "
     "clip the gradients."},
    {kUserError, kRoot, R"(^trainshed-trainer: user_error: (?<reason>.+))", kStopped,
     "Fix the model, the data or the flags: running it again would fail in the same way."},
    {kUserError, kRoot, R"(^trainshed-trainer: unsupported: (?<reason>.+))", kStopped,
     "Change the model, or train it with Keras itself, as trainshed.fit does in Python."},
    {kDiskFull, kRoot, R"(^trainshed-trainer: disk_full: (?<reason>.+))", kStopped,
     "Free some space, or name another disk with --checkpoint-dir, where working copies go too."},
    {kHostOom, kRoot, R"(^trainshed-trainer: host_oom: (?<reason>.+))", kStopped,
     "Raise --memory, or leave it out so that the job gets what its plan needs."},
    {kDeviceOom, kRoot, R"(^trainshed-trainer: device_oom: (?<reason>.+))", kStopped,
     "Raise --gpu-memory or leave it out, and check what else holds the GPU."},
    {kKernelUnavailable, kRoot, R"(^trainshed-trainer: kernel_unavailable: (?<reason>.+))",
     kStopped, "Build the plug-in for this GPU, or train on the CPU with --device cpu."},
    {kDriverMismatch, kRoot, R"(^trainshed-trainer: driver_mismatch: (?<reason>.+))", kStopped,
     "Upgrade the driver or rebuild the plug-in, or train on the CPU with --device cpu."},
    {kMissingDependency, kRoot, R"(^trainshed-trainer: missing_dependency: (?<reason>.+))",
     kStopped},
    {kDeviceFault, kRoot, R"(^trainshed-trainer: device_fault: (?<reason>.+))", kStopped},
    {kNativeCrash, kRoot, R"(^trainshed-trainer: native_crash: (?<reason>.+))", kStopped,
     "This is a fault in Trainshed itself. Until it is fixed, Keras can train the model."},
});

}  // namespace

std::span<const Rule> TrainerRules() { return kTrainerRules; }

}  // namespace trainshed::worker
