#include "worker/process/environment.h"

#include <pwd.h>
#include <unistd.h>

#include <algorithm>
#include <array>

#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_split.h"
#include "base/home.h"
#include "base/process.h"
#include "base/rpc/trainer_job.h"
#include "base/spawn.h"
#include "base/status_macros.h"
#include "base/text.h"
#include "worker/gpu/gpu_environment.h"
#include "worker/process/collectives.h"
#include "worker/process/copy_paths.h"
#include "worker/process/preload.h"
#include "worker/process/process_tree.h"
#include "worker/tracer/trace.h"

namespace trainshed::worker {
namespace {

using Environment = std::map<std::string, std::string>;

constexpr std::array kThreadVariables = {"OMP_NUM_THREADS",        "MKL_NUM_THREADS",
                                         "OPENBLAS_NUM_THREADS",   "NUMEXPR_NUM_THREADS",
                                         "TF_NUM_INTRAOP_THREADS", "TF_NUM_INTEROP_THREADS"};
// Hiding a shorter value, such as "1" or "cpu", would garble messages and protect nothing.
constexpr size_t kShortestSecret = 6;

// The image's variables, and those that the cluster has added.
void AddContainerVariables(Environment& environment) {
  for (const std::string& variable : OwnEnvironment()) {
    environment.insert(
        std::pair<std::string, std::string>(absl::StrSplit(variable, absl::MaxSplits('=', 1))));
  }
}

// A thread count that the job names beats --cpus, which beats one that it merely inherits, which
// beats its share of the CPUs.
void SizeThreadPools(const v1::ClaimAttemptResponse& claim_response, Invocation& invocation) {
  const v1::JobSpec& spec = claim_response.spec();
  const int threads = claim_response.threads();
  // One library's variable can outrank another's, so a share sets all of them or none.
  const auto is_set = [&](const char* name) { return invocation.environment.contains(name); };
  if (spec.cpus() == 0) {
    if (std::ranges::any_of(kThreadVariables, is_set)) return;
    invocation.pool_threads = threads > 0 ? threads : UsableCpus();
  }
  for (const char* name : kThreadVariables) {
    const bool named = std::ranges::any_of(spec.environment(), [&](const auto& variable) {
      return !variable.inherited() && variable.name() == name;
    });
    if (threads > 0 && !named) invocation.environment[name] = absl::StrCat(threads);
  }
}

void AddDefaults(const Path& home, Environment& environment) {
  environment.try_emplace("PATH", "/usr/local/bin:/usr/bin:/bin");
  const bool has_home = environment.contains("HOME");
  if (!home.empty()) environment.try_emplace("HOME", home.native());
  if (const passwd* user = has_home ? nullptr : getpwuid(geteuid())) {
    environment.try_emplace("HOME", user->pw_dir);
    environment.try_emplace("USER", user->pw_name);
    environment.try_emplace("LOGNAME", user->pw_name);
  }
  environment.try_emplace("PYTHONUNBUFFERED", "1");
  // Python then prints its stacks at a native crash, and when we abort it for a hang.
  environment.try_emplace("PYTHONFAULTHANDLER", "1");
}

// Lets any script report and save checkpoints. A job that runs a function or a kernel brings the
// client's own version of the package, and any other gets this worker's.
absl::Status SupplyPythonPackages(const Workspace& workspace, Environment& environment) {
  Path packages = workspace.folders.input() / ".trainshed/site-packages";
  if (!Exists(packages)) {
    const absl::StatusOr<Path> installed = InstalledLibrary(kSuppliedPackagesName);
    if (!installed.ok()) return absl::InternalError(installed.status().message());
    // A link, so that no variable of the job shows where Trainshed is installed.
    packages = workspace.folders.trace() / kSuppliedPackagesName;
    if (symlink(installed->c_str(), packages.c_str()) != 0) return ErrnoError("make", packages);
  }
  std::string& search_path = environment["PYTHONPATH"];
  absl::StrAppend(&search_path, search_path.empty() ? "" : ":", packages.native());
  return absl::OkStatus();
}

void AddOwnVariables(const v1::ClaimAttemptResponse& claim_response, const Workspace& workspace,
                     Environment& environment) {
  environment["PWD"] = workspace.workdir.native();
  environment["TRAINSHED_JOB_ID"] = claim_response.job_id();
  environment["TRAINSHED_ATTEMPT"] = absl::StrCat(claim_response.attempt());
  environment["TRAINSHED_CHECKPOINT_DIR"] = workspace.checkpoints.native();
  environment["TRAINSHED_OUTPUT_DIR"] = workspace.folders.output().native();
  environment["TRAINSHED_CHANNEL"] = workspace.folders.channel().native();
  environment["TRAINSHED_METRICS"] = workspace.folders.metrics().native();
  environment["TRAINSHED_HOST_BUDGET_BYTES"] =
      absl::StrCat(claim_response.orders().host_budget_bytes());
  // These may have been inherited from the job that submitted this one.
  environment.erase(kGuestVariable);
  environment.erase("TRAINSHED_HOST_CAP_BYTES");
  if (claim_response.hard_cap() || claim_response.placed_elsewhere()) {
    environment["TRAINSHED_HOST_CAP_BYTES"] = environment["TRAINSHED_HOST_BUDGET_BYTES"];
  }
  environment.erase("TRAINSHED_CHECKPOINT_KEY");
  if (!claim_response.spec().checkpoint_dir().empty() &&
      !claim_response.spec().checkpoint_key().empty()) {
    environment["TRAINSHED_CHECKPOINT_KEY"] = claim_response.spec().checkpoint_key();
  }
  environment.erase("TRAINSHED_INPUT_DIR");
  if (!claim_response.spec().inputs().empty())
    environment["TRAINSHED_INPUT_DIR"] = workspace.folders.input().native();
  environment.erase("TRAINSHED_NODES");
  environment.erase("TRAINSHED_NODE_RANK");
  if (claim_response.workers() > 1) {
    environment["TRAINSHED_NODES"] = absl::StrCat(claim_response.workers());
    environment["TRAINSHED_NODE_RANK"] = absl::StrCat(claim_response.rank());
  }
  environment.erase("TRAINSHED_MICROBATCH");
  if (claim_response.microbatch() > 0)
    environment["TRAINSHED_MICROBATCH"] = absl::StrCat(claim_response.microbatch());
}

// Whether the trainer should fit itself to the host budget. That would be for nothing if the
// budget can grow, unless it is short of the plan because the host has no more.
bool BindsTrainer(const v1::ClaimAttemptResponse& claim_response) {
  const auto is_short = [&](const v1::MemoryRequest& memory) {
    return memory.kind() == v1::DEVICE_KIND_HOST && claim_response.gpus().empty() &&
           claim_response.orders().host_budget_bytes() < memory.preferred_bytes();
  };
  return claim_response.hard_cap() || std::ranges::any_of(claim_response.spec().memory(), is_short);
}

}  // namespace

absl::StatusOr<Invocation> PlanInvocation(const v1::ClaimAttemptResponse& claim_response,
                                          const Workspace& workspace) {
  const v1::JobSpec& spec = claim_response.spec();
  Invocation invocation{.command = {spec.command().begin(), spec.command().end()}};
  Environment& environment = invocation.environment;
  if (claim_response.placed_elsewhere()) AddContainerVariables(environment);
  for (const v1::EnvironmentVariable& variable : spec.environment()) {
    // The caller's PATH and the like mean nothing in an image.
    if (variable.inherited() && claim_response.placed_elsewhere()) continue;
    environment[variable.name()] = variable.value();
  }
  SizeThreadPools(claim_response, invocation);
  AddDefaults(workspace.home, environment);
  if (spec.has_upload() && !spec.origin().empty()) {
    RETURN_IF_ERROR(LeadToCopy(spec, workspace, invocation));
  }
  AddOwnVariables(claim_response, workspace, environment);
  RETURN_IF_ERROR(SupplyPythonPackages(workspace, environment));
  DropInheritedLibraries(environment);
  RETURN_IF_ERROR(Preload(kTracerLibraryName, environment));
  environment[tracer::kTableVariable] = Trace(workspace.folders).table().native();
  RETURN_IF_ERROR(AddGpuVariables(claim_response, workspace.folders.guard_tally(), environment));
  if (claim_response.workers() <= 1) {
    invocation.port_claim = AddRendezvousPort(invocation.command, environment);
  }
  if (spec.built_in()) {
    ASSIGN_OR_RETURN(const Path trainer, SiblingProgram("trainshed-trainer"));
    invocation.command[TrainerPlace(spec)] = trainer.native();
    if (!BindsTrainer(claim_response)) environment["TRAINSHED_HOST_BUDGET_BYTES"] = "0";
  }
  return invocation;
}

std::vector<std::pair<std::string, std::string>> SecretsOf(const v1::JobSpec& spec) {
  std::vector<std::pair<std::string, std::string>> secrets;
  for (const v1::EnvironmentVariable& variable : spec.environment()) {
    const bool looks_secret = LooksSecret(variable.name());
    if ((!variable.inherited() || looks_secret) && variable.value().size() >= kShortestSecret) {
      secrets.emplace_back(variable.name(), variable.value());
    }
  }
  return secrets;
}

}  // namespace trainshed::worker
