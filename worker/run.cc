#include "worker/run.h"

#include <algorithm>

#include "base/rpc/results.h"
#include "base/rpc/time.h"
#include "base/status_macros.h"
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

v1::AttemptResult ToResult(const Observation& seen, const OutputFindings& findings) {
  const Ending& ending = seen.ending;
  v1::AttemptResult result;
  if (seen.warden_lost) {
    result = WorkerLostResult("it was killed, and took the job's processes with it");
  } else if (seen.evicted) {
    result = WorkerLostResult("its pod was told to end");
  } else {
    Diagnosis diagnosis = Diagnose(ending, findings);
    result = MakeResult(diagnosis.cause, std::move(diagnosis.summary), std::move(diagnosis.advice));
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

absl::StatusOr<v1::AttemptResult> StartAndWatch(const AttemptContext& context, Prepared& prepared) {
  const v1::ClaimAttemptResponse& claim_response = *context.claim_response;
  const v1::JobSpec& spec = claim_response.spec();
  const Workspace& workspace = *context.workspace;
  RETURN_IF_ERROR(context.before_launch());

  ProcessTree tree;
  ASSIGN_OR_RETURN(
      Launched job,
      Launch(prepared.invocation, {workspace.workdir, spec.umask(), context.cgroup, context.account,
                                   spec.has_process() ? &spec.process() : nullptr}));
  const auto make_scanner = [&] {
    return OutputScanner(workspace.workdir.native(), SecretsOf(spec));
  };
  OutputPump pump({std::move(job.output), std::move(job.errors), workspace.folders.metrics()},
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
                              .trace = &context.files->trace(),
                              .spool = context.spool,
                              .control = context.control,
                              .warden = context.warden});
  seen.ending.free_disk =
      LeastFreeSpace({workspace.workdir, workspace.checkpoints, workspace.folders.output()});
  seen.ending.free_shm = LeastFreeSpace({"/dev/shm"});
  v1::AttemptResult result = ToResult(seen, kernel_deaths.fatal_findings().value_or(pump.Finish()));
  for (const std::string& warning : result.warnings()) context.spool->Notice(warning);
  for (const std::string& death : kernel_deaths.outlived()) result.add_warnings(death);
  for (const Bytes peak : prepared.gpus.Peaks()) result.add_peak_gpu_bytes(peak);
  if (const std::string warning = pump.loss_warning(); !warning.empty())
    result.add_warnings(warning);
  return result;
}

}  // namespace

v1::AttemptResult RunCommand(const AttemptContext& context, Prepared prepared) {
  absl::StatusOr<v1::AttemptResult> result = StartAndWatch(context, prepared);
  return result.ok() ? *std::move(result) : NeverStarted(result.status());
}

}  // namespace trainshed::worker
