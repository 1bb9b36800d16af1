#include "server/config/setting_table.h"

#include <algorithm>

#include "absl/strings/ascii.h"
#include "absl/strings/match.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "absl/strings/str_split.h"
#include "base/text.h"
#include "server/config/kubernetes_flags.h"

namespace trainshed::server {
namespace {

absl::Status ReadGpus(SettingValue& value, Settings& settings) {
  std::string& text = value.text;
  const std::vector<std::string> names =
      absl::StrSplit(text, absl::ByAnyChar(", \t\r\n"), absl::SkipEmpty());
  const std::string word = names.size() == 1 ? absl::AsciiStrToLower(names[0]) : "";
  const bool all_ids = !names.empty() && std::ranges::all_of(names, [](const std::string& name) {
    return absl::StartsWithIgnoreCase(name, "GPU-");
  });
  settings.all_gpus = word == "all";
  if (settings.all_gpus) {
    settings.chosen.reset();
  } else if (word == "none") {
    settings.chosen.emplace();
  } else if (all_ids) {
    settings.chosen = names;
  } else {
    // An index names different GPUs to different tools, and after a reboot.
    return absl::InvalidArgumentError(
        absl::StrCat("'", Printable(text), "' is not all, none, or IDs as `trainshed devices` ",
                     "shows them, such as GPU-1a2b3c4d"));
  }
  text = absl::StrJoin(names, ",");
  return absl::OkStatus();
}

absl::StatusOr<HostPort> ReadAddress(const SettingValue& value) {
  return ParseHostPort(value.text);
}

absl::StatusOr<HostPort> ReadPublicAddress(const SettingValue& value) {
  absl::StatusOr<HostPort> address = ParseHostPort(value.text);
  if (!address.ok()) address = ParseHostPort(value.text + ":0");
  if (address.ok() && !address->IsWildcard()) return address;
  return IsNot(value, "a HOST or HOST:PORT that other machines could dial");
}

absl::StatusOr<bool> ReadTls(const SettingValue& value) {
  const std::string word = absl::AsciiStrToLower(value.text);
  if (word == "auto" || word == "on") return word == "on";
  return IsNot(value, "auto or on; only loopback goes without TLS");
}

absl::StatusOr<bool> ReadYesOrNo(const SettingValue& value) {
  const std::string word = absl::AsciiStrToLower(value.text);
  if (word == "yes" || word == "no") return word == "yes";
  return IsNot(value, "yes or no");
}

absl::StatusOr<int> ReadAccountNumber(const SettingValue& value) {
  constexpr int kHighest = 2'000'000'000;
  const int number = ReadCount(value).value_or(0);
  if (number >= kLowestMadeAccount && number <= kHighest) return number;
  return IsNot(value, absl::StrCat("a number from ", kLowestMadeAccount, " to ", kHighest));
}

absl::StatusOr<ExecutorKind> ReadExecutor(const SettingValue& value) {
  const std::string word = absl::AsciiStrToLower(value.text);
  if (word == "local") return ExecutorKind::kLocal;
  if (word == "kubernetes") return ExecutorKind::kKubernetes;
  return IsNot(value, "local or kubernetes");
}

auto AddingTo(std::vector<NamedPath> Catalog::* field) {
  return [=](SettingValue& value, Settings& settings) -> absl::Status {
    const std::pair<std::string, std::string> parts =
        absl::StrSplit(value.text, absl::MaxSplits('=', 1));
    const std::string name(absl::StripAsciiWhitespace(parts.first));
    SettingValue place{std::string(absl::StripAsciiWhitespace(parts.second)), value.folder};
    const auto fits = [](char c) { return absl::ascii_isalnum(c) || absl::StrContains("._-", c); };
    if (place.text.empty() || name.empty() || name[0] == '.' || !std::ranges::all_of(name, fits)) {
      return IsNot(value, "NAME=PATH, with a name of letters, digits, '.', '_' and '-'");
    }
    std::vector<NamedPath>& list = settings.*field;
    if (std::ranges::count(list, name, &NamedPath::name) > 0) {
      return absl::InvalidArgumentError(absl::StrCat("the name '", name, "' is given twice"));
    }
    ASSIGN_OR_RETURN(Path path, ReadPath(place));
    if (!path.has_filename()) path = path.parent_path();
    list.push_back({name, std::move(path)});
    value.text = absl::StrCat(name, "=", place.text);
    return absl::OkStatus();
  };
}

std::vector<Setting> MachineSettings() {
  return {
      {"--host-memory", "SIZE",
       "The most that all jobs may have together (default: all that is free, or Slurm's "
       "allocation)",
       Into(&Settings::host_memory, ReadSize, MiB(16))},
      {"--headroom", "SIZE", "Memory never given to jobs (default: 1/16, from 256 MiB to 2 GiB)",
       Into(&Settings::headroom, ReadSize, 0)},
      {"--cpus", "N", "CPUs that jobs can reserve (default: all)",
       Into(&Settings::cpus, ReadCount)},
      {"--cgroup", "DIR", "A delegated cgroup v2 folder, so that the kernel enforces budgets too",
       Into(&Settings::cgroup, ReadPath)},
      {"--gpus", "all|none|ID,...",
       "The GPUs that jobs may use (default: those that CUDA_VISIBLE_DEVICES leaves, or all)",
       ReadGpus},
      {"--gpu-headroom", "SIZE",
       "Memory of each GPU never given to jobs (default: 1/64, from 256 MiB to 1 GiB)",
       Into(&Settings::gpu_headroom, ReadSize, 0)},
      {"--display-headroom", "SIZE",
       "The same for a GPU that drives a display (default: 1/8, from 1 to 2 GiB)",
       Into(&Settings::display_headroom, ReadSize, 0)},
      {"--display-jobs", "N", "Jobs that such a GPU runs at once (default: 1)",
       Into(&Settings::display_jobs, ReadCount)},
      {"--sysfs", "DIR",
       "Where sysfs is mounted, for AMD's GPUs and a container's limit (default: /sys)",
       Into(&Settings::sysfs, ReadPath)},
      {"--max-running", "N", "Jobs that run at once (default: 8 for each CPU, at least 32)",
       Into(&Settings::max_running, ReadCount)},
      {"--max-queued", "N", "Jobs that may wait (default: 100000)",
       Into(&Settings::max_queued, ReadCount)},
      {"--max-upload", "SIZE", "The largest uploaded folder (default: 10 GiB)",
       Into(&Settings::max_upload, ReadSize, 0)},
      {"--max-log", "SIZE", "Output kept of each attempt (default: 4 GiB)",
       Into(&Settings::max_log, ReadSize, MiB(1))},
      {"--max-kept", "SIZE", "Copies of the files of each job's dead attempts (default: 32 GiB)",
       Into(&Settings::max_kept, ReadSize, 0)},
      {"--max-cache", "SIZE", "Each user's Python environments and shared inputs (default: 32 GiB)",
       Into(&Settings::max_cache, ReadSize, 0)},
      {"--retention", "DURATION", "How long an ended job is kept; 0 is for ever (default: 30d)",
       Into(&Settings::retention, ReadLimit)},
      {"--pause-limit", "DURATION",
       "How long a job with little to lose stays paused; 0 is for ever (default: 10m)",
       Into(&Settings::pause_limit, ReadLimit)},
      {"--park-timeout", "DURATION",
       "How long the driver may take to park or restore a job (default: 2m)",
       Into(&Settings::park_timeout, ReadPositiveDuration)},
  };
}

std::vector<Setting> TeamSettings() {
  return {
      {"--config", "FILE",
       "A file of `setting = value` lines (default: server.conf in the state folder)",
       Into(&Settings::settings_file, ReadPath)},
      {"--listen", "HOST:PORT", "Also serve users who have a token, here; port 0 picks a free one",
       Into(&Settings::listen, ReadAddress)},
      {"--advertise", "HOST[:PORT]", "How other machines reach that (default: this machine's name)",
       Into(&Settings::advertise, ReadPublicAddress)},
      {"--http", "HOST:PORT", "Serve the status page, /metrics and /healthz here",
       Into(&Settings::http, ReadAddress)},
      {"--tls", "auto|on", "`on` uses TLS on loopback too (default: auto)",
       Into(&Settings::always_tls, ReadTls)},
      {"--tls-cert", "FILE", "A certificate chain, as PEM (default: the server makes its own)",
       Into(&Settings::tls_cert, ReadPath)},
      {"--tls-key", "FILE", "Its private key", Into(&Settings::tls_key, ReadPath)},
      {"--tls-ca", "FILE", "Its authority, if that is one which systems do not trust already",
       Into(&Settings::tls_ca, ReadPath)},
      {"--users-trust-each-other", "yes|no",
       "`yes` admits users whose jobs can read each other's files and the server's keys (default: "
       "no)",
       Into(&Settings::users_trust_each_other, ReadYesOrNo)},
      {"--make-accounts", "NUMBER",
       "In Trainshed's image, as root: make each user a Unix account, numbered from here",
       Into(&Settings::first_account, ReadAccountNumber)},
      {"--python-env", "NAME=PATH",
       "A Python that jobs may pick; the first is the default (repeatable)",
       AddingTo(&Catalog::pythons), /*repeats=*/true},
      {"--data-folder", "NAME=PATH", "A folder that jobs may mount or work in (repeatable)",
       AddingTo(&Catalog::data_folders), /*repeats=*/true},
      {"--executor", "local|kubernetes", "Where jobs run (default: local)",
       Into(&Settings::executor, ReadExecutor)},
  };
}

}  // namespace

std::vector<Setting> AllSettings() {
  std::vector<Setting> all;
  for (const auto table : {MachineSettings, TeamSettings, KubernetesFlags}) {
    std::ranges::move(table(), std::back_inserter(all));
  }
  return all;
}

absl::Status IsNot(const SettingValue& value, std::string_view what) {
  return absl::InvalidArgumentError(absl::StrCat("'", Printable(value.text), "' is not ", what));
}

absl::StatusOr<Bytes> ReadSize(const SettingValue& value, Bytes least) {
  ASSIGN_OR_RETURN(const Bytes size, ParseSize(value.text));
  if (size >= least) return size;
  return absl::InvalidArgumentError("it must be at least " + FormatSize(least));
}

absl::StatusOr<int> ReadCount(const SettingValue& value) {
  int count = 0;
  if (absl::SimpleAtoi(value.text, &count) && count > 0) return count;
  return IsNot(value, "a whole number above 0");
}

absl::StatusOr<absl::Duration> ReadLimit(const SettingValue& value) {
  ASSIGN_OR_RETURN(const absl::Duration limit, ParseDuration(value.text));
  return limit == absl::ZeroDuration() ? absl::InfiniteDuration() : limit;
}

absl::StatusOr<absl::Duration> ReadPositiveDuration(const SettingValue& value) {
  ASSIGN_OR_RETURN(const absl::Duration duration, ParseDuration(value.text));
  if (duration == absl::ZeroDuration()) return absl::InvalidArgumentError("it must be more than 0");
  return duration;
}

absl::StatusOr<Path> ReadPath(SettingValue& value) {
  std::error_code error;
  Path path = std::filesystem::absolute(value.folder / value.text, error);
  if (error || value.text.empty() || absl::StrContains(path.native(), '\n')) {
    return IsNot(value, "a usable path");
  }
  value.text = path.native();
  return path;
}

}  // namespace trainshed::server
