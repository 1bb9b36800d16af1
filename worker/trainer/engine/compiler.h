// Compiles one phase of a step into a flat program.
#pragma once

#include <cstdint>

#include "worker/trainer/backend/backend.h"
#include "worker/trainer/engine/layout.h"
#include "worker/trainer/engine/pass_graph.h"
#include "worker/trainer/engine/plan.h"
#include "worker/trainer/engine/program_builder.h"
#include "worker/trainer/model/model.h"

namespace trainshed::trainer {

// Allocates no tensor and opens no device, so planning uses it too. `recomputation` is for
// Phase::kTrain; whatever it holds, it changes the program's memory and time, but not its result.
Program Compile(const Model& model, const Layout& layout, const BackendCosts& costs, ProgramKey key,
                const Recomputation& recomputation = {});

// The training pass over `examples`, without recomputation.
PassGraph TracePass(const Model& model, const Layout& layout, const BackendCosts& costs,
                    int64_t examples);

}  // namespace trainshed::trainer
