#pragma once

#include <string_view>

namespace trainshed {

// Why an attempt ended. The numbers are those of trainshed.v1.Cause.
enum class Cause {
  kNone = 1,
  kHostOom,
  kDeviceOom,
  kNativeCrash,
  kHang,
  kCollectiveFailure,
  kKilled,
  kDeviceFault,
  kKernelUnavailable,
  kDevicePlacement,
  kDriverMismatch,
  kUserError,
  kMissingDependency,
  kDiskFull,
  kShmExhausted,
  kTimeout,
  kWorkerLost,
  kCancelled,
  kTransientIo,
  kPreempted,
};

// The word that users see, such as "host_oom".
std::string_view CauseName(Cause cause);

}  // namespace trainshed
