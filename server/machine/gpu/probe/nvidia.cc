// NVIDIA's GPUs, through NVML.

#define NVML_NO_UNVERSIONED_FUNC_DEFS
#include <dlfcn.h>
#include <nvml.h>

#include <algorithm>
#include <array>
#include <cstring>

#include "absl/strings/numbers.h"
#include "absl/strings/str_cat.h"
#include "absl/time/clock.h"
#include "base/status_macros.h"
#include "server/machine/gpu/probe/device.h"

// Calls a function of the library, with the types that its header gives it.
#define NVML(function, ...) Call<decltype(function)>(#function __VA_OPT__(, ) __VA_ARGS__)

namespace trainshed::server {
namespace {

// Those for which NVIDIA's Xid catalog asks for nothing, or only for a restart of the program; and
// 45 and 109, after which NVIDIA's Kubernetes plug-in keeps a GPU in service too.
constexpr unsigned kHarmlessXids[] = {
    8,   11,  13,  14,  25,  31,  32,  37,  38,  39,  40,  41,  43,  44,  45,  60,  63,  66,
    67,  68,  69,  70,  71,  72,  75,  76,  77,  80,  82,  83,  84,  85,  86,  88,  89,  92,
    93,  94,  96,  97,  98,  99,  100, 101, 102, 103, 104, 105, 106, 107, 108, 109, 121, 126,
    127, 128, 129, 130, 131, 132, 133, 134, 135, 137, 139, 141, 152, 153, 157, 160, 161};
// NVML samples each process's load about once a second at worst.
constexpr absl::Duration kLoadWindow = absl::Seconds(3);
constexpr unsigned kPidLimit = 1 << 22;
// Early R535 drivers write records of this size, where their callers expect 24 bytes.
constexpr size_t kWideRecord = 32;
constexpr auto kNotAvailable = static_cast<unsigned long long>(NVML_VALUE_NOT_AVAILABLE);

void* library = nullptr;

template <typename Function, typename... Arguments>
nvmlReturn_t Call(const char* name, Arguments... arguments) {
  auto* function = reinterpret_cast<Function*>(dlsym(library, name));
  return function == nullptr ? NVML_ERROR_FUNCTION_NOT_FOUND : function(arguments...);
}

std::string ErrorText(nvmlReturn_t result) {
  auto* text = reinterpret_cast<decltype(nvmlErrorString)*>(dlsym(library, "nvmlErrorString"));
  return text == nullptr ? absl::StrCat("error ", result) : text(result);
}

absl::Status Check(nvmlReturn_t result, std::string_view action) {
  if (result == NVML_SUCCESS) return absl::OkStatus();
  return absl::UnavailableError(absl::StrCat("NVML cannot ", action, ": ", ErrorText(result)));
}

// Checks a call for a feature that a healthy GPU may lack.
absl::Status CheckOptional(nvmlReturn_t result, std::string_view action) {
  const bool lacking = result == NVML_ERROR_NOT_SUPPORTED || result == NVML_ERROR_NO_PERMISSION ||
                       result == NVML_ERROR_FUNCTION_NOT_FOUND;
  return lacking ? absl::OkStatus() : Check(result, action);
}

absl::Status StartNvml() {
  library = dlopen("libnvidia-ml.so.1", RTLD_NOW);
  if (library == nullptr) {
    return absl::NotFoundError(absl::StrCat("cannot load NVML: ", dlerror()));
  }
  return Check(NVML(nvmlInit_v2), "start");
}

// A record that makes no sense gives a process with neither PID nor size.
std::vector<ListedProcess> ParseRecords(const void* records, unsigned count, size_t stride,
                                        Bytes total) {
  std::vector<ListedProcess> processes(count);
  for (unsigned i = 0; i < count; ++i) {
    nvmlProcessInfo_v2_t record;
    memcpy(&record, static_cast<const char*>(records) + i * stride, sizeof record);
    // Some drivers give 0 to containers.
    const bool sized = record.usedGpuMemory != kNotAvailable && record.usedGpuMemory != 0;
    if (record.pid > kPidLimit || (sized && record.usedGpuMemory > static_cast<uint64_t>(total))) {
      continue;
    }
    processes[i].pid = static_cast<pid_t>(record.pid);
    if (sized) processes[i].bytes = record.usedGpuMemory;
  }
  return processes;
}

std::string DriverVersion() {
  std::array<char, NVML_SYSTEM_DRIVER_VERSION_BUFFER_SIZE> version{'?'};
  NVML(nvmlSystemGetDriverVersion, version.data(), static_cast<unsigned>(version.size() - 1));
  return version.data();
}

class NvidiaDevice : public Device {
 public:
  NvidiaDevice(nvmlDevice_t handle, unsigned index) : handle_(handle), index_(index) {
    nvmlReturn_t result = NVML(nvmlEventSetCreate, &events_);
    if (result == NVML_SUCCESS) {
      result = NVML(nvmlDeviceRegisterEvents, handle_, nvmlEventTypeXidCriticalError, events_);
    }
    if (result != NVML_SUCCESS) blind_to_faults_ = Check(result, "watch for Xid errors").message();
  }

  absl::Status Describe(ProbeReport& report) override {
    GpuSample& sample = report.sample;
    // First, since the fault may be why the rest fails.
    report.blind_to_faults = blind_to_faults_;
    if (blind_to_faults_.empty()) report.fault = TakeFault();

    std::array<char, NVML_DEVICE_UUID_V2_BUFFER_SIZE> text{};
    const auto size = static_cast<unsigned>(text.size() - 1);
    RETURN_IF_ERROR(Check(NVML(nvmlDeviceGetUUID, handle_, text.data(), size), "read the UUID"));
    sample.id = text.data();
    const bool named = NVML(nvmlDeviceGetName, handle_, text.data(), size) == NVML_SUCCESS;
    sample.model = named ? text.data() : "NVIDIA GPU";
    sample.driver = DriverVersion();

    sample.number = static_cast<int>(index_);
    if (nvmlPciInfo_t pci{}; NVML(nvmlDeviceGetPciInfo_v3, handle_, &pci) == NVML_SUCCESS) {
      report.pci_address = int64_t{pci.domain} << 16 | pci.bus << 8 | pci.device;
    }

    unsigned mig = NVML_DEVICE_MIG_DISABLE;
    unsigned pending_mig = 0;
    RETURN_IF_ERROR(CheckOptional(NVML(nvmlDeviceGetMigMode, handle_, &mig, &pending_mig),
                                  "read the MIG mode"));
    if (mig == NVML_DEVICE_MIG_ENABLE) {
      sample.trouble = "it is in MIG mode, and Trainshed does not schedule MIG instances";
      return absl::OkStatus();
    }

    const nvmlReturn_t measured = ReadMemory();
    if (measured == NVML_ERROR_NOT_SUPPORTED) {
      sample.trouble = kIntegratedTrouble;
      return absl::OkStatus();
    }
    RETURN_IF_ERROR(Check(measured, "measure memory"));
    sample.total = total_;

    nvmlComputeMode_t mode = NVML_COMPUTEMODE_DEFAULT;
    RETURN_IF_ERROR(
        CheckOptional(NVML(nvmlDeviceGetComputeMode, handle_, &mode), "read the compute mode"));
    if (mode == NVML_COMPUTEMODE_PROHIBITED) sample.trouble = "its compute mode is \"prohibited\"";
    sample.single_process = mode == NVML_COMPUTEMODE_EXCLUSIVE_PROCESS;

    // A GPU that is lost has failed above, and one that is asleep may fail here.
    if (nvmlUtilization_t rates{};
        NVML(nvmlDeviceGetUtilizationRates, handle_, &rates) == NVML_SUCCESS) {
      sample.utilization_percent = std::min(rates.gpu, 100U);
    }
    // With no monitor this is still a desktop, perhaps a remote one.
    nvmlEnableState_t display = NVML_FEATURE_DISABLED;
    RETURN_IF_ERROR(CheckOptional(NVML(nvmlDeviceGetDisplayActive, handle_, &display),
                                  "tell whether it drives a display"));
    sample.display = display == NVML_FEATURE_ENABLED;
    return absl::OkStatus();
  }

  absl::StatusOr<MemoryUse> Measure() override {
    RETURN_IF_ERROR(Check(ReadMemory(), "measure memory"));
    MemoryUse use{.used = used_};
    RETURN_IF_ERROR(AddProcesses("nvmlDeviceGetComputeRunningProcesses_v2", use.processes));
    RETURN_IF_ERROR(AddProcesses("nvmlDeviceGetGraphicsRunningProcesses_v2", use.processes));
    return use;
  }

  std::set<pid_t> Computing() override {
    std::vector<nvmlProcessUtilizationSample_t> samples(1024);
    auto count = static_cast<unsigned>(samples.size());
    const auto since = static_cast<uint64_t>(absl::ToUnixMicros(absl::Now() - kLoadWindow));
    std::set<pid_t> computing;
    if (NVML(nvmlDeviceGetProcessUtilization, handle_, samples.data(), &count, since) ==
        NVML_SUCCESS) {
      samples.resize(std::min<size_t>(count, samples.size()));
      for (const nvmlProcessUtilizationSample_t& sample : samples) {
        if (sample.pid != 0 && sample.smUtil > 0) computing.insert(static_cast<pid_t>(sample.pid));
      }
    }
    return computing;
  }

  std::string_view device_file() const override { return "nvidiactl"; }

 private:
  // Use is worked out from what is free, since NVML's header and its drivers disagree on whether
  // `used` includes what is reserved.
  nvmlReturn_t ReadMemory() {
    nvmlMemory_v2_t memory{.version = nvmlMemory_v2};
    if (NVML(nvmlDeviceGetMemoryInfo_v2, handle_, &memory) != NVML_SUCCESS) {
      nvmlMemory_t older{};
      const nvmlReturn_t result = NVML(nvmlDeviceGetMemoryInfo, handle_, &older);
      if (result != NVML_SUCCESS) return result;
      memory = {.total = older.total, .free = older.free};
    }
    total_ = static_cast<Bytes>(memory.total - memory.reserved);
    used_ = std::max<Bytes>(0, total_ - static_cast<Bytes>(memory.free));
    return NVML_SUCCESS;
  }

  absl::Status AddProcesses(const char* query, std::vector<ListedProcess>& all) {
    std::vector<nvmlProcessInfo_v2_t> records;
    unsigned count = 0;
    nvmlReturn_t result = NVML_ERROR_INSUFFICIENT_SIZE;
    for (int tries = 0; tries < 4 && result == NVML_ERROR_INSUFFICIENT_SIZE; ++tries) {
      // Room for processes that start meanwhile, and for wide records.
      count += 16;
      records.assign(2 * count, {});
      result = Call<decltype(nvmlDeviceGetComputeRunningProcesses_v2)>(query, handle_, &count,
                                                                       records.data());
    }
    if (result != NVML_SUCCESS) return CheckOptional(result, "list processes");

    const auto parse = [&](size_t stride) {
      return ParseRecords(records.data(), count, stride, total_);
    };
    const auto nameless = [](const std::vector<ListedProcess>& processes) {
      return std::ranges::count(processes, 0, &ListedProcess::pid);
    };
    const std::vector<ListedProcess> narrow = parse(sizeof(nvmlProcessInfo_v2_t));
    const std::vector<ListedProcess> wide = parse(kWideRecord);
    for (const ListedProcess& process :
         nameless(narrow) > 0 && nameless(wide) == 0 ? wide : narrow) {
      // A process that both computes and draws is in both lists, with all it holds in each.
      const auto twin = std::ranges::find(all, process.pid, &ListedProcess::pid);
      if (process.pid == 0 || twin == all.end()) {
        all.push_back(process);
      } else {
        twin->bytes = std::max(twin->bytes, process.bytes);
      }
    }
    return absl::OkStatus();
  }

  std::string TakeFault() {
    std::string fault;
    nvmlEventData_t event{};
    // Bounded, since a sick GPU may never stop.
    for (int i = 0; i < 256 && NVML(nvmlEventSetWait_v2, events_, &event, 0) == NVML_SUCCESS; ++i) {
      if (fault.empty() && std::ranges::count(kHarmlessXids, event.eventData) == 0) {
        fault = absl::StrCat("Xid ", event.eventData);
      }
    }
    return fault;
  }

  nvmlDevice_t handle_;
  unsigned index_;
  nvmlEventSet_t events_ = nullptr;
  std::string blind_to_faults_;
  Bytes total_ = 0;
  Bytes used_ = 0;
};

}  // namespace

// It touches no GPU, so that a sick one cannot hide the others.
absl::StatusOr<ProbeReport> ListNvidiaGpus() {
  RETURN_IF_ERROR(StartNvml());
  unsigned count = 0;
  RETURN_IF_ERROR(Check(NVML(nvmlDeviceGetCount_v2, &count), "count the GPUs"));
  ProbeReport listing{.method = "NVML, with driver " + DriverVersion()};
  for (unsigned index = 0; index < count; ++index) listing.keys.push_back(absl::StrCat(index));
  return listing;
}

absl::StatusOr<std::unique_ptr<Device>> OpenNvidiaGpu(const std::string& key) {
  unsigned index = 0;
  if (!absl::SimpleAtoi(key, &index)) return absl::InvalidArgumentError("no NVIDIA GPU is " + key);
  RETURN_IF_ERROR(StartNvml());
  nvmlDevice_t handle = nullptr;
  RETURN_IF_ERROR(Check(NVML(nvmlDeviceGetHandleByIndex_v2, index, &handle), "open the GPU"));
  return std::make_unique<NvidiaDevice>(handle, index);
}

}  // namespace trainshed::server
