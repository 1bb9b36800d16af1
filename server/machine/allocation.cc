#include "server/machine/allocation.h"

#include <algorithm>
#include <cstdlib>
#include <map>
#include <set>

#include "absl/strings/ascii.h"
#include "absl/strings/match.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_split.h"
#include "base/text.h"

namespace trainshed::server {
namespace {

constexpr char kCuda[] = "CUDA_VISIBLE_DEVICES";
constexpr char kHip[] = "HIP_VISIBLE_DEVICES";
constexpr char kRocr[] = "ROCR_VISIBLE_DEVICES";

// One vendor's GPUs: the ID of each, by its number.
using Numbered = std::map<int, std::string>;

// What a driver shows under `list`, numbered afresh. As in a driver, the list ends at an entry that
// is neither a number nor an ID.
Numbered Narrow(const Numbered& all, const char* list) {
  if (list == nullptr) return all;
  Numbered shown;
  int place = 0;
  for (std::string_view entry : absl::StrSplit(list, ',')) {
    entry = absl::StripAsciiWhitespace(entry);
    int wanted = -1;
    const bool is_number = absl::SimpleAtoi(entry, &wanted) && wanted >= 0;
    if (!is_number && !entry.starts_with("GPU-")) break;
    const auto found = std::ranges::find_if(all, [&](const auto& gpu) {
      return is_number ? gpu.first == wanted : absl::StartsWithIgnoreCase(gpu.second, entry);
    });
    if (found != all.end()) shown[place] = found->second;
    ++place;
  }
  return shown;
}

// HIP's list numbers what ROCr's has left.
Numbered NarrowAmd(const Numbered& all) {
  const char* rocr = std::getenv(kRocr);
  const char* hip = std::getenv(std::getenv(kHip) != nullptr ? kHip : kCuda);
  // Slurm gives both the same numbers, and means them once.
  const bool same = rocr != nullptr && hip != nullptr && std::string_view(rocr) == hip;
  return Narrow(Narrow(all, rocr), same ? nullptr : hip);
}

// 0 if the variable is not set to a number.
int64_t NumberIn(const char* variable) {
  const char* text = std::getenv(variable);
  int number = 0;
  return text != nullptr && absl::SimpleAtoi(text, &number) ? std::max(number, 0) : 0;
}

}  // namespace

std::vector<GpuSample> VisibleGpus(std::vector<GpuSample> gpus) {
  if (DescribeVisibility().empty()) return gpus;
  Numbered nvidia;
  Numbered amd;
  for (const GpuSample& gpu : gpus) {
    (gpu.vendor == GpuVendor::kAmd ? amd : nvidia)[gpu.number] = gpu.id;
  }
  std::set<std::string> visible;
  for (const Numbered& shown : {Narrow(nvidia, std::getenv(kCuda)), NarrowAmd(amd)}) {
    for (const auto& [number, id] : shown) visible.insert(id);
  }
  std::erase_if(gpus, [&](const GpuSample& gpu) { return !visible.contains(gpu.id); });
  return gpus;
}

std::string DescribeVisibility() {
  std::string text;
  for (const char* name : {kCuda, kHip, kRocr}) {
    if (const char* value = std::getenv(name)) {
      absl::StrAppend(&text, text.empty() ? "" : " and ", name, "='", Printable(value, 200), "'");
    }
  }
  return text;
}

std::optional<Bytes> SlurmMemory() {
  // Slurm sets the one that the job asked by, in MiB.
  const int64_t size = std::max({NumberIn("SLURM_MEM_PER_NODE"),
                                 NumberIn("SLURM_MEM_PER_CPU") * NumberIn("SLURM_CPUS_ON_NODE"),
                                 NumberIn("SLURM_MEM_PER_GPU") * NumberIn("SLURM_GPUS_ON_NODE")});
  return size == 0 ? std::nullopt : std::optional(MiB(std::min(size, int64_t{1} << 32)));
}

}  // namespace trainshed::server
