#include "client/cli/job_flags.h"

#include <sched.h>
#include <sys/resource.h>
#include <sys/stat.h>
#include <unistd.h>

#include <array>
#include <cstdlib>
#include <limits>
#include <utility>

#include "absl/strings/ascii.h"
#include "absl/strings/match.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/strip.h"
#include "base/folder.h"
#include "base/rpc/time.h"
#include "base/rpc/web_address.h"
#include "base/spawn.h"
#include "base/status_macros.h"
#include "base/text.h"
#include "base/text_file.h"

namespace trainshed {
namespace {

absl::Status Refuse(std::string_view value, std::string_view problem) {
  return absl::InvalidArgumentError(absl::StrCat("'", Printable(value), "' ", problem));
}

absl::StatusOr<int> ParseInteger(std::string_view text,
                                 int minimum = std::numeric_limits<int>::min()) {
  int number = 0;
  if (!absl::SimpleAtoi(text, &number)) return Refuse(text, "is not a whole number in range");
  if (number < minimum) return Refuse(text, absl::StrCat("is less than ", minimum));
  return number;
}

absl::Status SetDuration(std::string_view text, google::protobuf::Duration* field) {
  ASSIGN_OR_RETURN(const absl::Duration duration, ParseDuration(text));
  *field = ToProto(duration);
  return absl::OkStatus();
}

absl::StatusOr<std::string> ServerPath(std::string_view text, const JobRequest& request) {
  if (request.reach == Reach::kNetwork && !text.empty() && !text.starts_with('/')) {
    return Refuse(text, "must be an absolute path on the server");
  }
  return AbsolutePath(text);
}

// A path, or one that starts with the operator's name for a data folder, which the server looks up.
absl::StatusOr<std::string> DataPath(std::string_view text, const JobRequest& request) {
  const bool is_path = text.empty() || absl::StrContains("/.~", text.front()) ||
                       (request.reach == Reach::kSocket && Exists(text.substr(0, text.find('/'))));
  return is_path ? ServerPath(text, request) : std::string(absl::StripSuffix(text, "/"));
}

v1::EnvironmentVariable* AddVariable(std::string_view name, std::string_view value,
                                     v1::JobSpec& spec) {
  v1::EnvironmentVariable* variable = spec.add_environment();
  variable->set_name(name);
  variable->set_value(value);
  return variable;
}

absl::StatusOr<Bytes> ParseCap(std::string_view text) {
  ASSIGN_OR_RETURN(const Bytes size, ParseSize(text));
  if (size == 0) return Refuse(text, "is no memory at all");
  return size;
}

void AddCap(v1::DeviceKind kind, Bytes size, v1::JobSpec& spec) {
  v1::MemoryRequest* memory = spec.add_memory();
  memory->set_kind(kind);
  memory->set_minimum_bytes(size);
}

absl::Status ApplyMemory(std::string_view value, JobRequest& request) {
  ASSIGN_OR_RETURN(const Bytes size, ParseCap(value));
  request.spec.clear_memory();
  AddCap(v1::DEVICE_KIND_HOST, size, request.spec);
  return absl::OkStatus();
}

absl::Status ApplyDevice(std::string_view value, JobRequest& request) {
  const std::string word = absl::AsciiStrToLower(absl::StripAsciiWhitespace(value));
  for (const auto& [name, kind] : kDeviceWords) {
    if (word != name) continue;
    request.spec.mutable_gpu()->set_kind(kind);
    return absl::OkStatus();
  }
  const std::string_view hint = word == "gpu" ? "; for a GPU of either kind, write --gpus 1"
                                : word.find_first_of("0123456789") != std::string::npos
                                    ? "; the server chooses which GPU"
                                    : "";
  return Refuse(value, absl::StrCat("is not auto, cpu, cuda or hip", hint));
}

absl::Status ApplyGpus(std::string_view value, JobRequest& request) {
  if (absl::StrContains(value, ',')) {
    return Refuse(value, "is a list; write how many GPUs, and the server chooses which");
  }
  ASSIGN_OR_RETURN(request.gpus, ParseInteger(value, 0));
  return absl::OkStatus();
}

// The first flag that makes the job insist on a GPU. Empty if there is none.
std::string_view GpuDemand(const JobRequest& request) {
  const v1::GpuRequest& gpu = request.spec.gpu();
  if (gpu.kind() == v1::DEVICE_KIND_CUDA) return "--device cuda";
  if (gpu.kind() == v1::DEVICE_KIND_HIP) return "--device hip";
  if (request.gpus > 0) return "--gpus";
  if (request.gpu_memory) return "--gpu-memory";
  return gpu.exclusive() ? "--exclusive" : "";
}

absl::Status CombineGpuFlags(JobRequest& request) {
  const v1::DeviceKind named = request.spec.gpu().kind();
  if (named == v1::DEVICE_KIND_HOST || request.gpus == 0) {
    if (const std::string_view demand = GpuDemand(request); !demand.empty()) {
      return absl::InvalidArgumentError(
          absl::StrCat(request.gpus == 0 ? "--gpus 0" : "--device cpu",
                       " gives a job no GPU, so it cannot be combined with ", demand));
    }
    request.spec.mutable_gpu()->set_kind(v1::DEVICE_KIND_HOST);
    return absl::OkStatus();
  }
  if (request.gpus) request.spec.mutable_gpu()->set_count(*request.gpus);
  for (const v1::DeviceKind kind : {v1::DEVICE_KIND_CUDA, v1::DEVICE_KIND_HIP}) {
    const bool possible = named == kind || named == v1::DEVICE_KIND_UNSPECIFIED;
    if (request.gpu_memory && possible) AddCap(kind, *request.gpu_memory, request.spec);
  }
  return absl::OkStatus();
}

absl::Status ApplyEnv(std::string_view value, JobRequest& request) {
  const size_t equals = value.find('=');
  const std::string name(value.substr(0, equals));
  // The rest is not shown, since it may be a secret.
  if (name.empty()) return absl::InvalidArgumentError("the variable has no name");
  if (equals != std::string_view::npos) {
    AddVariable(name, value.substr(equals + 1), request.spec);
  } else if (const char* own = std::getenv(name.c_str()); own != nullptr) {
    AddVariable(name, own, request.spec);
  } else {
    return Refuse(name, "is not set here; export it, or write NAME=VALUE");
  }
  return absl::OkStatus();
}

absl::Status ApplyPython(std::string_view value, JobRequest& request) {
  // An environment, such as ".venv".
  const bool is_here = request.reach == Reach::kSocket && Exists(Path(value) / "bin/python");
  const bool is_path = value.empty() || absl::StrContains(value, '/') || is_here;
  std::string python(value);
  if (is_path) {
    ASSIGN_OR_RETURN(python, ServerPath(value, request));
  }
  request.spec.set_python(python);
  return absl::OkStatus();
}

// Adds a mount with the name that follows the last colon, and returns what comes before that.
absl::StatusOr<std::string_view> AddMount(std::string_view value, std::string_view form,
                                          JobRequest& request) {
  const size_t colon = value.rfind(':');
  if (colon == std::string_view::npos || colon == 0 || colon + 1 == value.size()) {
    return Refuse(value, absl::StrCat("is not ", form));
  }
  const std::string_view name =
      absl::StripSuffix(absl::StripPrefix(value.substr(colon + 1), "./"), "/");
  RETURN_IF_ERROR(CheckRelativePath(name));
  request.spec.add_mounts()->set_name(name);
  request.upload = true;
  return value.substr(0, colon);
}

absl::Status ApplyMount(std::string_view value, JobRequest& request) {
  ASSIGN_OR_RETURN(const std::string_view path,
                   AddMount(value, "SERVER_PATH:NAME, such as /data/imagenet:data", request));
  ASSIGN_OR_RETURN(*request.spec.mutable_mounts()->rbegin()->mutable_server_path(),
                   DataPath(path, request));
  return absl::OkStatus();
}

absl::Status ApplyInput(std::string_view value, JobRequest& request) {
  ASSIGN_OR_RETURN(const std::string_view job, AddMount(value, "ID:NAME, such as 7:data", request));
  request.spec.mutable_mounts()->rbegin()->set_job(EscapeStrayBytes(job));
  return absl::OkStatus();
}

absl::Status ApplyRequirements(std::string_view value, JobRequest& request) {
  ASSIGN_OR_RETURN(const Path path, AbsolutePath(value));
  ASSIGN_OR_RETURN(const Path here, CurrentFolder());
  if (std::error_code error;
      std::filesystem::file_size(path, error) > static_cast<uintmax_t>(MiB(1)) && !error) {
    return Refuse(value, "is larger than 1 MiB");
  }
  v1::RequirementsFile& file = *request.spec.mutable_packages()->add_requirements();
  file.set_path(path.lexically_normal().lexically_relative(here).native());
  ASSIGN_OR_RETURN(*file.mutable_content(), ReadFile(path));
  return absl::OkStatus();
}

template <void (v1::JobSpec::*kSetter)(int32_t), int kMinimum = std::numeric_limits<int>::min()>
absl::Status ApplyInteger(std::string_view value, JobRequest& request) {
  ASSIGN_OR_RETURN(const int number, ParseInteger(value, kMinimum));
  (request.spec.*kSetter)(number);
  return absl::OkStatus();
}

constexpr auto kJobFlags = std::to_array<JobFlag>({
    {"--name", "NAME", "A label for the job",
     [](std::string_view value, JobRequest& request) {
       request.spec.set_name(EscapeStrayBytes(value));
       return absl::OkStatus();
     }},
    {"--memory", "SIZE", "A hard cap on host memory, such as 4G (default: a budget that grows)",
     ApplyMemory},
    {"--gpu-memory", "SIZE", "A hard cap on each of its GPUs (default: a budget that grows)",
     [](std::string_view value, JobRequest& request) -> absl::Status {
       ASSIGN_OR_RETURN(request.gpu_memory, ParseCap(value));
       return absl::OkStatus();
     }},
    {"--device", "KIND", "auto, cpu, cuda or hip (default auto: a GPU if there is one)",
     ApplyDevice},
    {"--gpus", "N", "How many GPUs, all at once or none (0: the CPU)", ApplyGpus},
    {"--exclusive", "", "Share its GPUs with no other job",
     [](std::string_view, JobRequest& request) {
       request.spec.mutable_gpu()->set_exclusive(true);
       return absl::OkStatus();
     }},
    {"--fallback-cpu", "", "Run on the CPU if no GPU could take it, or the GPU cannot run it",
     [](std::string_view, JobRequest& request) {
       request.spec.mutable_gpu()->set_fallback_cpu(true);
       return absl::OkStatus();
     }},
    {"--nodes", "N", "On Kubernetes: run on N nodes at once, each with these GPUs and budgets",
     ApplyInteger<&v1::JobSpec::set_nodes, 1>},
    {"--cpus", "N", "CPUs to reserve, and the size of the job's thread pools",
     ApplyInteger<&v1::JobSpec::set_cpus, 0>},
    {"--retries", "N", "Crashes to retry with no progress between (default 3; 0 never reruns)",
     [](std::string_view value, JobRequest& request) -> absl::Status {
       ASSIGN_OR_RETURN(const int retries, ParseInteger(value, 0));
       request.spec.mutable_retry()->set_retries(retries);
       return absl::OkStatus();
     }},
    {"--timeout", "DURATION", "Running time allowed over all attempts, such as 1h30m",
     [](std::string_view value, JobRequest& request) {
       return SetDuration(value, request.spec.mutable_timeout());
     }},
    {"--hang-timeout", "DURATION",
     "Silence that counts as a hang, even with a busy CPU (default: 15m, idle; 0: never)",
     [](std::string_view value, JobRequest& request) {
       return SetDuration(value, request.spec.mutable_hang()->mutable_timeout());
     }},
    {"--stop-grace", "DURATION", "Time from SIGTERM to SIGKILL when it is stopped (default 10s)",
     [](std::string_view value, JobRequest& request) {
       return SetDuration(value, request.spec.mutable_stop_grace());
     }},
    {"--checkpoint-dir", "PATH", "Where the script already saves, relative to the job's folder",
     [](std::string_view value, JobRequest& request) {
       request.spec.set_checkpoint_dir(value);
       return absl::OkStatus();
     }},
    {"--microbatch", "N", "The first TRAINSHED_MICROBATCH, halved when memory runs out",
     ApplyInteger<&v1::JobSpec::set_microbatch, 1>},
    {"--priority", "N", "Higher starts first (default 0)",
     ApplyInteger<&v1::JobSpec::set_priority>},
    {"--preemptible", "",
     "Make way for your higher priorities, and for users under their fair share",
     [](std::string_view, JobRequest& request) {
       request.spec.set_preemptible(true);
       return absl::OkStatus();
     }},
    {"--after", "ID", "Start only once this job has succeeded (repeatable)",
     [](std::string_view value, JobRequest& request) {
       request.spec.add_after(EscapeStrayBytes(value));
       return absl::OkStatus();
     }},
    {"--input", "ID:NAME",
     "Show that job's results, read-only, as NAME (repeatable; implies --after and --upload)",
     ApplyInput},
    {"--env", "NAME[=VALUE]", "Set a variable, or pass on your own value of it (repeatable)",
     ApplyEnv},
    {"--python", "NAME|PATH",
     "The Python interpreter or environment to use, or one that the server names", ApplyPython},
    {"--requirements", "FILE",
     "Add the packages that this file lists to that Python's (repeatable)", ApplyRequirements},
    {"--pip", "SPEC", "Add a package, such as 'timm>=1' (repeatable)",
     [](std::string_view value, JobRequest& request) {
       request.spec.mutable_packages()->add_pip(EscapeStrayBytes(value));
       return absl::OkStatus();
     }},
    {"--image", "IMAGE", "The container image to run in, on Kubernetes",
     [](std::string_view value, JobRequest& request) {
       request.spec.set_image(EscapeStrayBytes(value));
       return absl::OkStatus();
     }},
    {"--in-place", "", "Run in this folder (the default on a local socket)",
     [](std::string_view, JobRequest& request) {
       request.in_place = true;
       return absl::OkStatus();
     }},
    {"--upload", "", "Run in a private copy of this folder (the default over a network)",
     [](std::string_view, JobRequest& request) {
       request.upload = true;
       return absl::OkStatus();
     }},
    {"--live-code", "", "In place: read sources and configuration as they are, not as submitted",
     [](std::string_view, JobRequest& request) {
       request.spec.set_live_code(true);
       return absl::OkStatus();
     }},
    {"--workdir", "SERVER_PATH", "Run in place in another folder, or in a named data folder",
     [](std::string_view value, JobRequest& request) -> absl::Status {
       ASSIGN_OR_RETURN(*request.spec.mutable_workdir(), DataPath(value, request));
       request.in_place = true;
       return absl::OkStatus();
     }},
    {"--mount", "SERVER_PATH:NAME",
     "Link a path or a named data folder into the private copy (repeatable; implies --upload)",
     ApplyMount},
    {"--settle-time", "DURATION",
     "Shrink a first-run budget once the peak has stood this long (default 20s; 0: never)",
     [](std::string_view value, JobRequest& request) {
       return SetDuration(value, request.spec.mutable_shrink()->mutable_settle_time());
     }},
    {"--notify", "URL", "Post how the job ended there, as Slack and ntfy take it",
     [](std::string_view value, JobRequest& request) {
       request.spec.set_notify(EscapeStrayBytes(value));
       return ParseWebAddress(value).status();
     }},
    {"--idempotency-key", "KEY", "Repeating a submit with this key gives the same job",
     [](std::string_view value, JobRequest& request) {
       request.idempotency_key = value;
       return absl::OkStatus();
     }},
});

// The job writes to pipes, so this is all that its progress bars learn of the terminal.
void DescribeTerminal(TerminalSize terminal, v1::JobSpec& spec) {
  if (terminal.columns <= 1 || terminal.lines <= 1) return;
  const auto add = [&](const char* name, int size) {
    AddVariable(name, absl::StrCat(size), spec)->set_inherited(true);
  };
  add("COLUMNS", terminal.columns);
  add("LINES", terminal.lines);
  // Newer versions of tqdm read only their own variables. On a terminal they leave one spare, too.
  if (std::getenv("TQDM_NCOLS") == nullptr) add("TQDM_NCOLS", terminal.columns - 1);
  if (std::getenv("TQDM_NROWS") == nullptr) add("TQDM_NROWS", terminal.lines - 1);
}

void InheritFromCaller(v1::JobSpec& spec) {
  for (const std::string_view variable : OwnEnvironment()) {
    const size_t equals = variable.find('=');
    if (equals == 0 || equals == std::string_view::npos) continue;
    const std::string_view name = variable.substr(0, equals);
    if (name == "TRAINSHED_TOKEN") continue;
    AddVariable(name, variable.substr(equals + 1), spec)->set_inherited(true);
  }
  const mode_t mask = umask(0);
  umask(mask);
  spec.set_umask(mask);

  v1::ProcessSettings& settings = *spec.mutable_process();
  settings.set_nice(getpriority(PRIO_PROCESS, 0));
  cpu_set_t cpus;
  CPU_ZERO(&cpus);
  sched_getaffinity(0, sizeof cpus, &cpus);
  for (int cpu = 0; cpu < CPU_SETSIZE; ++cpu) {
    if (CPU_ISSET(cpu, &cpus)) settings.add_cpus(cpu);
  }
  for (int resource = 0; resource < RLIMIT_NLIMITS; ++resource) {
    rlimit own{};
    if (getrlimit(static_cast<__rlimit_resource>(resource), &own) != 0) continue;
    v1::ResourceLimit& limit = *settings.add_limits();
    limit.set_resource(resource);
    limit.set_soft(own.rlim_cur);
    limit.set_hard(own.rlim_max);
  }
}

absl::StatusOr<JobRequest> ReadFlags(const std::vector<JobFlagValue>& flags,
                                     const std::vector<std::string>& command, TerminalSize terminal,
                                     Reach reach) {
  JobRequest request{.reach = reach};
  if (reach == Reach::kSocket) InheritFromCaller(request.spec);
  DescribeTerminal(terminal, request.spec);
  for (const auto& [flag, value] : flags) {
    if (const absl::Status status = flag->apply(value, request); !status.ok()) {
      return absl::InvalidArgumentError(absl::StrCat(flag->name, ": ", status.message()));
    }
  }
  RETURN_IF_ERROR(CombineGpuFlags(request));
  request.spec.mutable_command()->Assign(command.begin(), command.end());
  if (request.upload && request.in_place) {
    return absl::InvalidArgumentError(
        "--upload, --mount and --input give a job a private folder, so they cannot be combined "
        "with --in-place or --workdir");
  }
  return request;
}

absl::Status RunInPlace(JobRequest& request) {
  if (request.spec.has_workdir()) return absl::OkStatus();
  ASSIGN_OR_RETURN(const Path folder, CurrentFolder());
  request.spec.set_workdir(folder.native());
  return absl::OkStatus();
}

}  // namespace

std::span<const JobFlag> JobFlags() { return kJobFlags; }

absl::StatusOr<JobRequest> MakeJobRequest(const std::vector<JobFlagValue>& flags,
                                          const std::vector<std::string>& command,
                                          TerminalSize terminal, Reach reach) {
  ASSIGN_OR_RETURN(JobRequest request, ReadFlags(flags, command, terminal, reach));
  if (command.empty()) {
    return absl::InvalidArgumentError(
        "the command is missing; write it after the flags, such as: -- python train.py");
  }
  if (reach == Reach::kNetwork) request.upload = !request.in_place;
  if (request.upload) return request;
  RETURN_IF_ERROR(RunInPlace(request));
  return request;
}

absl::StatusOr<JobRequest> MakeJobChanges(const std::vector<JobFlagValue>& flags,
                                          const std::vector<std::string>& command, Reach reach) {
  ASSIGN_OR_RETURN(JobRequest request, ReadFlags(flags, command, {}, reach));
  if (request.in_place) RETURN_IF_ERROR(RunInPlace(request));
  return request;
}

absl::StatusOr<Path> CurrentFolder() {
  std::error_code error;
  Path folder = std::filesystem::current_path(error);
  if (error) return absl::ErrnoToStatus(error.value(), "cannot find the current folder");
  return folder;
}

absl::StatusOr<std::string> AbsolutePath(std::string_view text) {
  if (text.empty()) return absl::InvalidArgumentError("the path is empty");
  Path path = text;
  // The shell leaves the tilde in --flag=~/path.
  const char* user_home = std::getenv("HOME");
  if (user_home != nullptr && absl::ConsumePrefix(&text, "~/")) path = Path(user_home) / text;
  Path absolute;
  if (path.is_relative()) {
    ASSIGN_OR_RETURN(absolute, CurrentFolder());
  }
  for (const Path& part : path) {
    if (!part.empty() && part != ".") absolute /= part;
  }
  return absolute.native();
}

}  // namespace trainshed
