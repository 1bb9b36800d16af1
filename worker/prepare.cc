#include "worker/prepare.h"

#include <sys/resource.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>

#include "absl/log/log.h"
#include "absl/strings/ascii.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_split.h"
#include "base/code_fingerprint.h"
#include "base/home.h"
#include "base/rpc/results.h"
#include "base/rpc/trainer_job.h"
#include "base/status_macros.h"
#include "base/text.h"
#include "worker/cache/shared_results.h"
#include "worker/files/checkpoints.h"
#include "worker/gang/barrier.h"
#include "worker/packages/packages.h"
#include "worker/process/launch.h"
#include "worker/process/python.h"
#include "worker/step.h"

namespace trainshed::worker {
namespace {

void WarnOfSurprises(const AttemptContext& context) {
  const v1::JobSpec& spec = context.claim_response->spec();
  if (!context.claim_response->notice().empty())
    context.spool->Notice(context.claim_response->notice());
  if (spec.has_workdir() && spec.code().empty() && !spec.code_fingerprint().empty() &&
      spec.code_fingerprint() !=
          CodeFingerprint(spec.workdir(), {spec.command().begin(), spec.command().end()})) {
    context.spool->Notice(
        absl::StrCat("The code in ", Printable(spec.workdir()),
                     " has changed since the submit; this attempt runs it as it is now."));
  }
  if (const int nice = getpriority(PRIO_PROCESS, 0);
      spec.has_process() && spec.process().nice() < nice && geteuid() != 0) {
    context.spool->Notice(absl::StrCat("The job runs with nice ", nice,
                                       ", as the server was started so and may not raise it."));
  }
  if (context.claim_response->attempt() > 1 && !context.claim_response->previous().resumed() &&
      !HasCheckpoint(context.workspace->checkpoints)) {
    context.spool->Notice(absl::StrCat(
        "This attempt may be starting over: ",
        spec.checkpoint_dir().empty()
            ? "no checkpoint was seen. If the script saves any, name their folder with "
              "--checkpoint-dir."
            : absl::StrCat(Printable(spec.checkpoint_dir()), " holds no checkpoint.")));
  }
}

// The kernel reads a script's first line itself, from the real file, which may have changed or
// gone.
void RunScriptAsSubmitted(const store::v1::CodeSnapshot& code, const Path& workdir,
                          std::vector<std::string>& command) {
  if (command[0].find('/') == std::string::npos) return;
  std::error_code ignored;
  const Path script = std::filesystem::weakly_canonical(workdir / command[0], ignored);
  const auto file = std::ranges::find(code.files(), script.native(), &store::v1::CodeFile::path);
  if (file == code.files().end() || !file->content().starts_with("#!") ||
      (file->mode() & S_IXUSR) == 0 || ReadFile(script).value_or("") == file->content()) {
    return;
  }
  const std::string line = file->content().substr(2, file->content().find('\n') - 2);
  const std::vector<std::string> interpreter =
      absl::StrSplit(absl::StripAsciiWhitespace(line), absl::MaxSplits(' ', 1));
  command.insert(command.begin(), interpreter.begin(), interpreter.end());
}

// This and the next return whether they have added to the cache.
absl::StatusOr<bool> ShareInputs(const AttemptContext& context, Chore& chore, Prepared& prepared) {
  bool copied = false;
  for (const v1::Mount& mount : context.claim_response->spec().mounts()) {
    if (mount.job().empty()) continue;
    ASSIGN_OR_RETURN(SharedResults shared, ShareResults(mount.job(), context.workspace->cache,
                                                        context.link->files(), chore));
    if (shared.file_count == 0 && !context.claim_response->prepare_only()) {
      context.spool->Notice(absl::StrCat(
          "Job ", mount.job(), " has no results, so ", Printable(mount.name()),
          " is empty. A job that runs in place has only what it writes to TRAINSHED_OUTPUT_DIR."));
    }
    copied = copied || shared.copied;
    prepared.held.push_back(std::move(shared.entry));
  }
  return copied;
}

absl::Status ShowLightningsProgress(const Workspace& workspace, Invocation& invocation) {
  const absl::StatusOr<Path> tools = InstalledLibrary(kToolsName);
  const auto has = [&](const char* package) {
    return HasPackage(invocation, workspace.workdir, package);
  };
  if (!tools.ok() || (!has("lightning") && !has("pytorch_lightning"))) return absl::OkStatus();
  // A link, so that no variable of the job shows where Trainshed is installed.
  const Path link = workspace.folders.trace() / "callbacks";
  if (symlink((*tools / "lightning").c_str(), link.c_str()) != 0) return ErrnoError("make", link);
  // Before the last folder, which supplies `trainshed`.
  std::string& search_path = invocation.environment["PYTHONPATH"];
  search_path.insert(search_path.rfind(':') + 1, link.native() + ":");
  return absl::OkStatus();
}

absl::StatusOr<bool> SetUpPython(const AttemptContext& context, Chore& chore, Prepared& prepared) {
  const v1::JobSpec& spec = context.claim_response->spec();
  const Workspace& workspace = *context.workspace;
  Invocation& invocation = prepared.invocation;
  if (IsTrainerAlone(spec) && spec.python().empty()) return false;
  std::optional<Path> python;
  if (!spec.python().empty()) {
    ASSIGN_OR_RETURN(python, FindPython(spec.python(), invocation, workspace.workdir));
    PutFirstOnPath(*python, invocation);
  }
  PackagesOutcome packages;
  if (spec.has_packages()) {
    if (const std::string& project = spec.packages().project();
        !project.empty() && context.claim_response->log_bytes() == 0) {
      context.spool->Notice(absl::StrCat("Its Python environment comes from ", Printable(project),
                                         project == "uv.lock" ? "" : "'s header",
                                         "; --python would choose another."));
    }
    if (!python || invocation.command[0].starts_with('/'))
      python = PythonOfCommand(invocation, workspace.workdir);
    ASSIGN_OR_RETURN(packages, UsePackages(context, python, chore, invocation));
    prepared.ending = std::move(packages.failure);
    if (packages.environment) prepared.held.push_back(*std::move(packages.environment));
  } else {
    if (python) RunWithPython(*python, invocation);
    // In place and on a socket, the job's PATH is that of its owner's shell.
    RETURN_IF_ERROR(SupplyPythonName(
        workspace, /*change_path=*/!spec.has_workdir() || !spec.has_process() || python,
        invocation));
  }
  RETURN_IF_ERROR(ShowLightningsProgress(workspace, invocation));
  return packages.made;
}

absl::StatusOr<v1::AttemptResult> AskForPlan(const AttemptContext& context,
                                             Invocation& invocation) {
  const v1::JobSpec& spec = context.claim_response->spec();
  std::vector<std::string>& command = invocation.command;
  // A program that drives the trainer has no part in the plan.
  command.erase(command.begin(), command.end() - (spec.command_size() - TrainerPlace(spec)));
  command.insert(command.begin() + 1, "--plan");
  std::string plan;
  ASSIGN_OR_RETURN(StepOutcome outcome,
                   RunStep(context, invocation, "checking its model and its data", &plan));
  outcome.result.set_plan(std::move(plan));
  return std::move(outcome.result);
}

void MakeRoomInCache(const AttemptContext& context, Chore& chore) {
  chore.Begin("making room in its owner's cache");
  const Bytes limit = context.claim_response->max_cache_bytes();
  const absl::StatusOr<Bytes> size = TrimCache(context.workspace->cache, limit, chore);
  if (size.value_or(0) > limit) {
    context.spool->Notice(
        absl::StrCat("The environments and inputs that are in use take ", FormatSize(*size),
                     ", more than the server's --max-cache, so none is kept for later jobs."));
  }
  // A cache that cannot be trimmed is no reason not to run.
  if (!size.ok() && !absl::IsCancelled(size.status())) LOG(WARNING) << size.status().message();
}

}  // namespace

absl::StatusOr<Prepared> Prepare(const AttemptContext& context) {
  const v1::ClaimAttemptResponse& claim_response = *context.claim_response;
  const v1::JobSpec& spec = claim_response.spec();
  const Workspace& workspace = *context.workspace;
  AttemptFiles& files = *context.files;
  Chore chore = Chore::BeforeCommand(context.control);
  umask(spec.umask());
  const bool is_gang = claim_response.workers() > 1;
  const bool leads = claim_response.rank() == 0;
  Prepared prepared;
  if (is_gang) {
    ASSIGN_OR_RETURN(prepared.rank_lock, AwaitTurnToPrepare(context, chore));
  }
  RETURN_IF_ERROR(leads ? PrepareWorkspace(workspace, spec, *context.link, chore)
                        : PrepareLocalFiles(workspace.folders));
  RETURN_IF_ERROR(leads ? files.Prepare(context.link->blobs(), chore) : files.PrepareToFollow());
  ASSIGN_OR_RETURN(prepared.gpus, GpuKeeper::Open(claim_response, workspace.folders.guard_tally()));
  ASSIGN_OR_RETURN(prepared.invocation, PlanInvocation(claim_response, workspace));
  ASSIGN_OR_RETURN(const bool copied, ShareInputs(context, chore, prepared));
  const bool plans = claim_response.prepare_only() && spec.unplanned();
  ASSIGN_OR_RETURN(const bool made, plans ? false : SetUpPython(context, chore, prepared));
  if (copied || made) MakeRoomInCache(context, chore);
  if (plans) {
    ASSIGN_OR_RETURN(prepared.ending, AskForPlan(context, prepared.invocation));
  } else if (claim_response.prepare_only() && !prepared.ending) {
    prepared.ending = MakeResult(Cause::kNone, "Its Python environment is ready.", "");
  }
  if (prepared.ending) return prepared;

  RunScriptAsSubmitted(files.code(), workspace.workdir, prepared.invocation.command);
  for (const std::string& place : PlacesOf(prepared.invocation)) {
    if (!Exists(workspace.workdir / place)) continue;
    files.trace().NoteCommand(workspace.workdir / place);
    break;
  }
  ASSIGN_OR_RETURN(prepared.meter, MakeMeter(context));
  RETURN_IF_ERROR(chore.Step(0));
  chore.End();
  if (is_gang) RETURN_IF_ERROR(AwaitOtherRanks(context, chore, prepared.invocation));
  WarnOfSurprises(context);
  if (leads) RETURN_IF_ERROR(files.MarkStart());
  return prepared;
}

v1::AttemptResult NeverStarted(const absl::Status& error) {
  if (absl::IsCancelled(error)) {
    v1::AttemptResult result =
        MakeResult(Cause::kCancelled, "Stopped before its command started.", "");
    result.set_obeyed_stop(true);
    return result;
  }
  std::string summary = absl::StrCat("Could not start: ", Printable(error.message()), ".");
  if (absl::IsResourceExhausted(error)) {
    return MakeResult(Cause::kDiskFull, std::move(summary), "Free some space, then rerun the job.");
  }
  const bool is_users = absl::IsNotFound(error) || absl::IsPermissionDenied(error) ||
                        absl::IsFailedPrecondition(error) || absl::IsInvalidArgument(error);
  if (!is_users)
    return WorkerLostResult(
        absl::StrCat("it could not start the job (", Printable(error.message()), ")"));
  return MakeResult(absl::IsNotFound(error) ? Cause::kMissingDependency : Cause::kUserError,
                    std::move(summary),
                    "Check that the paths in the job's flags are right, and usable.");
}

}  // namespace trainshed::worker
