// Keeps a job from training on a GPU that gives wrong answers.
#pragma once

#include "absl/status/status.h"
#include "worker/trainer/gpu/plugin_loader.h"

namespace trainshed::trainer::gpu {

// Runs every kernel against the CPU backend, unless this GPU has passed before with the same driver
// and the same plug-in. Passes are kept in the user's cache folder, and failures are not. A GPU
// that passes only without bfloat16 forgoes it.
//
// A GPU that is full or lacks a driver fails as Plugin says. Any other failure is Unimplemented,
// since the same kernels would fail again.
absl::Status CheckOnFirstUse(Plugin& plugin);

}  // namespace trainshed::trainer::gpu
