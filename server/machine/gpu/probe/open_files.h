// What the files that processes hold open say of their use of GPUs. `proc` is where /proc is.
#pragma once

#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "base/file.h"
#include "server/machine/gpu/probe/device.h"

namespace trainshed::server {

// Whether the process has a device file of that name open. Nothing if we may not look.
std::optional<bool> HasDeviceOpen(const Path& proc, pid_t pid, std::string_view name);

// An open DRM device, as every program that draws has.
struct DrmClient {
  pid_t pid = 0;
  Path fdinfo;
};

// The clients of the GPU at a PCI address, each once however many descriptors share it. Processes
// that compute are left to KFD. It looks at every descriptor that we may see, so it is slow.
std::vector<DrmClient> FindDrmClients(const Path& proc, std::string_view pci_address);

// The processes whose clients now hold video memory.
std::vector<ListedProcess> MeasureDrmClients(const std::vector<DrmClient>& clients);

}  // namespace trainshed::server
