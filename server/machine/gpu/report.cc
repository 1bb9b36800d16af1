#include "server/machine/gpu/report.h"

#include <array>
#include <utility>

#include "absl/strings/numbers.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_split.h"
#include "base/process.h"
#include "base/text.h"

namespace trainshed::server {
namespace {

constexpr int64_t kUnknown = -1;

// `Report` is ProbeReport, const or not.
template <typename Report>
auto TextFields(Report& report) {
  return std::array{std::pair{"error", &report.error},
                    std::pair{"method", &report.method},
                    std::pair{"id", &report.sample.id},
                    std::pair{"model", &report.sample.model},
                    std::pair{"driver", &report.sample.driver},
                    std::pair{"trouble", &report.sample.trouble},
                    std::pair{"fault", &report.fault},
                    std::pair{"blind_to_faults", &report.blind_to_faults},
                    std::pair{"gap", &report.gap}};
}

template <typename Report>
auto FlagFields(Report& report) {
  return std::array{std::pair{"display", &report.sample.display},
                    std::pair{"single_process", &report.sample.single_process},
                    std::pair{"itemized", &report.sample.itemized}};
}

GpuProcess DecodeProcess(std::string_view text) {
  const std::array<std::string_view, 3> words = absl::StrSplit(text, absl::MaxSplits(' ', 2));
  GpuProcess process{.name = std::string(words[2])};
  if (pid_t pid = 0; absl::SimpleAtoi(words[0], &pid)) process.pid = pid;
  if (Bytes bytes = 0; absl::SimpleAtoi(words[1], &bytes) && bytes > 0) process.bytes = bytes;
  return process;
}

}  // namespace

std::string EncodeReport(const ProbeReport& report) {
  std::string text;
  const auto add = [&](std::string_view name, const auto&... value) {
    absl::StrAppend(&text, name, " ", value..., "\n");
  };
  const GpuSample& sample = report.sample;
  for (const auto& [name, value] : TextFields(report)) {
    if (!value->empty()) add(name, Printable(*value));
  }
  for (const auto& [name, value] : FlagFields(report)) add(name, int{*value});
  for (const std::string& key : report.keys) add("key", Printable(key));
  add("number", sample.number);
  add("pci_address", report.pci_address);
  add("total", sample.total);
  if (sample.used) add("used", *sample.used);
  if (sample.utilization_percent) add("utilization", *sample.utilization_percent);
  for (const GpuProcess& process : sample.processes) {
    add("process", process.pid, " ", process.bytes.value_or(kUnknown), " ",
        Printable(process.name));
    if (process.computing) add("computing", 1);
  }
  return text + "\n";
}

std::optional<ProbeReport> TakeReport(std::string& received) {
  const size_t end = received.find("\n\n");
  if (end == std::string::npos) return std::nullopt;
  const std::string text = received.substr(0, end);
  received.erase(0, end + 2);

  ProbeReport report;
  GpuSample& sample = report.sample;
  for (const auto& [name, value] : TextFields(report)) *value = FindField(text, name);
  for (const auto& [name, value] : FlagFields(report)) *value = FindNumber(text, name) == 1;
  sample.number = static_cast<int>(FindNumber(text, "number").value_or(0));
  report.pci_address = FindNumber(text, "pci_address").value_or(0);
  sample.total = FindNumber(text, "total").value_or(0);
  sample.used = FindNumber(text, "used");
  sample.utilization_percent = FindNumber(text, "utilization");
  for (const std::string_view line : absl::StrSplit(text, '\n')) {
    const std::pair<std::string_view, std::string_view> field =
        absl::StrSplit(line, absl::MaxSplits(' ', 1));
    if (field.first == "key") report.keys.emplace_back(field.second);
    if (field.first == "process") sample.processes.push_back(DecodeProcess(field.second));
    // It follows the line of its process.
    if (field.first == "computing" && !sample.processes.empty()) {
      sample.processes.back().computing = true;
    }
  }
  return report;
}

}  // namespace trainshed::server
