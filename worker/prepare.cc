#include "worker/prepare.h"

#include <sys/resource.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>

#include "absl/strings/ascii.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_split.h"
#include "base/code_fingerprint.h"
#include "base/rpc/results.h"
#include "base/status_macros.h"
#include "base/text.h"
#include "worker/files/checkpoints.h"
#include "worker/process/launch.h"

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

absl::StatusOr<std::unique_ptr<Meter>> MakeMeter(const AttemptContext& context) {
  if (context.cgroup.empty()) return MakeProcMeter();
  auto meter = MakeCgroupMeter(context.cgroup, context.claim_response->orders().host_budget_bytes(),
                               context.claim_response->hard_cap());
  // That is the server's fault, whatever the error's kind.
  return meter.ok() ? std::move(meter) : absl::InternalError(meter.status().message());
}

}  // namespace

absl::StatusOr<Prepared> Prepare(const AttemptContext& context) {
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
  ASSIGN_OR_RETURN(std::unique_ptr<Meter> meter, MakeMeter(context));
  RETURN_IF_ERROR(chore.Step(0));
  chore.End();
  WarnOfSurprises(context);
  RETURN_IF_ERROR(files.MarkStart());
  return Prepared{std::move(invocation), std::move(gpus), std::move(meter)};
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
