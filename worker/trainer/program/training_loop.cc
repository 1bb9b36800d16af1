#include "worker/trainer/program/training_loop.h"

#include <cmath>

#include "base/process.h"
#include "base/status_macros.h"
#include "worker/trainer/files/errors.h"
#include "worker/trainer/program/failure.h"

namespace trainshed::trainer {
namespace {

// Looking at the loss makes a GPU's queue run dry, so it is not done at every step.
constexpr absl::Duration kInspectionInterval = absl::Milliseconds(100);

Slots SlotsOf(const Engine& engine) {
  static_assert(std::tuple_size_v<Slots> == kStagingSlots);
  Slots slots;
  for (int slot = 0; slot < kStagingSlots; ++slot) {
    const int64_t feeds = std::ssize(engine.model().feeds());
    for (int feed = 0; feed < feeds; ++feed) {
      slots[slot].push_back(static_cast<std::byte*>(engine.Input(slot, feed)));
    }
  }
  return slots;
}

Bytes SizeOfVariables(const Task& task) {
  Bytes size = 0;
  for (const SavedVariable& variable : task.variables) size += Words(ElementCount(variable.shape));
  return size;
}

}  // namespace

TrainingLoop::TrainingLoop(const Task* task, const Settings* settings, Engine* engine,
                           Readers readers, RunState state, const std::atomic<int>* stop)
    : task_(*task),
      settings_(*settings),
      engine_(*engine),
      stop_(*stop),
      steps_(task_.training.count()),
      state_(std::move(state)),
      stream_(std::move(readers),
              {task_.training, task_.validation, settings_.epochs, settings_.shuffle, state_.seed,
               state_.earlier_steps},
              state_.position, engine_.plan().micro_batch, SlotsOf(engine_)),
      progress_(settings, steps_),
      pace_(MonotonicNow(), SizeOfVariables(task_)),
      next_inspection_(MonotonicNow() + kInspectionInterval) {}

absl::Status TrainingLoop::Run() {
  if (const std::optional<std::string> note = engine_.PrecisionNote()) Say(*note);
  while (state_.position.epoch < settings_.epochs) {
    progress_.BeginEpoch(state_.position.epoch);
    RETURN_IF_ERROR(Train());
    EpochRecord record{LogsOf(state_.totals, ""), state_.seconds};
    RETURN_IF_ERROR(Validate(record.logs));
    progress_.EndEpoch(state_.position.epoch, record);
    state_.history.push_back(std::move(record));
    state_.position = {state_.position.epoch + 1, 0};
    state_.totals = {};
    state_.seconds = 0;
  }
  // First, so that a run that is killed from here on does not train again.
  RETURN_IF_ERROR(SaveCheckpoint());
  if (!settings_.output.empty()) RETURN_IF_ERROR(Save(settings_.output, ""));
  if (settings_.history.empty()) return absl::OkStatus();
  return ReplaceWith(settings_.history, [&](Extent& file) {
    return file.Write(0, FormatHistory(state_, steps_, engine_.plan().footprint.host));
  });
}

absl::Status TrainingLoop::Train() {
  RETURN_IF_ERROR(FromEngine(engine_.WriteTotals(state_.totals)));
  timed_until_ = MonotonicNow();
  const int64_t every = settings_.checkpoint_steps;
  while (state_.position.batch < steps_) {
    RETURN_IF_ERROR(RunBatch(/*training=*/true, task_.training.SizeOf(state_.position.batch)));
    ++state_.position.batch;
    const absl::Time now = MonotonicNow();
    const bool save = every > 0 ? StepsDone() % every == 0 : pace_.IsDue(now);
    if (!save && now < next_inspection_ && stop_ == 0) continue;

    RETURN_IF_ERROR(Inspect());
    if (stop_ != 0) return Stop();
    if (now >= next_inspection_) {
      next_inspection_ = now + kInspectionInterval;
      progress_.Update(state_.position, state_.seconds, LogsOf(state_.totals, ""), now);
    }
    if (save) RETURN_IF_ERROR(SaveCheckpoint());
  }
  return Inspect();
}

absl::Status TrainingLoop::Validate(Logs& logs) {
  if (task_.validation.examples == 0) return absl::OkStatus();
  RETURN_IF_ERROR(FromEngine(engine_.WriteTotals({})));
  for (int64_t batch = 0; batch < task_.validation.count(); ++batch) {
    // The state is still that of the end of training, so a resumed run validates from the start.
    if (stop_ != 0) return Stop();
    RETURN_IF_ERROR(RunBatch(/*training=*/false, task_.validation.SizeOf(batch)));
    // A sign of life, for hang detection.
    if (const absl::Time now = MonotonicNow(); now >= next_inspection_) {
      next_inspection_ = now + kInspectionInterval;
      progress_.Update(state_.position, state_.seconds, logs, now);
    }
  }
  const absl::StatusOr<Totals> totals = engine_.ReadTotals();
  RETURN_IF_ERROR(FromEngine(totals.status()));
  logs.merge(LogsOf(*totals, "val_"));
  if (std::isfinite(logs.at("val_loss"))) return absl::OkStatus();
  return BadInput("the validation loss is NaN or infinite after step ", StepsDone(),
                  ", at the end of epoch ", state_.position.epoch + 1);
}

absl::Status TrainingLoop::RunBatch(bool training, int64_t examples) {
  const bool in_place = stream_.reads_into_slots();
  for (int64_t first = 0; first < examples; first += engine_.plan().micro_batch) {
    const int slot = stream_.next_slot();
    if (!in_place) RETURN_IF_ERROR(FromEngine(engine_.AwaitSlot(slot)));
    RETURN_IF_ERROR(stream_.Take());
    const BatchPart part{.batch_examples = examples, .first = first};
    RETURN_IF_ERROR(
        FromEngine(training ? engine_.Train(slot, part) : engine_.Evaluate(slot, part)));
    if (in_place) RETURN_IF_ERROR(FromEngine(engine_.AwaitSlot(slot)));
    stream_.Release();
  }
  return absl::OkStatus();
}

absl::Status TrainingLoop::Inspect() {
  const absl::StatusOr<Totals> totals = engine_.ReadTotals();
  RETURN_IF_ERROR(FromEngine(totals.status()));
  state_.totals = *totals;
  const absl::Time now = MonotonicNow();
  state_.seconds += absl::ToDoubleSeconds(now - std::exchange(timed_until_, now));
  const std::optional<int64_t> bad = ScoresOf(task_.model, *totals).first_bad_step;
  if (!bad) return absl::OkStatus();
  const int64_t ago = engine_.iteration() - *bad;
  return BadInput("the loss became NaN or infinite at step ", StepsDone() - ago, " (batch ",
                  state_.position.batch - ago, " of epoch ", state_.position.epoch + 1, ")");
}

absl::Status TrainingLoop::Save(const Path& path, const std::string& note) {
  const auto source = [&](size_t variable, int64_t first, std::span<float> values) {
    return FromEngine(engine_.ReadVariable(static_cast<VariableId>(variable), first, values));
  };
  return task_.file.Save(path, CountersOf(engine_), task_.variables, source, note);
}

absl::Status TrainingLoop::SaveCheckpoint() {
  const absl::Time began = MonotonicNow();
  if (const Path path = CheckpointPath(settings_); !path.empty()) {
    RETURN_IF_ERROR(Save(path, Serialize(state_)));
  }
  timed_until_ = MonotonicNow();
  pace_.NoteSave(began, timed_until_);
  return absl::OkStatus();
}

absl::Status TrainingLoop::Stop() {
  RETURN_IF_ERROR(SaveCheckpoint());
  return absl::CancelledError(
      absl::StrCat("stopped after step ", StepsDone(),
                   settings_.checkpoint_folder.empty() ? "" : ", and saved"));
}

Logs TrainingLoop::LogsOf(const Totals& totals, std::string_view prefix) const {
  Logs logs;
  for (const auto& [name, value] : ScoresOf(task_.model, totals).logs) {
    logs.emplace(absl::StrCat(prefix, name), value);
  }
  return logs;
}

int64_t TrainingLoop::StepsDone() const {
  return (state_.position.epoch - settings_.initial_epoch) * steps_ + state_.position.batch;
}

absl::Status TrainingLoop::FromEngine(absl::Status status) const {
  return status.ok() ? absl::OkStatus() : FromBackend(std::move(status), settings_.device);
}

}  // namespace trainshed::trainer
