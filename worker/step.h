// What the job's command has in common with the programs that make its environment.
#pragma once

#include <memory>
#include <string>

#include "absl/status/statusor.h"
#include "worker/attempt.h"
#include "worker/diagnosis/output_findings.h"
#include "worker/memory/meter.h"
#include "worker/monitor.h"
#include "worker/process/launch.h"

namespace trainshed::worker {

absl::StatusOr<std::unique_ptr<Meter>> MakeMeter(const AttemptContext& context);
LaunchOptions LaunchOptionsOf(const AttemptContext& context);
// Names the cause of an end.
v1::AttemptResult ToResult(const Observation& seen, const OutputFindings& findings);

struct StepOutcome {
  // It has no peak and no run time, since those are to be the command's.
  v1::AttemptResult result;
  // The end of its output.
  std::string last_words;
};

// Runs a program in the attempt's prepare phase: as the job, within its budget, and until a stop.
// Its output goes to the job's standard error. `activity` is as in Chore. If `answer` is given it
// gets the standard output instead, which must be short.
absl::StatusOr<StepOutcome> RunStep(const AttemptContext& context, const Invocation& invocation,
                                    const std::string& activity, std::string* answer = nullptr);

}  // namespace trainshed::worker
