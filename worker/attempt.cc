#include "worker/attempt.h"

#include <sys/resource.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>

#include "absl/strings/ascii.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_split.h"
#include "base/code_fingerprint.h"
#include "base/rpc/time.h"
#include "base/status_macros.h"
#include "base/text.h"
#include "worker/files/checkpoints.h"
#include "worker/monitor.h"
#include "worker/process/launch.h"

namespace trainshed::worker {
namespace {

std::optional<Bytes> LeastFreeSpace(std::initializer_list<Path> folders) {
  std::optional<Bytes> least;
  for (const Path& folder : folders) {
    std::error_code error;
    const std::filesystem::space_info space = std::filesystem::space(folder, error);
    if (error || space.capacity == 0) continue;
    const auto available = static_cast<Bytes>(space.available);
    least = std::min(least.value_or(available), available);
  }
  return least;
}

v1::AttemptResult Explain(Cause cause, std::string summary, std::string advice) {
  v1::AttemptResult result;
  result.set_cause(static_cast<v1::Cause>(cause));
  result.set_summary(std::move(summary));
  result.set_advice(std::move(advice));
  return result;
}

v1::AttemptResult NeverStarted(const absl::Status& error) {
  if (absl::IsCancelled(error)) {
    v1::AttemptResult result =
        Explain(Cause::kCancelled, "Stopped before its command started.", "");
    result.set_obeyed_stop(true);
    return result;
  }
  std::string summary = absl::StrCat("Could not start: ", Printable(error.message()), ".");
  if (absl::IsResourceExhausted(error)) {
    return Explain(Cause::kDiskFull, std::move(summary), "Free some space, then rerun the job.");
  }
  const bool is_users = absl::IsNotFound(error) || absl::IsPermissionDenied(error) ||
                        absl::IsFailedPrecondition(error) || absl::IsInvalidArgument(error);
  if (!is_users)
    return WorkerLostResult(
        absl::StrCat("it could not start the job (", Printable(error.message()), ")"));
  return Explain(absl::IsNotFound(error) ? Cause::kMissingDependency : Cause::kUserError,
                 std::move(summary),
                 "Check that the paths in the job's flags are right, and usable.");
}

v1::AttemptResult ToResult(const Observation& seen, const OutputFindings& findings) {
  const Ending& ending = seen.ending;
  v1::AttemptResult result;
  if (seen.warden_lost) {
    result = WorkerLostResult("it was killed, and took the job's processes with it");
  } else if (seen.evicted) {
    result = WorkerLostResult("its pod was told to end");
  } else {
    Diagnosis diagnosis = Diagnose(ending, findings);
    result = Explain(diagnosis.cause, std::move(diagnosis.summary), std::move(diagnosis.advice));
    result.mutable_evidence()->Add(diagnosis.evidence.begin(), diagnosis.evidence.end());
    result.set_needed_gpu_bytes(diagnosis.needed_gpu);
    result.set_signature(std::move(diagnosis.signature));
    if (!diagnosis.warning.empty()) result.add_warnings(std::move(diagnosis.warning));
    if (ending.exit_code) result.set_exit_code(*ending.exit_code);
    if (ending.signal) result.set_signal(*ending.signal);
  }
  result.set_peak_host_bytes(ending.peak_host);
  result.set_hit_budget(ending.intervention == Intervention::kOverBudget ||
                        ending.intervention == Intervention::kCgroupOom);
  result.set_obeyed_stop(ending.intervention == Intervention::kStopOrder && !seen.evicted);
  *result.mutable_run_time() = ToProto(seen.run_time);
  return result;
}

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

absl::StatusOr<std::unique_ptr<Meter>> MakeMeter(const AttemptContext& context) {
  if (context.cgroup.empty()) return MakeProcMeter();
  auto meter = MakeCgroupMeter(context.cgroup, context.claim_response->orders().host_budget_bytes(),
                               context.claim_response->hard_cap());
  // That is the server's fault, whatever the error's kind.
  return meter.ok() ? std::move(meter) : absl::InternalError(meter.status().message());
}

absl::StatusOr<v1::AttemptResult> StartAndWatch(const AttemptContext& context) {
  const v1::ClaimAttemptResponse& claim_response = *context.claim_response;
  const v1::JobSpec& spec = claim_response.spec();
  const Workspace& workspace = *context.workspace;
  AttemptFiles& files = *context.files;
  Chore chore = Chore::BeforeCommand(context.control);
  umask(spec.umask());
  RETURN_IF_ERROR(PrepareWorkspace(workspace, spec, *context.link, chore));
  RETURN_IF_ERROR(files.Prepare(context.link->blobs(), chore));
  ASSIGN_OR_RETURN(GpuKeeper gpus,
                   GpuKeeper::Open(claim_response, workspace.folders.guard_tally()));
  ASSIGN_OR_RETURN(Invocation invocation, PlanInvocation(claim_response, workspace));
  RunScriptAsSubmitted(files.code(), workspace.workdir, invocation.command);
  for (const std::string& place : PlacesOf(invocation)) {
    if (!Exists(workspace.workdir / place)) continue;
    files.trace().NoteCommand(workspace.workdir / place);
    break;
  }
  ASSIGN_OR_RETURN(const std::unique_ptr<Meter> meter, MakeMeter(context));
  RETURN_IF_ERROR(chore.Step(0));
  chore.End();
  WarnOfSurprises(context);
  RETURN_IF_ERROR(files.MarkStart());
  RETURN_IF_ERROR(context.before_launch());

  ProcessTree tree;
  ASSIGN_OR_RETURN(
      Launched job,
      Launch(invocation, {workspace.workdir, spec.umask(), context.cgroup, context.account,
                          spec.has_process() ? &spec.process() : nullptr}));
  OutputPump pump({std::move(job.output), std::move(job.errors), workspace.folders.metrics()},
                  context.spool, claim_response.max_log_bytes(),
                  OutputScanner(workspace.workdir.native(), SecretsOf(spec)));
  Observation seen = Monitor({.command = job.pid,
                              .claim_response = &claim_response,
                              .workspace = &workspace,
                              .tree = &tree,
                              .meter = meter.get(),
                              .gpus = &gpus,
                              .pump = &pump,
                              .trace = &files.trace(),
                              .spool = context.spool,
                              .control = context.control,
                              .warden = context.warden});
  seen.ending.free_disk =
      LeastFreeSpace({workspace.workdir, workspace.checkpoints, workspace.folders.output()});
  seen.ending.free_shm = LeastFreeSpace({"/dev/shm"});
  v1::AttemptResult result = ToResult(seen, pump.Finish());
  for (const std::string& warning : result.warnings()) context.spool->Notice(warning);
  for (const Bytes peak : gpus.Peaks()) result.add_peak_gpu_bytes(peak);
  if (const std::string warning = pump.loss_warning(); !warning.empty())
    result.add_warnings(warning);
  return result;
}

}  // namespace

v1::AttemptResult RunAttempt(const AttemptContext& context) {
  absl::StatusOr<v1::AttemptResult> result = StartAndWatch(context);
  return result.ok() ? *std::move(result) : NeverStarted(result.status());
}

v1::AttemptResult WorkerLostResult(std::string_view how) {
  return Explain(Cause::kWorkerLost, absl::StrCat("Its worker was lost: ", how, "."),
                 "The job is not at fault; server.log in the state folder may say more.");
}

}  // namespace trainshed::worker
