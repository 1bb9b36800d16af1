#include "server/config/kubernetes_flags.h"

#include <algorithm>

#include "absl/strings/ascii.h"
#include "absl/strings/match.h"
#include "absl/strings/strip.h"

namespace trainshed::server {
namespace {

using Own = KubernetesSettings;

template <typename Value>
auto Kube(Value Own::* field) {
  return [=](Settings& settings) -> Value& { return settings.kubernetes.*field; };
}

bool IsName(std::string_view text) {
  return !text.empty() && text.size() <= 253 && absl::ascii_isalnum(text.front()) &&
         std::ranges::all_of(text, [](char c) {
           return absl::ascii_islower(c) || absl::ascii_isdigit(c) || c == '-' || c == '.';
         });
}

absl::StatusOr<std::string> ReadText(const SettingValue& value) { return value.text; }

absl::StatusOr<std::string> ReadName(const SettingValue& value) {
  if (IsName(value.text)) return value.text;
  return IsNot(value, "a Kubernetes name, of lower-case letters, digits, '-' and '.'");
}

// As a kubeconfig has it.
absl::StatusOr<std::string> ReadApi(const SettingValue& value) {
  const std::string address(absl::StripSuffix(absl::StripPrefix(value.text, "https://"), "/"));
  if (!absl::StrContains(address, '/')) {
    for (const std::string& whole : {address, address + ":443"}) {
      if (ParseHostPort(whole).ok()) return whole;
    }
  }
  return IsNot(value, "https://HOST or https://HOST:PORT");
}

absl::StatusOr<std::string> ReadGpuResource(const SettingValue& value) {
  std::string word = absl::AsciiStrToLower(value.text);
  if (word == "none") return "";
  if (word == "nvidia" || word == "amd") return word + ".com/gpu";
  for (const std::string_view vendor : {"nvidia.com/", "amd.com/"}) {
    if (word.starts_with(vendor) && word.size() > vendor.size()) return word;
  }
  return IsNot(value, "none, nvidia, amd, or a resource of theirs such as nvidia.com/mig-3g.40gb");
}

absl::StatusOr<absl::Duration> ReadPatience(const SettingValue& value) {
  absl::StatusOr<absl::Duration> limit = ReadLimit(value);
  if (!limit.ok() || (*limit >= absl::Seconds(2) && *limit <= absl::Hours(24))) return limit;
  return IsNot(value, "from 2s to 24h");
}

absl::StatusOr<std::string> ReadPullPolicy(const SettingValue& value) {
  for (const char* policy : {"Always", "IfNotPresent", "Never"}) {
    if (absl::EqualsIgnoreCase(value.text, policy)) return policy;
  }
  return IsNot(value, "Always, IfNotPresent or Never");
}

absl::StatusOr<bool> ReadSharing(const SettingValue& value) {
  const std::string word = absl::AsciiStrToLower(value.text);
  if (word == "none" || word == "hami") return word == "hami";
  return IsNot(value, "none or hami");
}

}  // namespace

std::vector<Setting> KubernetesFlags() {
  return {
      {"--kube-worker-image", "IMAGE", "The image that brings trainshed-worker to each pod",
       Into(Kube(&Own::worker_image), ReadText)},
      {"--kube-pull-policy", "POLICY", "For that image: Always, IfNotPresent or Never",
       Into(Kube(&Own::pull_policy), ReadPullPolicy)},
      {"--kube-image", "IMAGE", "The image of jobs that name none (default: the worker's)",
       Into(Kube(&Own::image), ReadText)},
      {"--kube-claim", "NAME", "The volume claim that is mounted at `jobs` in the state folder",
       Into(Kube(&Own::claim), ReadName)},
      {"--kube-template", "FILE", "A pod template in JSON, which every job's pod starts from",
       Into(Kube(&Own::pod_template), ReadPath)},
      {"--kube-memory", "SIZE", "The budget of a job of unknown size (default: 4 GiB)",
       Into(Kube(&Own::memory), ReadSize, MiB(16))},
      {"--kube-max-memory", "SIZE", "The largest budget of one job (default: 256 GiB)",
       Into(Kube(&Own::max_memory), ReadSize, MiB(16))},
      {"--kube-max-pending", "N",
       "Pods of one owner that may wait for a node, with GPUs and without (default: 16)",
       Into(Kube(&Own::max_pending), ReadCount)},
      {"--kube-pull-timeout", "DURATION",
       "How long a job's image may fail to pull; 0 is for ever (default: 5m)",
       Into(Kube(&Own::pull_timeout), ReadLimit)},
      {"--kube-gang-timeout", "DURATION",
       "How long a job keeps some of its nodes while it waits for the rest (default: 5m)",
       Into(Kube(&Own::gang_timeout), ReadPatience)},
      {"--kube-node-timeout", "DURATION",
       "How long one of a job's several nodes may be silent before it is lost (default: 30s)",
       Into(Kube(&Own::node_timeout), ReadPatience)},
      {"--kube-gpus", "none|nvidia|amd|RESOURCE", "The cluster's GPUs (default: none)",
       Into(Kube(&Own::gpu_resource), ReadGpuResource)},
      {"--kube-gpu-memory", "SIZE", "The memory of the cluster's largest GPU",
       Into(Kube(&Own::gpu_memory), ReadSize, GiB(1))},
      {"--kube-gpu-sharing", "none|hami",
       "Ask HAMi for the part of a GPU that a job needs (default: none)",
       Into(Kube(&Own::hami), ReadSharing)},
      {"--kube-api", "URL", "Kubernetes' API (default: that of the server's own pod)",
       Into(Kube(&Own::api), ReadApi)},
      {"--kube-ca", "FILE", "The certificates to trust for it", Into(Kube(&Own::ca), ReadPath)},
      {"--kube-token", "FILE", "A bearer token for it, read anew for each request",
       Into(Kube(&Own::token), ReadPath)},
      {"--kube-namespace", "NAME", "Where jobs run (default: with the server's own pod)",
       Into(Kube(&Own::name_space), ReadName)},
  };
}

}  // namespace trainshed::server
