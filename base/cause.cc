#include "base/cause.h"

namespace trainshed {

std::string_view CauseName(Cause cause) {
  switch (cause) {
    case Cause::kNone:
      return "none";
    case Cause::kHostOom:
      return "host_oom";
    case Cause::kDeviceOom:
      return "device_oom";
    case Cause::kNativeCrash:
      return "native_crash";
    case Cause::kHang:
      return "hang";
    case Cause::kCollectiveFailure:
      return "collective_failure";
    case Cause::kKilled:
      return "killed";
    case Cause::kDeviceFault:
      return "device_fault";
    case Cause::kKernelUnavailable:
      return "kernel_unavailable";
    case Cause::kDevicePlacement:
      return "device_placement";
    case Cause::kDriverMismatch:
      return "driver_mismatch";
    case Cause::kUserError:
      return "user_error";
    case Cause::kMissingDependency:
      return "missing_dependency";
    case Cause::kDiskFull:
      return "disk_full";
    case Cause::kShmExhausted:
      return "shm_exhausted";
    case Cause::kTimeout:
      return "timeout";
    case Cause::kWorkerLost:
      return "worker_lost";
    case Cause::kCancelled:
      return "cancelled";
    case Cause::kTransientIo:
      return "transient_io";
    case Cause::kPreempted:
      return "preempted";
  }
  return "unknown";
}

}  // namespace trainshed
