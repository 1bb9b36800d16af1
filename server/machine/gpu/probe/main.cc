// trainshed-gpu-probe VENDOR SYSFS [KEY] calls a GPU driver for the server, which could not survive
// a call that hangs or crashes. Its standard input is a socket, on which it answers each byte with
// a reading of the GPU that KEY names, or without a key with a listing.

#include <poll.h>
#include <sys/prctl.h>
#include <unistd.h>

#include <csignal>
#include <cstdio>
#include <functional>

#include "base/status_macros.h"
#include "server/machine/gpu/probe/device.h"
#include "server/machine/gpu/probe/reader.h"

namespace trainshed::server {
namespace {

// Also covers a server that died before the request to die with it.
bool FollowServer() {
  prctl(PR_SET_PDEATHSIG, SIGKILL);
  pollfd server{.fd = STDIN_FILENO};
  return poll(&server, 1, 0) == 0;
}

void Serve(const std::function<absl::StatusOr<ProbeReport>()>& answer) {
  for (char question = 0; read(STDIN_FILENO, &question, 1) == 1;) {
    absl::StatusOr<ProbeReport> report = answer();
    if (!report.ok()) report = ProbeReport{.error = std::string(report.status().message())};
    if (!WriteAll(STDIN_FILENO, EncodeReport(*report)).ok()) return;
  }
}

int Main(const std::vector<std::string>& arguments) {
  const bool amd = !arguments.empty() && arguments[0] == VendorWord(GpuVendor::kAmd);
  if (arguments.size() < 2 || arguments.size() > 3 ||
      (!amd && arguments[0] != VendorWord(GpuVendor::kNvidia))) {
    fputs("trainshed-server runs this program. To see the GPUs, run `trainshed devices`.\n",
          stderr);
    return 2;
  }
  if (!FollowServer()) return 0;
  CloseDescriptorsFrom(STDERR_FILENO + 1);
  const Path sysfs = arguments[1];
  if (arguments.size() == 2) {
    Serve([&] { return amd ? ListAmdGpus(sysfs) : ListNvidiaGpus(); });
    return 0;
  }
  std::optional<DeviceReader> reader;
  Serve([&]() -> absl::StatusOr<ProbeReport> {
    if (!reader) {
      ASSIGN_OR_RETURN(std::unique_ptr<Device> device,
                       amd ? OpenAmdGpu(sysfs, arguments[2]) : OpenNvidiaGpu(arguments[2]));
      reader.emplace(std::move(device));
    }
    return reader->Read();
  });
  return 0;
}

}  // namespace
}  // namespace trainshed::server

int main(int argc, char** argv) {
  // A driver's own clean-up is one more call that may hang.
  _exit(trainshed::server::Main({argv + 1, argv + argc}));
}
