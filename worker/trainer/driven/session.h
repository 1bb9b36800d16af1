// The trainer as the child of a program that has the data and decides what comes next, as
// `trainshed.fit` does for data sets and callbacks. It saves nothing itself.
//
// Requests come over a Link on standard input, and are carried out in order. "do" names each:
//
//   plan      Makes an engine for batches of these shapes, in place of the one before. It has
//             "inputs", "targets" and "sample_weights", which are lists of one example's shapes,
//             with null where an output has none; the largest "batch_size" and
//             "validation_batch_size"; "other_bytes", the part of the host's budget that is not the
//             trainer's; and "seed". The answer has "micro_batch", "host_bytes", how each of the
//             "feeds" is staged, and the path and size of the "variables". The totals are kept, and
//             the variables must be written again.
//   use       Takes the file "model" in place of the command's, and drops the engine.
//   rest      Drops the engine, to free its memory.
//   write     Sets the "iteration", and then every variable from the float32 numbers that follow.
//   read      Is answered by those numbers alone.
//   train     One step on "examples" examples, at the learning "rate", which is a number as text.
//             For each micro-batch, its part of each feed follows. Only a "trial" is answered:
//             a size that was not planned may need more memory, and unless it "fits" it has no
//             effect.
//   evaluate  The same, with no rate and no update.
//   scores    The answer has Keras's logs since the last reset, each a number as text.
//   reset     Starts new totals.
//
// `use` and `rest` get an empty answer. That to `plan` may be a "refusal", with the words that the
// trainer would have ended on. Any other failure ends the process.
#pragma once

#include "absl/status/status.h"
#include "worker/trainer/program/settings.h"

namespace trainshed::trainer {

// Serves requests until the socket closes. With `plan_only` it prints what DescribeNeeds says of
// the batches in `settings.driven`, which is written like a request to plan.
absl::Status RunDriven(const Settings& settings);

}  // namespace trainshed::trainer
