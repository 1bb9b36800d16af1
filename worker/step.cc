#include "worker/step.h"

#include <utility>

#include "absl/strings/str_cat.h"
#include "base/rpc/results.h"
#include "base/rpc/time.h"
#include "base/status_macros.h"

namespace trainshed::worker {

absl::StatusOr<std::unique_ptr<Meter>> MakeMeter(const AttemptContext& context) {
  if (context.cgroup.empty()) return MakeProcMeter();
  auto meter = MakeCgroupMeter(context.cgroup, context.claim_response->orders().host_budget_bytes(),
                               context.claim_response->hard_cap());
  // That is the server's fault, whatever the error's kind.
  return meter.ok() ? std::move(meter) : absl::InternalError(meter.status().message());
}

LaunchOptions LaunchOptionsOf(const AttemptContext& context) {
  const v1::JobSpec& spec = context.claim_response->spec();
  return {context.workspace->workdir, spec.umask(), context.cgroup, context.account,
          spec.has_process() ? &spec.process() : nullptr};
}

v1::AttemptResult ToResult(const Observation& seen, const OutputFindings& findings) {
  const Ending& ending = seen.ending;
  std::optional<Diagnosis> cut_short;
  if (seen.failures_since && ending.intervention == Intervention::kStopOrder) {
    cut_short = DiagnoseCutShort(ending, findings, *seen.failures_since);
  }
  v1::AttemptResult result;
  if (seen.warden_lost) {
    result = WorkerLostResult("it was killed, and took the job's processes with it");
  } else if (!seen.gpu_loss.empty()) {
    result = MakeResult(Cause::kWorkerLost, absl::StrCat("It was ended, as ", seen.gpu_loss, "."),
                        "The job is not at fault. If it happens again, update NVIDIA's driver.");
  } else if (seen.evicted) {
    result = WorkerLostResult("its pod was told to end");
  } else {
    Diagnosis diagnosis = cut_short ? *cut_short : Diagnose(ending, findings);
    result = MakeResult(diagnosis.cause, std::move(diagnosis.summary), std::move(diagnosis.advice));
    result.mutable_evidence()->Add(diagnosis.evidence.begin(), diagnosis.evidence.end());
    result.set_needed_gpu_bytes(diagnosis.needed_gpu);
    result.set_signature(std::move(diagnosis.signature));
    if (!diagnosis.warning.empty()) result.add_warnings(std::move(diagnosis.warning));
    if (ending.exit_code) result.set_exit_code(*ending.exit_code);
    if (ending.signal && !cut_short) result.set_signal(*ending.signal);
    if (diagnosis.rank) result.set_process_rank(*diagnosis.rank);
    if (diagnosis.time) *result.mutable_failure_time() = ToProto(*diagnosis.time);
  }
  if (const std::optional<Stuck>& stuck = seen.standstill) {
    result.mutable_standstill()->set_location(stuck->location);
    result.mutable_standstill()->set_suspicion(stuck->suspicion);
    if (stuck->rank && !result.has_process_rank()) result.set_process_rank(*stuck->rank);
  }
  result.set_peak_host_bytes(ending.peak_host);
  result.set_hit_budget(ending.intervention == Intervention::kOverBudget ||
                        ending.intervention == Intervention::kCgroupOom);
  result.set_obeyed_stop(ending.intervention == Intervention::kStopOrder && !seen.evicted &&
                         !cut_short);
  *result.mutable_run_time() = ToProto(seen.run_time);
  *result.mutable_cpu() = seen.cpu;
  return result;
}

absl::StatusOr<StepOutcome> RunStep(const AttemptContext& context, const Invocation& invocation,
                                    const std::string& activity, std::string* answer) {
  // The job's own limits on time, and its GPUs, are for its command.
  v1::ClaimAttemptResponse terms;
  terms.set_hard_cap(context.claim_response->hard_cap());
  terms.set_placed_elsewhere(context.claim_response->placed_elsewhere());
  *terms.mutable_orders() = context.control->orders();
  *terms.mutable_spec()->mutable_hang()->mutable_timeout() = ToProto(absl::Minutes(15));
  terms.mutable_spec()->mutable_hang()->set_idle_only(true);
  ASSIGN_OR_RETURN(GpuKeeper no_gpus, GpuKeeper::Open(terms, {}));
  ASSIGN_OR_RETURN(const std::unique_ptr<Meter> meter, MakeMeter(context));

  ProcessTree tree;
  LaunchOptions options = LaunchOptionsOf(context);
  options.all_to_errors = answer == nullptr;
  ASSIGN_OR_RETURN(Launched program, Launch(invocation, options));
  StepOutcome outcome;
  OutputPump pump(
      {.errors = std::move(program.errors), .last_words = &outcome.last_words}, context.spool,
      context.claim_response->max_log_bytes(),
      OutputScanner(options.workdir.native(), SecretsOf(context.claim_response->spec())));
  const Observation seen = Monitor({.command = program.pid,
                                    .claim_response = &terms,
                                    .workspace = context.workspace,
                                    .tree = &tree,
                                    .meter = meter.get(),
                                    .gpus = &no_gpus,
                                    .pump = &pump,
                                    .trace = &context.files->trace(),
                                    .spool = context.spool,
                                    .control = context.control,
                                    .warden = context.warden,
                                    .preparing = activity});
  outcome.result = ToResult(seen, pump.Finish());
  outcome.result.clear_peak_host_bytes();
  outcome.result.clear_run_time();
  if (answer != nullptr) *answer = ReadAll(program.output).value_or("");
  return outcome;
}

}  // namespace trainshed::worker
