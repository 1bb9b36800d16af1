// AMD's GPUs, through the files that amdgpu and its compute driver, KFD, keep in sysfs.

#include <unistd.h>

#include <algorithm>
#include <map>

#include "absl/strings/ascii.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "base/process.h"
#include "base/status_macros.h"
#include "server/machine/gpu/probe/device.h"
#include "server/machine/gpu/probe/open_files.h"

namespace trainshed::server {
namespace {

constexpr std::string_view kKfd = "class/kfd/kfd";
// What ROCm calls a GPU that has no UUID. As a choice of device it means the first such GPU.
constexpr std::string_view kNoUuid = "GPU-XX";
// Reading error counters wakes the GPU, and finding the programs that draw walks all of /proc.
constexpr absl::Duration kFaultInterval = absl::Seconds(1);
constexpr absl::Duration kClientInterval = absl::Seconds(10);

struct Node {
  std::string id;
  std::string architecture;
  // KFD's own number for it.
  int64_t gpu_id = 0;
  Path device;
  std::string trouble;
  // HIP leaves out a GPU that it may not open, and numbers the others.
  bool accessible = true;
  int number = -1;
};

std::vector<std::string> Names(const Path& folder) {
  return ListFolder(folder).value_or(std::vector<std::string>());
}

std::string ReadLine(const Path& path) {
  return std::string(absl::StripAsciiWhitespace(ReadFile(path).value_or("")));
}

absl::StatusOr<int64_t> ReadNumber(const Path& path) {
  ASSIGN_OR_RETURN(const std::string text, ReadFile(path));
  if (int64_t number = 0; absl::SimpleAtoi(text, &number) && number >= 0) return number;
  return absl::DataLossError(absl::StrCat(path.native(), " does not hold a number"));
}

// Nothing for a CPU, or for a GPU that this container was not given.
std::optional<Node> ReadNode(const Path& sysfs, const Path& folder) {
  const std::string properties = ReadFile(folder / "properties").value_or("");
  const std::string render = absl::StrCat("renderD", FindField(properties, "drm_render_minor"));
  const Path dev = (sysfs / "../dev").lexically_normal();
  if (FindNumber(properties, "simd_count").value_or(0) == 0 || !Exists(dev / "dri" / render)) {
    return std::nullopt;
  }
  uint64_t uuid = 0;
  if (!absl::SimpleAtoi(FindField(properties, "unique_id"), &uuid)) uuid = 0;
  const int64_t target = FindNumber(properties, "gfx_target_version").value_or(0);
  Node node{
      .id = uuid == 0 ? std::string(kNoUuid) : absl::StrFormat("GPU-%016x", uuid),
      .architecture = target == 0 ? "GPU"
                                  : absl::StrFormat("gfx%d%x%x", target / 10000, target / 100 % 100,
                                                    target % 100),
      .gpu_id = ReadNumber(folder / "gpu_id").value_or(0),
      .device = sysfs / "class/drm" / render / "device",
  };
  // amdgpu leaves that file out only for integrated GPUs, and for some cards that have a UUID.
  if (uuid == 0 && !Exists(node.device / "mem_busy_percent")) node.trouble = kIntegratedTrouble;
  for (const Path& file : {dev / "kfd", dev / "dri" / render}) {
    if (access(file.c_str(), R_OK | W_OK) == 0) continue;
    node.trouble = ErrnoError("use", file).message();
    node.accessible = false;
  }
  return node;
}

// The GPUs come in the order in which HIP numbers them.
absl::StatusOr<std::vector<Node>> ReadNodes(const Path& sysfs) {
  const Path topology = sysfs / kKfd / "topology/nodes";
  ASSIGN_OR_RETURN(std::vector<std::string> numbers, ListFolder(topology));
  std::ranges::stable_sort(numbers, {}, &std::string::size);
  std::vector<Node> nodes;
  int next_number = 0;
  for (const std::string& number : numbers) {
    std::optional<Node> node = ReadNode(sysfs, topology / number);
    if (!node) continue;
    if (node->accessible) node->number = next_number++;
    const auto twin = std::ranges::find(nodes, node->id, &Node::id);
    if (twin != nodes.end() && node->id != kNoUuid) {
      twin->trouble = "it is partitioned, and Trainshed does not schedule partitions";
      continue;
    }
    if (twin != nodes.end()) {
      absl::StrAppend(&node->id, "-", node->gpu_id);
      if (node->trouble.empty()) node->trouble = "it has no UUID that a job could choose it by";
    }
    nodes.push_back(*std::move(node));
  }
  return nodes;
}

class AmdDevice : public Device {
 public:
  AmdDevice(const Path& sysfs, Node node)
      : processes_(sysfs / kKfd / "proc"), node_(std::move(node)) {}

  absl::Status Describe(ProbeReport& report) override {
    GpuSample& sample = report.sample;
    sample.id = node_.id;
    sample.number = node_.number;
    // Only server cards have a name.
    sample.model = ReadLine(node_.device / "product_name");
    if (sample.model.empty()) sample.model = "AMD " + node_.architecture;
    sample.trouble = node_.trouble;
    if (!sample.trouble.empty()) return absl::OkStatus();

    const absl::Time now = MonotonicNow();
    if (now >= faults_read_ + kFaultInterval) {
      faults_read_ = now;
      report.fault = TakeFault();
    }
    if (uncorrected_.empty()) report.blind_to_faults = "it has no RAS error counters";

    ASSIGN_OR_RETURN(sample.total, ReadNumber(node_.device / "mem_info_vram_total"));
    // This fails while the GPU is asleep.
    if (const absl::StatusOr<int64_t> busy = ReadNumber(node_.device / "gpu_busy_percent");
        busy.ok()) {
      sample.utilization_percent = std::min<int64_t>(*busy, 100);
    }
    sample.display = DrivesDisplay();
    return absl::OkStatus();
  }

  absl::StatusOr<MemoryUse> Measure() override {
    MemoryUse use;
    ASSIGN_OR_RETURN(use.used, ReadNumber(node_.device / "mem_info_vram_used"));
    const std::string figure = absl::StrCat("vram_", node_.gpu_id);
    for (const std::string& name : Names(processes_)) {
      pid_t pid = 0;
      if (!absl::SimpleAtoi(name, &pid)) continue;
      // A process has a figure for each GPU it may use, or on old kernels none at all.
      const Path folder = processes_ / name;
      const auto is_figure = [](const std::string& file) { return file.starts_with("vram_"); };
      if (const absl::StatusOr<Bytes> bytes = ReadNumber(folder / figure); bytes.ok()) {
        if (*bytes > 0) use.processes.push_back({.pid = pid, .bytes = *bytes});
      } else if (std::ranges::none_of(Names(folder), is_figure) && Exists(folder)) {
        use.processes.push_back({.pid = pid});
      }
    }
    if (Unexplained(use) > MiB(64) && MonotonicNow() >= clients_found_ + kClientInterval) {
      clients_found_ = MonotonicNow();
      std::error_code ignored;
      const Path address = std::filesystem::canonical(node_.device, ignored).filename();
      clients_ = FindDrmClients("/proc", address.native());
    }
    for (const ListedProcess& process : MeasureDrmClients(clients_)) {
      // A program that was only drawing may have begun to compute.
      if (std::ranges::count(use.processes, process.pid, &ListedProcess::pid) == 0) {
        use.processes.push_back(process);
      }
    }
    return use;
  }

  std::string_view device_file() const override { return "kfd"; }

 private:
  bool DrivesDisplay() const {
    const Path drm = node_.device / "drm";
    for (const std::string& card : Names(drm)) {
      for (const std::string& name : Names(drm / card)) {
        if (name.starts_with(card + "-") && ReadLine(drm / card / name / "enabled") == "enabled") {
          return true;
        }
      }
    }
    return false;
  }

  // Errors from before the first reading are history.
  std::string TakeFault() {
    constexpr std::string_view kEnding = "_err_count";
    std::string fault;
    for (const std::string& name : Names(node_.device / "ras")) {
      if (!name.ends_with(kEnding)) continue;
      const std::optional<int64_t> count = FindNumber(ReadLine(node_.device / "ras" / name), "ue");
      if (!count) continue;
      int64_t& known = uncorrected_.try_emplace(name, *count).first->second;
      if (*count > std::exchange(known, *count)) {
        fault = absl::StrCat("an uncorrectable error in its ",
                             name.substr(0, name.size() - kEnding.size()), " block");
      }
    }
    return fault;
  }

  const Path processes_;
  const Node node_;
  std::map<std::string, int64_t> uncorrected_;
  absl::Time faults_read_ = absl::InfinitePast();
  std::vector<DrmClient> clients_;
  absl::Time clients_found_ = absl::InfinitePast();
};

}  // namespace

absl::StatusOr<ProbeReport> ListAmdGpus(const Path& sysfs) {
  ASSIGN_OR_RETURN(const std::vector<Node> nodes, ReadNodes(sysfs));
  ProbeReport listing{.method = "amdgpu's files in " + sysfs.native()};
  for (const Node& node : nodes) listing.keys.push_back(node.id);
  return listing;
}

absl::StatusOr<std::unique_ptr<Device>> OpenAmdGpu(const Path& sysfs, const std::string& key) {
  ASSIGN_OR_RETURN(const std::vector<Node> nodes, ReadNodes(sysfs));
  const auto node = std::ranges::find(nodes, key, &Node::id);
  if (node == nodes.end()) return absl::NotFoundError("the driver no longer shows it");
  return std::make_unique<AmdDevice>(sysfs, *node);
}

}  // namespace trainshed::server
