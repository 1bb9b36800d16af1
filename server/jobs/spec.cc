#include "server/jobs/spec.h"

#include <algorithm>
#include <map>
#include <set>
#include <utility>

#include "absl/strings/ascii.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "base/digest.h"
#include "base/folder.h"
#include "base/rpc/time.h"
#include "base/rpc/trainer_job.h"
#include "base/rpc/web_address.h"
#include "base/status_macros.h"
#include "base/text.h"
#include "re2/re2.h"
#include "server/jobs/checkout.h"
#include "server/store/ids.h"

namespace trainshed::server {
namespace {

constexpr size_t kMaxNameSize = 200;
constexpr int kMaxListSize = 1000;
constexpr int kMaxAttempts = 1000;
// As many as the guard can count for.
constexpr int kMaxGpus = 16;
// A job's record has a part for each, and is written whole at every change.
constexpr int kMaxNodes = 256;
constexpr size_t kMaxPathSize = 4095;
// Linux's own limit on one argument or variable.
constexpr size_t kMaxWordSize = KiB(128) - 1;
constexpr absl::Duration kLongestDuration = absl::Hours(24 * 365 * 100);

template <typename... Parts>
absl::Status Invalid(const Parts&... parts) {
  return absl::InvalidArgumentError(absl::StrCat(parts...));
}

absl::Status CheckText(std::string_view what, std::string_view text, size_t max_size) {
  if (text.size() > max_size) {
    return Invalid(what, " is ", text.size(), " bytes long; the limit is ", max_size);
  }
  return text.find('\0') == std::string_view::npos ? absl::OkStatus()
                                                   : Invalid(what, " holds a NUL byte");
}

absl::Status CheckAbsolute(std::string_view what, std::string_view path) {
  RETURN_IF_ERROR(CheckText(what, path, kMaxPathSize));
  if (path.starts_with('/')) return absl::OkStatus();
  return Invalid(what, " must be an absolute path, not '", Printable(path), "'");
}

absl::Status CheckRange(std::string_view what, int64_t value, int64_t least, int64_t most) {
  if (value >= least && value <= most) return absl::OkStatus();
  return Invalid(what, " must be from ", least, " to ", most, ", not ", value);
}

absl::Status CheckDuration(std::string_view what, const google::protobuf::Duration& proto) {
  const absl::Duration duration = FromProto(proto);
  if (duration >= absl::ZeroDuration() && duration <= kLongestDuration) return absl::OkStatus();
  return Invalid(what, " must be from 0 to 100 years");
}

absl::Status CheckCommand(const v1::JobSpec& spec) {
  if (spec.command().empty() || spec.command(0).empty()) return Invalid("the command is empty");
  for (const std::string& word : spec.command()) {
    RETURN_IF_ERROR(CheckText("an argument of the command", word, kMaxWordSize));
  }
  for (const v1::EnvironmentVariable& variable : spec.environment()) {
    const std::string& name = variable.name();
    if (name.empty() || name.find('=') != std::string::npos) {
      // What follows a "=" may be a secret.
      return Invalid("a variable's name must not be empty or hold '='");
    }
    RETURN_IF_ERROR(CheckText("the variable " + Printable(name, 100),
                              absl::StrCat(name, "=", variable.value()), kMaxWordSize));
  }
  RETURN_IF_ERROR(CheckText("the Python", spec.python(), kMaxPathSize));
  if (spec.python().find('/') != std::string::npos) {
    RETURN_IF_ERROR(CheckAbsolute("the Python", spec.python()));
  }
  return CheckRange("the umask", spec.umask(), 0, 0777);
}

absl::Status CheckMounts(const v1::JobSpec& spec) {
  if (spec.has_workdir() && !spec.mounts().empty()) {
    return Invalid("a job that runs in place cannot have mounts or inputs");
  }
  RETURN_IF_ERROR(CheckRange("the number of mounts", spec.mounts_size(), 0, kMaxListSize));
  // With a "/" at its end, a name sorts right before whatever is below it.
  std::vector<std::string> names;
  for (const v1::Mount& mount : spec.mounts()) {
    if (mount.job().empty()) {
      RETURN_IF_ERROR(CheckAbsolute("a mount's source", mount.server_path()));
    } else if (!mount.server_path().empty()) {
      return Invalid("a mount names both a path and a job");
    }
    RETURN_IF_ERROR(CheckRelativePath(mount.name()));
    names.push_back(mount.name() + "/");
  }
  std::ranges::sort(names);
  const auto clash = std::ranges::adjacent_find(
      names, [](const std::string& a, const std::string& b) { return b.starts_with(a); });
  return clash == names.end() ? absl::OkStatus()
                              : Invalid("two mounts overlap at '", Printable(*clash), "'");
}

absl::Status CheckFolders(const v1::JobSpec& spec) {
  if (spec.has_workdir()) RETURN_IF_ERROR(CheckAbsolute("the working folder", spec.workdir()));
  if (spec.has_upload() && !IsDigest(spec.upload())) return Invalid("the upload is not a digest");
  if (!spec.inputs().empty() && !IsDigest(spec.inputs()))
    return Invalid("the inputs are not a digest");
  RETURN_IF_ERROR(CheckText("the uploaded folder's path", spec.origin(), kMaxPathSize));
  RETURN_IF_ERROR(CheckText("the checkpoint key", spec.checkpoint_key(), kMaxNameSize));
  RETURN_IF_ERROR(CheckText("the checkpoint folder", spec.checkpoint_dir(), kMaxPathSize));
  const Path checkpoints = Path(spec.checkpoint_dir()).lexically_normal();
  if (!spec.has_workdir() && !checkpoints.empty() && *checkpoints.begin() == "..") {
    return Invalid("the checkpoint folder '", Printable(spec.checkpoint_dir()),
                   "' leaves the job's private folder");
  }
  return CheckMounts(spec);
}

bool IsGpuKind(int kind) { return kind == v1::DEVICE_KIND_CUDA || kind == v1::DEVICE_KIND_HIP; }

bool DeclaresGpuMemory(const v1::JobSpec& spec) {
  return std::ranges::any_of(spec.memory(), [](const v1::MemoryRequest& memory) {
    return IsGpuKind(memory.kind()) && !memory.planned();
  });
}

absl::Status CheckMemory(const v1::JobSpec& spec) {
  std::set<int> kinds;
  for (const v1::MemoryRequest& memory : spec.memory()) {
    if (memory.kind() != v1::DEVICE_KIND_HOST && !IsGpuKind(memory.kind())) {
      return Invalid("a memory request has an unknown kind");
    }
    if (!kinds.insert(memory.kind()).second) {
      return Invalid("there are two requests for one kind of memory");
    }
    if (memory.minimum_bytes() < MiB(1)) return Invalid("a memory budget must be at least 1 MiB");
    if (memory.preferred_bytes() != 0 && memory.preferred_bytes() < memory.minimum_bytes()) {
      return Invalid("the preferred memory is less than the minimum");
    }
    if (memory.awaited_bytes() > std::max(memory.preferred_bytes(), memory.minimum_bytes())) {
      return Invalid("the awaited memory is more than the preferred");
    }
  }
  return absl::OkStatus();
}

absl::Status CheckGpus(const v1::JobSpec& spec) {
  const v1::GpuRequest& gpu = spec.gpu();
  if (!v1::DeviceKind_IsValid(gpu.kind())) return Invalid("the kind of GPU is unknown");
  if (gpu.kind() == v1::DEVICE_KIND_HOST &&
      (gpu.count() != 0 || gpu.exclusive() || DeclaresGpuMemory(spec))) {
    return Invalid("a job for the CPU cannot ask for GPUs or their memory");
  }
  if (spec.built_in() && gpu.count() > 1) return Invalid("the built-in trainer uses one GPU");
  return CheckRange("the number of GPUs", gpu.count(), 0, kMaxGpus);
}

absl::Status CheckNodes(const v1::JobSpec& spec) {
  if (spec.nodes() == 0 || spec.nodes() == 1) return absl::OkStatus();
  RETURN_IF_ERROR(CheckRange("the number of nodes", spec.nodes(), 1, kMaxNodes));
  if (spec.built_in()) return Invalid("the built-in trainer uses one node");
  if (spec.retry().on_demand()) return Invalid("a notebook's kernel runs on one node");
  if (spec.has_terminal()) {
    return Invalid(
        "a job with a terminal runs on one node; use `exec -it --rank R` to reach a rank");
  }
  // Each node would train by itself, and all would write over each other's files.
  static const LazyRE2 kAlone = {
      R"((?:torchrun|torch\.distributed\.run)(?: +-\S+(?: +[^-\s][^.\s]*)?)*? +(--standalone|--nnodes[= ]1(?: |$)))"};
  if (std::string flag; RE2::PartialMatch(absl::StrJoin(spec.command(), " "), *kAlone, &flag)) {
    return Invalid("torchrun's ", absl::StripAsciiWhitespace(flag), " keeps the job's ",
                   spec.nodes(), " nodes from working together; leave it out");
  }
  return absl::OkStatus();
}

absl::Status CheckPolicies(const v1::JobSpec& spec) {
  constexpr int kMost = 1 << 30;
  RETURN_IF_ERROR(CheckRange("the number of CPUs", spec.cpus(), 0, kMost));
  RETURN_IF_ERROR(CheckRange("the microbatch", spec.microbatch(), 0, kMost));
  RETURN_IF_ERROR(CheckRange("the number of retries", spec.retry().retries(), 0, kMost));
  RETURN_IF_ERROR(
      CheckRange("the limit on attempts", spec.retry().max_attempts(), 0, kMaxAttempts));
  RETURN_IF_ERROR(
      CheckRange("the number of jobs to run after", spec.after_size(), 0, kMaxListSize));
  RETURN_IF_ERROR(CheckDuration("the timeout", spec.timeout()));
  RETURN_IF_ERROR(CheckDuration("the hang timeout", spec.hang().timeout()));
  RETURN_IF_ERROR(CheckDuration("the settle time", spec.shrink().settle_time()));
  RETURN_IF_ERROR(CheckDuration("the stop grace", spec.stop_grace()));
  return CheckDuration("the lease", spec.lease());
}

absl::Status CheckPackages(const v1::Packages& packages) {
  RETURN_IF_ERROR(
      CheckRange("the number of packages",
                 packages.pip_size() + packages.for_client_size() + packages.requirements_size(), 0,
                 kMaxListSize));
  for (const auto* list : {&packages.pip(), &packages.for_client()}) {
    for (const std::string& requirement : *list) {
      RETURN_IF_ERROR(CheckText("a requirement", requirement, kMaxPathSize));
      if (absl::StripAsciiWhitespace(requirement).empty() ||
          requirement.find_first_of("\r\n") != std::string::npos) {
        return Invalid("a requirement must be one line, such as 'timm>=1'");
      }
    }
  }
  for (const v1::RequirementsFile& file : packages.requirements()) {
    RETURN_IF_ERROR(CheckText("the path of a requirements file", file.path(), kMaxPathSize));
    if (std::ssize(file.content()) > MiB(1))
      return Invalid(Printable(file.path()), " is larger than 1 MiB");
  }
  const std::string& version = packages.python_version();
  if (version.size() > kMaxNameSize ||
      version.find_first_not_of("0123456789.") != std::string::npos) {
    return Invalid("the version of Python must be like 3.12");
  }
  return absl::OkStatus();
}

void FillDefaults(v1::JobSpec& spec) {
  const scheduler::Request defaults;
  if (!spec.has_umask()) spec.set_umask(022);
  if (spec.nodes() == 1) spec.clear_nodes();
  for (v1::MemoryRequest& memory : *spec.mutable_memory()) {
    if (memory.preferred_bytes() == 0) memory.set_preferred_bytes(memory.minimum_bytes());
  }
  v1::RetryPolicy& retry = *spec.mutable_retry();
  if (!retry.has_retries()) retry.set_retries(defaults.retries);
  if (retry.max_attempts() == 0) retry.set_max_attempts(defaults.max_attempts);
  if (!spec.hang().has_timeout()) {
    *spec.mutable_hang()->mutable_timeout() = ToProto(absl::Minutes(15));
    spec.mutable_hang()->set_idle_only(true);
  }
  if (!spec.shrink().has_settle_time()) {
    *spec.mutable_shrink()->mutable_settle_time() = ToProto(defaults.settle_time);
  }
  if (!spec.has_stop_grace()) *spec.mutable_stop_grace() = ToProto(absl::Seconds(10));
}

bool DescribesTerminal(std::string_view name) {
  return name == "COLUMNS" || name == "LINES" || name.starts_with("TQDM_");
}

void DropInherited(v1::JobSpec& spec) {
  auto& variables = *spec.mutable_environment();
  variables.erase(std::remove_if(variables.begin(), variables.end(),
                                 [](const auto& variable) { return variable.inherited(); }),
                  variables.end());
}

absl::Duration ZeroIsNever(const google::protobuf::Duration& proto) {
  const absl::Duration duration = FromProto(proto);
  return duration == absl::ZeroDuration() ? absl::InfiniteDuration() : duration;
}

std::optional<scheduler::Cap> CapOf(const v1::JobSpec& spec, v1::DeviceKind kind) {
  const auto memory = std::ranges::find(spec.memory(), kind, &v1::MemoryRequest::kind);
  if (memory == spec.memory().end()) return std::nullopt;
  return scheduler::Cap{memory->minimum_bytes(), memory->preferred_bytes(), memory->planned(),
                        memory->awaited_bytes()};
}

scheduler::GpuRequest ToGpuRequest(const v1::JobSpec& spec) {
  const v1::GpuRequest& gpu = spec.gpu();
  const bool any_kind = gpu.kind() == v1::DEVICE_KIND_UNSPECIFIED;
  scheduler::GpuRequest request{.count = std::max(1, gpu.count()),
                                .exclusive = gpu.exclusive(),
                                .insists = IsGpuKind(gpu.kind()) || gpu.count() > 0 ||
                                           gpu.exclusive() || DeclaresGpuMemory(spec),
                                .fallback_cpu = gpu.fallback_cpu()};
  for (const v1::DeviceKind kind : {v1::DEVICE_KIND_CUDA, v1::DEVICE_KIND_HIP}) {
    const std::optional<scheduler::Cap> cap = CapOf(spec, kind);
    // The trainer has a plan for just those kinds that it has a backend for.
    if ((any_kind || gpu.kind() == kind) && (cap || !spec.built_in() || spec.unplanned())) {
      request.kinds[static_cast<scheduler::DeviceKind>(kind)] = cap;
    }
  }
  // It trains the same on any device, and only chose a GPU because there was one.
  if (spec.built_in() && !request.insists) request.fallback_cpu = true;
  return request;
}

}  // namespace

absl::StatusOr<v1::JobSpec> NormalizeSpec(v1::JobSpec spec) {
  // Running a job without a field that a newer client set could do harm.
  const size_t size = spec.ByteSizeLong();
  spec.DiscardUnknownFields();
  if (spec.ByteSizeLong() != size) {
    return Invalid("the job asks for something that this server (" TRAINSHED_VERSION
                   ") does not know; restart it from the newer release");
  }
  RETURN_IF_ERROR(CheckText("the name", spec.name(), kMaxNameSize));
  RETURN_IF_ERROR(CheckText("the likeness", spec.likeness(), kMaxNameSize));
  RETURN_IF_ERROR(CheckCommand(spec));
  RETURN_IF_ERROR(CheckFolders(spec));
  RETURN_IF_ERROR(CheckMemory(spec));
  RETURN_IF_ERROR(CheckGpus(spec));
  RETURN_IF_ERROR(CheckNodes(spec));
  RETURN_IF_ERROR(CheckPolicies(spec));
  RETURN_IF_ERROR(CheckPackages(spec.packages()));
  if (!spec.notify().empty()) RETURN_IF_ERROR(ParseWebAddress(spec.notify()).status());
  if (spec.piped_input() && spec.has_terminal())
    return Invalid("a job with a terminal has no piped input");
  if (IsTrainerAlone(spec) && AsksForPackages(spec))
    return Invalid("the built-in trainer uses no Python packages");
  if (spec.has_checkout()) *spec.mutable_checkout() = ReadCheckout(spec.checkout());
  if (spec.checkout().commit().empty()) spec.clear_checkout();
  FillDefaults(spec);
  return spec;
}

void DropPlannedMemory(v1::JobSpec& spec) {
  spec.clear_unplanned();
  auto& memory = *spec.mutable_memory();
  memory.erase(std::remove_if(memory.begin(), memory.end(),
                              [](const auto& request) { return request.planned(); }),
               memory.end());
}

bool AsksForPackages(const v1::JobSpec& spec) {
  return !spec.packages().pip().empty() || !spec.packages().requirements().empty();
}

std::vector<std::string> InputJobs(const v1::JobSpec& spec) {
  std::vector<std::string> jobs;
  for (const v1::Mount& mount : spec.mounts()) {
    if (!mount.job().empty()) jobs.push_back(mount.job());
  }
  return jobs;
}

std::vector<std::string> AwaitedJobs(const v1::JobSpec& spec) {
  std::vector<std::string> jobs = InputJobs(spec);
  jobs.insert(jobs.end(), spec.after().begin(), spec.after().end());
  return jobs;
}

v1::JobSpec Redact(v1::JobSpec spec) {
  DropInherited(spec);
  spec.clear_process();
  for (v1::EnvironmentVariable& variable : *spec.mutable_environment()) variable.clear_value();
  spec.clear_notify();
  if (spec.has_checkout()) spec.mutable_checkout()->clear_diff();
  if (spec.has_packages()) {
    v1::Packages& packages = *spec.mutable_packages();
    for (std::string& requirement : *packages.mutable_pip())
      requirement = WithoutPasswords(requirement);
    for (v1::RequirementsFile& file : *packages.mutable_requirements()) file.clear_content();
  }
  // A fresh copy, since cleared fields keep their memory.
  return {spec};
}

bool IsSameRequest(v1::JobSpec a, v1::JobSpec b) {
  for (v1::JobSpec* spec : {&a, &b}) {
    std::map<std::string, std::string> named;
    for (const v1::EnvironmentVariable& variable : spec->environment()) {
      if (variable.inherited() || DescribesTerminal(variable.name())) continue;
      named[variable.name()] = variable.value();
    }
    spec->clear_environment();
    for (const auto& [name, value] : named) {
      v1::EnvironmentVariable& variable = *spec->add_environment();
      variable.set_name(name);
      variable.set_value(value);
    }
    // An empty policy says no more than none.
    if (spec->gpu().ByteSizeLong() == 0) spec->clear_gpu();
    // An upload's fingerprint is its digest without the files' times.
    if (spec->has_upload() && !spec->code_fingerprint().empty())
      spec->set_upload(spec->code_fingerprint());
    spec->clear_code_fingerprint();
    spec->clear_code();
    spec->clear_origin();
    spec->clear_checkpoint_key();
    spec->clear_process();
    spec->clear_umask();
    spec->clear_checkout();
    spec->clear_piped_input();
    spec->clear_default_python();
    std::ranges::sort(*spec->mutable_mounts(), {}, &v1::Mount::name);
    if (spec->has_terminal()) spec->mutable_terminal()->Clear();
    if (!AsksForPackages(*spec)) spec->clear_packages();
    if (spec->has_packages()) spec->mutable_packages()->clear_project();
    DropPlannedMemory(*spec);
  }
  return a.SerializeAsString() == b.SerializeAsString();
}

std::string CheckpointKeyOf(const v1::JobSpec& spec) {
  Hasher hasher;
  hasher.AddField(spec.checkpoint_key());
  for (const std::string& word : spec.command()) hasher.AddField(word);
  std::map<std::string_view, std::string_view> named;
  for (const v1::EnvironmentVariable& variable : spec.environment()) {
    const std::string& name = variable.name();
    // Neither a new token nor another terminal makes it another training run.
    if (!variable.inherited() && !LooksSecret(name) && !DescribesTerminal(name)) {
      named[name] = variable.value();
    }
  }
  for (const auto& [name, value] : named) hasher.AddField(absl::StrCat(name, "=", value));
  return std::move(hasher).Finish().substr(0, 16);
}

absl::StatusOr<scheduler::UpdateRequested> ToUpdate(const v1::UpdateJobRequest& request) {
  RETURN_IF_ERROR(CheckDuration("the timeout", request.timeout()));
  scheduler::UpdateRequested update;
  if (request.has_priority()) update.priority = request.priority();
  if (request.has_timeout()) update.timeout = ZeroIsNever(request.timeout());
  if (request.has_suspended()) update.suspended = request.suspended();
  if (request.has_idle()) update.idle = request.idle();
  return update;
}

scheduler::Request ToRequest(std::string owner, const v1::JobSpec& spec, std::string profile_key) {
  scheduler::Request request{
      .profile_key = std::move(profile_key),
      .memory = CapOf(spec, v1::DEVICE_KIND_HOST),
      .memory_is_for_cpu = std::ranges::any_of(spec.memory(), &v1::MemoryRequest::cpu_only),
      .gpu = ToGpuRequest(spec),
      .cpus = spec.cpus(),
      .priority = spec.priority(),
      .retries = spec.retry().retries(),
      .max_attempts = spec.retry().max_attempts(),
      .on_demand = spec.retry().on_demand(),
      .settle_time = ZeroIsNever(spec.shrink().settle_time()),
      .timeout = ZeroIsNever(spec.timeout()),
      .lease = ZeroIsNever(spec.lease()),
      .owner = std::move(owner),
      .has_environment = spec.has_packages(),
      .preemptible = spec.preemptible(),
      .interactive = spec.has_terminal(),
      .group = static_cast<int64_t>(ParseGroupId(spec.run().group()).value_or(GroupId{0})),
      .max_parallel = spec.run().max_parallel(),
      .nodes = std::max(1, spec.nodes()),
      .unplanned = spec.unplanned()};
  // No plan covers the driving program's own data, so it must not be held to one.
  if (DrivesTrainer(spec) && request.memory && request.memory->planned) {
    request.expected_memory = std::exchange(request.memory, std::nullopt);
  }
  for (const std::string& text : AwaitedJobs(spec)) {
    if (const absl::StatusOr<JobId> id = ParseJobId(text); id.ok()) request.after.push_back(*id);
  }
  return request;
}

}  // namespace trainshed::server
