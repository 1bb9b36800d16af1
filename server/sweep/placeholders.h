// Puts a run's values in the place of "{NAME}". Other braces stay as they are, and so does
// "${NAME}", which is a shell's or Hydra's. "{{NAME}}" stands for the text "{NAME}".
#pragma once

#include <span>
#include <string>

#include "absl/status/status.h"
#include "trainshed/v1/spec.pb.h"

namespace trainshed::server {

// INVALID_ARGUMENT if the spec leaves one of `needed` unused, uses no parameter at all, seems to
// name one that the sweep lacks, or would have a shell read a value as code.
absl::Status CheckPlaceholders(const v1::JobSpec& spec, std::span<const std::string> needed,
                               std::span<const v1::SweepRun> runs);

// Fills in the command, the name and the checkpoint folder, and sets JobSpec.run.
void FillRun(const v1::SweepRun& run, v1::JobSpec& spec);

// Fills in the named variables of a run. They are stored with their placeholders, so that all of a
// sweep's runs share one copy.
void FillVariables(v1::JobSpec& spec);

}  // namespace trainshed::server
