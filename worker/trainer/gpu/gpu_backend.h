// The trainer's backend for any GPU that has a plug-in.
#pragma once

#include <functional>
#include <memory>

#include "worker/trainer/backend/backend.h"
#include "worker/trainer/gpu/launch/limits.h"
#include "worker/trainer/gpu/plugin_loader.h"

namespace trainshed::trainer::gpu {

using Vetting = std::function<absl::Status(Plugin&)>;

// Needs neither the plug-in nor a GPU until Allocate, which opens both and then asks `vet`, if
// given, whether to go on. Its errors are those of Plugin, and Unavailable if the host has too
// little memory to pin.
std::unique_ptr<Backend> MakeBackend(Vendor vendor, const Limits& limits = {}, Vetting vet = {});

}  // namespace trainshed::trainer::gpu
