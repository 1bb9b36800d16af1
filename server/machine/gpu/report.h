// What trainshed-gpu-probe tells the server.
#pragma once

#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "server/machine/gpu/sample.h"

namespace trainshed::server {

inline constexpr std::string_view kProbeProgram = "trainshed-gpu-probe";

// The probe's first argument.
constexpr std::string_view VendorWord(GpuVendor vendor) {
  return vendor == GpuVendor::kAmd ? "amd" : "nvidia";
}

struct ProbeReport {
  // What went wrong. The probe that says so is of no more use.
  std::string error;

  // From a listing: how the GPUs are read, and for each the key that a probe opens it by.
  std::string method;
  std::vector<std::string> keys;

  // From a reading. Its vendor and time are left to the server.
  GpuSample sample;
  // Of an NVIDIA GPU: its PCI domain, bus and device, as one number that sorts as they do.
  int64_t pci_address = 0;
  // A fault since the last reading, of the GPU rather than of a program on it.
  std::string fault;
  // Why faults cannot be seen, or empty if they can.
  std::string blind_to_faults;
  // Why this reading is not itemized.
  std::string gap;
};

// Lines of "name value", and an empty line. Readers skip names they do not know, since an upgrade
// may give a running server a newer probe.
std::string EncodeReport(const ProbeReport& report);

// Takes one report from the front of `received`, if all of it is there.
std::optional<ProbeReport> TakeReport(std::string& received);

}  // namespace trainshed::server
