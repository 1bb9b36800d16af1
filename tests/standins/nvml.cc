// The stand-in libnvidia-ml.

#define NVML_NO_UNVERSIONED_FUNC_DEFS
#include <nvml.h>
#include <sys/resource.h>
#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <csignal>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <map>
#include <string_view>
#include <utility>

#include "tests/standins/ledger.h"

#define RETURN_IF_FAILED(call)                                                        \
  do {                                                                                \
    if (const nvmlReturn_t failure = (call); failure != NVML_SUCCESS) return failure; \
  } while (false)

struct nvmlDevice_st {
  int card;
};

struct nvmlEventSet_st {
  // How many of each card's Xids have been delivered.
  std::map<nvmlDevice_t, int64_t> delivered;
};

namespace trainshed::standins {
namespace {

std::atomic<int> initializations = 0;
std::array<nvmlDevice_st, Ledger::kMaxCards> handles = {{{0}, {1}, {2}, {3}, {4}, {5}, {6}, {7}}};

Ledger& TheLedger() { return *Ledger::OfThisProcess(); }
Settings SettingsOf(nvmlDevice_t device) { return TheLedger().SettingsOf(device->card); }

[[noreturn]] void Hang() {
  while (true) pause();
}

// Fails in the way that the test has asked for.
nvmlReturn_t Enter(nvmlDevice_t device) {
  if (initializations == 0) return NVML_ERROR_UNINITIALIZED;
  if (device == nullptr) return NVML_ERROR_INVALID_ARGUMENT;
  const Failure failure = SettingsOf(device).failure;
  if (failure == kHang) Hang();
  if (failure == kCrash) {
    const rlimit no_core{};
    setrlimit(RLIMIT_CORE, &no_core);
    signal(SIGSEGV, SIG_DFL);
    raise(SIGSEGV);
  }
  if (failure == kLost) return NVML_ERROR_GPU_IS_LOST;
  return failure == kError ? NVML_ERROR_UNKNOWN : NVML_SUCCESS;
}

nvmlReturn_t CopyText(const char* text, char* buffer, unsigned size) {
  return snprintf(buffer, size, "%s", text) < static_cast<int>(size) ? NVML_SUCCESS
                                                                     : NVML_ERROR_INSUFFICIENT_SIZE;
}

nvmlReturn_t ListProcesses(nvmlDevice_t device, Role role, unsigned* count, void* records,
                           size_t record_size) {
  RETURN_IF_FAILED(Enter(device));
  const Settings settings = SettingsOf(device);
  if (settings.mig) return NVML_ERROR_NO_PERMISSION;
  std::vector<Listed> listed = TheLedger().List(device->card);
  std::erase_if(listed, [&](const Listed& process) { return (process.roles & role) == 0; });
  const bool fits = listed.size() <= *count;
  *count = static_cast<unsigned>(listed.size());
  if (!fits) return NVML_ERROR_INSUFFICIENT_SIZE;
  if (settings.wide_records && record_size == sizeof(nvmlProcessInfo_v2_t)) record_size = 32;
  for (size_t i = 0; i < listed.size(); ++i) {
    const int64_t bytes = settings.sizes == kUnavailableSizes ? -1 : listed[i].bytes;
    const std::array<int64_t, 4> words = {listed[i].pid, bytes, -1, 0};
    memcpy(static_cast<char*>(records) + i * record_size, words.data(), record_size);
  }
  return NVML_SUCCESS;
}

}  // namespace

// NOLINTBEGIN(readability-inconsistent-declaration-parameter-name): the vendor's names are not
// ours.
extern "C" {

nvmlReturn_t nvmlInitWithFlags(unsigned /*flags*/) {
  if (Ledger::OfThisProcess() == nullptr) return NVML_ERROR_DRIVER_NOT_LOADED;
  for (const int card : TheLedger().CardsOf(kNvidia)) {
    const int64_t error = TheLedger().SettingsOf(card).init_error;
    if (error < 0) Hang();
    if (error > 0) return static_cast<nvmlReturn_t>(error);
  }
  // As on a host without persistence mode.
  if (const char* seconds = getenv("STANDIN_INIT_SECONDS")) {
    sleep(static_cast<unsigned>(strtoul(seconds, nullptr, 10)));
  }
  ++initializations;
  return NVML_SUCCESS;
}

nvmlReturn_t nvmlInit_v2() { return nvmlInitWithFlags(0); }
nvmlReturn_t nvmlInit() { return nvmlInitWithFlags(0); }

nvmlReturn_t nvmlShutdown() {
  if (initializations == 0) return NVML_ERROR_UNINITIALIZED;
  --initializations;
  return NVML_SUCCESS;
}

const char* nvmlErrorString(nvmlReturn_t code) {
  switch (code) {
    case NVML_ERROR_NOT_SUPPORTED:
      return "Not Supported";
    case NVML_ERROR_NO_PERMISSION:
      return "Insufficient Permissions";
    case NVML_ERROR_DRIVER_NOT_LOADED:
      return "Driver Not Loaded";
    case NVML_ERROR_GPU_IS_LOST:
      return "GPU is lost";
    case NVML_ERROR_LIB_RM_VERSION_MISMATCH:
      return "Driver/library version mismatch";
    default:
      return "Unknown Error";
  }
}

nvmlReturn_t nvmlSystemGetDriverVersion(char* version, unsigned size) {
  const std::vector<int> cards = TheLedger().CardsOf(kNvidia);
  const bool parks = !cards.empty() && TheLedger().SettingsOf(cards[0]).parking != kAbsent;
  return CopyText(parks ? "999.0-stand-in" : "0.0-stand-in", version, size);
}

nvmlReturn_t nvmlDeviceGetCount_v2(unsigned* count) {
  if (initializations == 0) return NVML_ERROR_UNINITIALIZED;
  *count = static_cast<unsigned>(TheLedger().CardsOf(kNvidia).size());
  return NVML_SUCCESS;
}

nvmlReturn_t nvmlDeviceGetHandleByIndex_v2(unsigned index, nvmlDevice_t* device) {
  if (initializations == 0) return NVML_ERROR_UNINITIALIZED;
  const std::vector<int> cards = TheLedger().CardsOf(kNvidia);
  if (index >= cards.size()) return NVML_ERROR_INVALID_ARGUMENT;
  *device = &handles[cards[index]];
  return Enter(*device);
}

nvmlReturn_t nvmlDeviceGetHandleByUUID(const char* uuid, nvmlDevice_t* device) {
  if (initializations == 0) return NVML_ERROR_UNINITIALIZED;
  for (const int card : TheLedger().CardsOf(kNvidia)) {
    if (std::string_view(uuid) != TheLedger().SettingsOf(card).id.data()) continue;
    *device = &handles[card];
    return Enter(*device);
  }
  return NVML_ERROR_NOT_FOUND;
}

nvmlReturn_t nvmlDeviceGetHandleByPciBusId_v2(const char* address, nvmlDevice_t* device) {
  if (initializations == 0) return NVML_ERROR_UNINITIALIZED;
  const char* bus = strchr(address, ':');
  for (const int card : TheLedger().CardsOf(kNvidia)) {
    if (bus == nullptr || strtol(bus + 1, nullptr, 16) != TheLedger().SettingsOf(card).pci_bus) {
      continue;
    }
    *device = &handles[card];
    return Enter(*device);
  }
  return NVML_ERROR_NOT_FOUND;
}

nvmlReturn_t nvmlDeviceGetPciInfo_v3(nvmlDevice_t device, nvmlPciInfo_t* pci) {
  RETURN_IF_FAILED(Enter(device));
  *pci = {.bus = static_cast<unsigned>(SettingsOf(device).pci_bus)};
  snprintf(pci->busId, sizeof pci->busId, "00000000:%02X:00.0", pci->bus);
  return NVML_SUCCESS;
}

// PyTorch wants these to be there. The cards have no NVLink.
nvmlReturn_t nvmlDeviceGetNvLinkRemoteDeviceType(nvmlDevice_t, unsigned,
                                                 nvmlIntNvLinkDeviceType_t*) {
  return NVML_ERROR_NOT_SUPPORTED;
}

nvmlReturn_t nvmlDeviceGetNvLinkRemotePciInfo_v2(nvmlDevice_t, unsigned, nvmlPciInfo_t*) {
  return NVML_ERROR_NOT_SUPPORTED;
}

nvmlReturn_t nvmlDeviceGetGpuFabricInfoV(nvmlDevice_t, nvmlGpuFabricInfoV_t* fabric) {
  fabric->state = NVML_GPU_FABRIC_STATE_NOT_SUPPORTED;
  return NVML_SUCCESS;
}

nvmlReturn_t nvmlSystemGetCudaDriverVersion_v2(int* version) {
  *version = 13'000;
  return NVML_SUCCESS;
}

nvmlReturn_t nvmlDeviceGetUUID(nvmlDevice_t device, char* uuid, unsigned size) {
  RETURN_IF_FAILED(Enter(device));
  return CopyText(SettingsOf(device).id.data(), uuid, size);
}

nvmlReturn_t nvmlDeviceGetName(nvmlDevice_t device, char* name, unsigned size) {
  RETURN_IF_FAILED(Enter(device));
  return CopyText(SettingsOf(device).model.data(), name, size);
}

// Here what the driver reserves counts as used.
nvmlReturn_t nvmlDeviceGetMemoryInfo(nvmlDevice_t device, nvmlMemory_t* memory) {
  RETURN_IF_FAILED(Enter(device));
  const Card card = TheLedger().Read(device->card);
  if (card.settings.integrated) return NVML_ERROR_NOT_SUPPORTED;
  if (card.settings.mig) return NVML_ERROR_NO_PERMISSION;
  memory->total = card.settings.total;
  memory->used = card.used + card.settings.reserved;
  memory->free = memory->total - memory->used;
  return NVML_SUCCESS;
}

nvmlReturn_t nvmlDeviceGetMemoryInfo_v2(nvmlDevice_t device, nvmlMemory_v2_t* memory) {
  nvmlMemory_t plain{};
  RETURN_IF_FAILED(nvmlDeviceGetMemoryInfo(device, &plain));
  const Settings settings = SettingsOf(device);
  if (settings.old_driver) return NVML_ERROR_FUNCTION_NOT_FOUND;
  if (memory->version != nvmlMemory_v2) return NVML_ERROR_ARGUMENT_VERSION_MISMATCH;
  memory->total = plain.total;
  memory->reserved = settings.reserved;
  memory->free = plain.free;
  memory->used = plain.used - settings.reserved;
  return NVML_SUCCESS;
}

nvmlReturn_t nvmlDeviceGetUtilizationRates(nvmlDevice_t device, nvmlUtilization_t* rates) {
  RETURN_IF_FAILED(Enter(device));
  if (SettingsOf(device).mig || SettingsOf(device).utilization < 0) return NVML_ERROR_NOT_SUPPORTED;
  *rates = {.gpu = static_cast<unsigned>(TheLedger().Utilization(device->card))};
  return NVML_SUCCESS;
}

nvmlReturn_t nvmlDeviceGetProcessUtilization(nvmlDevice_t device,
                                             nvmlProcessUtilizationSample_t* samples,
                                             unsigned* count, unsigned long long /*since*/) {
  RETURN_IF_FAILED(Enter(device));
  if (SettingsOf(device).old_driver) return NVML_ERROR_NOT_SUPPORTED;
  std::vector<Listed> busy = TheLedger().List(device->card);
  std::erase_if(busy, [](const Listed& process) { return !process.busy; });
  if (busy.empty()) return NVML_ERROR_NOT_FOUND;
  if (std::exchange(*count, static_cast<unsigned>(busy.size())) < busy.size()) {
    return NVML_ERROR_INSUFFICIENT_SIZE;
  }
  for (const Listed& process : busy) {
    *samples++ = {.pid = static_cast<unsigned>(process.pid), .smUtil = 100 / *count};
  }
  return NVML_SUCCESS;
}

nvmlReturn_t nvmlDeviceGetDisplayActive(nvmlDevice_t device, nvmlEnableState_t* active) {
  RETURN_IF_FAILED(Enter(device));
  *active = SettingsOf(device).display ? NVML_FEATURE_ENABLED : NVML_FEATURE_DISABLED;
  return NVML_SUCCESS;
}

nvmlReturn_t nvmlDeviceGetComputeMode(nvmlDevice_t device, nvmlComputeMode_t* mode) {
  RETURN_IF_FAILED(Enter(device));
  *mode = static_cast<nvmlComputeMode_t>(SettingsOf(device).compute_mode);
  return NVML_SUCCESS;
}

nvmlReturn_t nvmlDeviceGetMigMode(nvmlDevice_t device, unsigned* current, unsigned* pending) {
  RETURN_IF_FAILED(Enter(device));
  if (!SettingsOf(device).mig) return NVML_ERROR_NOT_SUPPORTED;
  *current = *pending = NVML_DEVICE_MIG_ENABLE;
  return NVML_SUCCESS;
}

#define PROCESS_QUERY(name, role, Record)                                     \
  nvmlReturn_t name(nvmlDevice_t device, unsigned* count, Record records[]) { \
    return ListProcesses(device, role, count, records, sizeof(Record));       \
  }
PROCESS_QUERY(nvmlDeviceGetComputeRunningProcesses, kCompute, nvmlProcessInfo_v1_t)
PROCESS_QUERY(nvmlDeviceGetComputeRunningProcesses_v2, kCompute, nvmlProcessInfo_v2_t)
PROCESS_QUERY(nvmlDeviceGetComputeRunningProcesses_v3, kCompute, nvmlProcessInfo_v2_t)
PROCESS_QUERY(nvmlDeviceGetGraphicsRunningProcesses, kGraphics, nvmlProcessInfo_v1_t)
PROCESS_QUERY(nvmlDeviceGetGraphicsRunningProcesses_v2, kGraphics, nvmlProcessInfo_v2_t)
PROCESS_QUERY(nvmlDeviceGetGraphicsRunningProcesses_v3, kGraphics, nvmlProcessInfo_v2_t)

nvmlReturn_t nvmlEventSetCreate(nvmlEventSet_t* set) {
  *set = new nvmlEventSet_st;
  return NVML_SUCCESS;
}

nvmlReturn_t nvmlEventSetFree(nvmlEventSet_t set) {
  delete set;
  return NVML_SUCCESS;
}

nvmlReturn_t nvmlDeviceRegisterEvents(nvmlDevice_t device, unsigned long long types,
                                      nvmlEventSet_t set) {
  RETURN_IF_FAILED(Enter(device));
  if (SettingsOf(device).old_driver || types != nvmlEventTypeXidCriticalError) {
    return NVML_ERROR_NOT_SUPPORTED;
  }
  set->delivered[device] = TheLedger().Read(device->card).xid_count;
  return NVML_SUCCESS;
}

nvmlReturn_t nvmlEventSetWait_v2(nvmlEventSet_t set, nvmlEventData_t* event, unsigned timeout_ms) {
  constexpr unsigned kStepMs = 10;
  for (unsigned waited = 0;; waited += kStepMs) {
    for (auto& [device, delivered] : set->delivered) {
      const Card card = TheLedger().Read(device->card);
      if (delivered == card.xid_count) continue;
      *event = {.device = device,
                .eventType = nvmlEventTypeXidCriticalError,
                .eventData = static_cast<unsigned>(card.xids[delivered++ % card.xids.size()]),
                .gpuInstanceId = ~0U,
                .computeInstanceId = ~0U};
      return NVML_SUCCESS;
    }
    if (waited >= timeout_ms) return NVML_ERROR_TIMEOUT;
    usleep(kStepMs * 1000);
  }
}

}  // extern "C"
// NOLINTEND(readability-inconsistent-declaration-parameter-name)

}  // namespace trainshed::standins
