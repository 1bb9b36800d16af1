// Finds and loads a GPU plug-in, and words its errors.
#pragma once

#include <memory>
#include <optional>
#include <string>
#include <string_view>

#include "absl/status/statusor.h"
#include "base/file.h"
#include "worker/trainer/gpu/abi.h"

namespace trainshed::trainer::gpu {

enum class Vendor { kCuda, kHip };

// "cuda" or "hip".
std::string_view NameOf(Vendor vendor);
std::optional<Vendor> VendorNamed(std::string_view name);

// Where the plug-in is if it is installed: in TRAINSHED_PLUGINS, or else in lib/trainshed beside
// the running program's folder.
Path PluginPath(Vendor vendor);

// A plug-in that has opened its GPU. It is never unloaded, as the runtimes do not survive that.
//
// Errors say what a job should be told. ResourceExhausted: the GPU is full. Unimplemented: there is
// no code for it. FailedPrecondition: there is no GPU, driver or library that suits. Internal: it
// faulted.
class Plugin {
 public:
  static absl::StatusOr<Plugin> Open(Vendor vendor);

  Vendor vendor() const { return vendor_; }
  const GpuIdentity& identity() const { return identity_; }
  const GpuApi& api() const { return *api_; }

  // For a GPU that should have it, but on which it does not work.
  void ForgoBfloat16() { identity_.has_bfloat16 = 0; }

  // Takes the result of this thread's last call.
  absl::Status Check(GpuResult result) const {
    return result == kGpuOk ? absl::OkStatus() : Failure(result);
  }

 private:
  Plugin(Vendor vendor, const GpuApi* api) : vendor_(vendor), api_(api) {}

  absl::Status Failure(GpuResult result) const;

  Vendor vendor_;
  const GpuApi* api_;
  GpuIdentity identity_{};
};

// Owns what a plug-in made, given the function that destroys it. A failure to destroy is dropped:
// it only repeats a fault that an earlier call reported, or that no longer matters.
template <class Object>
using Owned = std::unique_ptr<Object, GpuResult (*)(Object*)>;

}  // namespace trainshed::trainer::gpu
