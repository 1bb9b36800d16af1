#include "worker/trainer/program/checkpoint.h"

#include <algorithm>
#include <random>

#include "absl/strings/str_cat.h"
#include "base/digest.h"
#include "base/status_macros.h"
#include "base/text.h"
#include "worker/trainer/files/errors.h"
#include "worker/trainer/program/failure.h"

namespace trainshed::trainer {
namespace {

constexpr absl::Duration kShortestInterval = absl::Milliseconds(500);
constexpr absl::Duration kLongestInterval = absl::Minutes(5);
// An interval is a tenth of the time so far, and at least 25 times what saving takes.
constexpr int kIntervalsInRun = 10;
constexpr int kSavesInInterval = 25;
// For the first interval, before any save has been timed.
constexpr Bytes kAssumedBytesASecond = MiB(500);

// The number of epochs is left out, so that a finished run can be extended.
absl::StatusOr<std::string> IdentityOf(const Task& task, const Settings& settings) {
  Hasher hasher;
  hasher.AddField(task.file.config());
  // A run that replaces its own model must still know itself if it dies just afterwards.
  std::error_code missing;
  const bool in_place = std::filesystem::equivalent(settings.model.path, settings.output, missing);
  hasher.AddField(absl::StrCat(in_place ? 0 : task.file.weights_checksum(), " ",
                               settings.batch_size, " ", task.training.examples, " ",
                               settings.initial_epoch, " ", settings.shuffle, " ",
                               settings.seed ? absl::StrCat(*settings.seed) : ""));
  for (const auto& [label, weight] : settings.class_weights) {
    hasher.AddField(absl::StrCat(label, ":", weight));
  }
  for (const auto* arrays : {&task.training_arrays, &task.validation_arrays}) {
    for (const ArrayFile& array : *arrays) {
      hasher.AddField(FormatTuple(array.header().shape));
      RETURN_IF_ERROR(array.StreamStart(kPieceSize, [&](std::string_view piece) {
        hasher.AddField(piece);
        return absl::OkStatus();
      }));
    }
  }
  return std::move(hasher).Finish();
}

absl::StatusOr<Start> Resume(const Task& task, const Settings& settings,
                             const std::string& identity) {
  const Path path = CheckpointPath(settings);
  const std::string name = "the checkpoint " + Printable(path.native());
  ASSIGN_OR_RETURN(KerasFile file, KerasFile::Open(path, name));
  ASSIGN_OR_RETURN(const std::string note, file.ReadNote());
  absl::StatusOr<RunState> state = ParseRunState(note);
  if (!state.ok()) return BadInput(name, " ", state.status().message());
  if (state->identity != identity) {
    return BadInput(name, " is of a run with another model, data, batch size or seed");
  }
  const Position position = state->position;
  if (position.epoch < settings.initial_epoch || position.batch > task.training.count() ||
      position.epoch + (position.batch > 0 ? 1 : 0) > settings.epochs) {
    return BadInput(name, " is from beyond the end of epoch ", settings.epochs);
  }
  RETURN_IF_ERROR(file.OpenWeights(settings.scratch_folder, /*quick=*/false));
  RETURN_IF_ERROR(file.Check(task.variables));
  ASSIGN_OR_RETURN(const std::optional<OptimizerCounters> counters,
                   file.ReadCounters(task.model.optimizer.scheduled));
  if (!counters) return BadInput(name, " has no optimizer");
  return Start{*std::move(state), *counters, std::move(file)};
}

}  // namespace

Path CheckpointPath(const Settings& settings) {
  return settings.checkpoint_folder.empty() ? Path()
                                            : settings.checkpoint_folder / "checkpoint.keras";
}

absl::StatusOr<Start> FindStart(const Task& task, const Settings& settings) {
  ASSIGN_OR_RETURN(std::string identity, IdentityOf(task, settings));
  if (Exists(CheckpointPath(settings))) {
    absl::StatusOr<Start> start = Resume(task, settings, identity);
    if (start.ok()) return start;
    return BadInput(start.status().message(), "; remove it to start over");
  }
  return Start{.state = {.identity = std::move(identity),
                         .seed = settings.seed.value_or(std::random_device()()),
                         .earlier_steps = task.counters.iterations,
                         .micro_batch = kWholeBatch,
                         .position = {.epoch = settings.initial_epoch}},
               .counters = task.counters};
}

absl::Status Restore(const Task& task, const Settings& settings, const Start& start,
                     Engine& engine) {
  engine.set_iteration(start.counters.iterations);
  engine.set_learning_rate(start.counters.learning_rate.value_or(0));
  engine.set_seed(start.state.seed);
  const auto sink = [&](size_t variable, int64_t first, std::span<const float> values) {
    return FromBackend(engine.WriteVariable(static_cast<VariableId>(variable), first, values),
                       settings.device);
  };
  if (start.checkpoint) return start.checkpoint->Read(task.variables, sink);
  return task.file.Read(std::span(task.variables).first(task.saved_variables), sink);
}

OptimizerCounters CountersOf(const Engine& engine) {
  OptimizerCounters counters{.iterations = engine.iteration()};
  if (!engine.model().optimizer.scheduled) counters.learning_rate = engine.learning_rate();
  return counters;
}

CheckpointPace::CheckpointPace(absl::Time now, Bytes size) : start_(now) {
  NoteSave(now - absl::Seconds(size) / kAssumedBytesASecond, now);
}

void CheckpointPace::NoteSave(absl::Time began, absl::Time ended) {
  due_ = ended + std::max(std::clamp((ended - start_) / kIntervalsInRun, kShortestInterval,
                                     kLongestInterval),
                          kSavesInInterval * (ended - began));
}

}  // namespace trainshed::trainer
