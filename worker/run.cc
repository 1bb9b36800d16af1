#include "worker/run.h"

#include <algorithm>
#include <csignal>

#include "absl/strings/str_cat.h"
#include "base/rpc/results.h"
#include "base/rpc/time.h"
#include "base/status_macros.h"
#include "worker/monitor.h"
#include "worker/process/launch.h"
#include "worker/step.h"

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

void AddWhatInputShows(const JobDoor& door, v1::AttemptResult& result) {
  // The terminal sends that signal itself, and whoever pressed the key wants no retry.
  const bool interrupted = result.signal() == SIGINT || result.exit_code() == 128 + SIGINT;
  if (door.terminal() != nullptr && interrupted && !result.obeyed_stop()) {
    result.set_cause(v1::CAUSE_CANCELLED);
    result.set_summary("The job was ended by Ctrl-C at its terminal.");
    result.clear_advice();
  }
  const PipedInput* input = door.input();
  if (input == nullptr) return;
  result.set_input_bytes(input->ReadSoFar());
  if (!input->is_kept()) {
    result.set_no_retry(absl::StrCat("its piped input could not be kept, as only ",
                                     FormatSize(kMostKeptInput), " is"));
  }
  if (result.cause() == v1::CAUSE_HANG && input->is_forsaken()) {
    result.add_evidence("its standard input had not ended, and the client that piped it was gone");
  }
}

absl::StatusOr<v1::AttemptResult> StartAndWatch(const AttemptContext& context, Prepared& prepared) {
  const v1::ClaimAttemptResponse& claim_response = *context.claim_response;
  const v1::JobSpec& spec = claim_response.spec();
  const Workspace& workspace = *context.workspace;
  JobDoor& door = *context.door;
  LaunchOptions options = LaunchOptionsOf(context);
  RETURN_IF_ERROR(door.OpenInput(spec, options));
  RETURN_IF_ERROR(context.before_launch());

  ProcessTree tree;
  ASSIGN_OR_RETURN(Launched job, Launch(prepared.invocation, options));
  if (door.terminal() != nullptr) job.output = door.terminal()->OpenScreen();
  door.guests().Open(prepared.invocation, options, &tree, &context.control->doorbell());
  const auto make_scanner = [&] {
    return OutputScanner(workspace.workdir.native(), SecretsOf(spec));
  };
  OutputPump pump({std::move(job.output), std::move(job.errors), workspace.folders.metrics(),
                   workspace.folders.observed(),
                   [&trace = context.files->trace(), offset = Bytes{0}]() mutable {
                     return trace.OpenedSince(offset);
                   }},
                  context.spool, claim_response.max_log_bytes(), make_scanner());
  KernelDeaths kernel_deaths(workspace.folders, &pump, context.spool, make_scanner);
  Observation seen = Monitor({.command = job.pid,
                              .claim_response = &claim_response,
                              .workspace = &workspace,
                              .tree = &tree,
                              .meter = prepared.meter.get(),
                              .gpus = &prepared.gpus,
                              .pump = &pump,
                              .kernel_deaths = &kernel_deaths,
                              .door = &door,
                              .trace = &context.files->trace(),
                              .spool = context.spool,
                              .control = context.control,
                              .warden = context.warden,
                              .pool_threads = prepared.invocation.pool_threads});
  door.guests().Close();
  seen.ending.free_disk =
      LeastFreeSpace({workspace.workdir, workspace.checkpoints, workspace.folders.output()});
  seen.ending.free_shm = LeastFreeSpace({"/dev/shm"});
  v1::AttemptResult result = ToResult(seen, kernel_deaths.fatal_findings().value_or(pump.Finish()));
  for (const std::string& warning : result.warnings()) context.spool->Notice(warning);
  for (const std::string& death : kernel_deaths.outlived()) result.add_warnings(death);
  for (const Bytes peak : prepared.gpus.Peaks()) result.add_peak_gpu_bytes(peak);
  if (const std::string warning = pump.loss_warning(); !warning.empty())
    result.add_warnings(warning);
  if (v1::Progress progress = pump.progress(); progress.ByteSizeLong() > 0)
    *result.mutable_progress() = std::move(progress);
  AddWhatInputShows(door, result);
  return result;
}

}  // namespace

v1::AttemptResult RunCommand(const AttemptContext& context, Prepared prepared) {
  absl::StatusOr<v1::AttemptResult> result = StartAndWatch(context, prepared);
  return result.ok() ? *std::move(result) : NeverStarted(result.status());
}

}  // namespace trainshed::worker
