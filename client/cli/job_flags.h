// The flags that `run` and `submit` share, and the job that they ask for.
#pragma once

#include <array>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "absl/status/statusor.h"
#include "base/file.h"
#include "base/units.h"
#include "trainshed/v1/spec.pb.h"

namespace trainshed {

// The values of --device.
inline constexpr auto kDeviceWords = std::to_array<std::pair<const char*, v1::DeviceKind>>({
    {"auto", v1::DEVICE_KIND_UNSPECIFIED},
    {"cpu", v1::DEVICE_KIND_HOST},
    {"cuda", v1::DEVICE_KIND_CUDA},
    {"hip", v1::DEVICE_KIND_HIP},
    {"rocm", v1::DEVICE_KIND_HIP},
});

// How the server is reached. Across a network, the caller's files and variables mean nothing to it.
enum class Reach { kSocket, kNetwork };

struct JobRequest {
  v1::JobSpec spec;
  Reach reach = Reach::kSocket;
  // The caller's folder is to be uploaded, and `spec.upload` set.
  bool upload = false;
  bool in_place = false;
  std::string idempotency_key;
  // As given. They enter `spec` once --device is known too.
  std::optional<int> gpus;
  std::optional<Bytes> gpu_memory;
};

struct JobFlag {
  std::string_view name;
  // What the help calls its value. Empty for a flag that takes none.
  std::string_view value_name;
  std::string_view help;
  absl::Status (*apply)(std::string_view value, JobRequest& request);
};

std::span<const JobFlag> JobFlags();

// A flag as the user gave it.
struct JobFlagValue {
  const JobFlag* flag;
  std::string value;
};

struct TerminalSize {
  int columns = 0;
  int lines = 0;
};

// The job that `flags` and `command` ask for, on a socket with this process's folder, environment
// and umask. A later flag overrides an earlier one. `terminal` is where the output will be shown,
// if not zero.
absl::StatusOr<JobRequest> MakeJobRequest(const std::vector<JobFlagValue>& flags,
                                          const std::vector<std::string>& command,
                                          TerminalSize terminal = {}, Reach reach = Reach::kSocket);

// The same for `resume`: only what the flags say is set, and the command may be empty.
absl::StatusOr<JobRequest> MakeJobChanges(const std::vector<JobFlagValue>& flags,
                                          const std::vector<std::string>& command, Reach reach);

absl::StatusOr<Path> CurrentFolder();
// Links are left as they are: a virtual environment's Python is one, and works only by that name.
absl::StatusOr<std::string> AbsolutePath(std::string_view text);

}  // namespace trainshed
