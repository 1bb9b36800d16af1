#include "worker/trainer/program/task.h"

#include <fcntl.h>
#include <unistd.h>

#include <algorithm>
#include <cmath>

#include "base/status_macros.h"
#include "base/text.h"
#include "worker/trainer/files/errors.h"
#include "worker/trainer/program/data_files.h"
#include "worker/trainer/program/failure.h"
#include "worker/trainer/program/keras_releases.h"

namespace trainshed::trainer {
namespace {

// Indices beyond these are checked when their batch is read.
constexpr Bytes kIndicesCheckedAhead = MiB(16);
constexpr Bytes kCopyWorthMentioning = MiB(64);

Meaning MeaningOf(const Model& model, size_t array) {
  const Feed& feed = *model.feeds()[array];
  return {.index_limit = feed.index_limit,
          .labels = array >= model.inputs.size(),
          .integral = feed.integral,
          .boolean = feed.boolean,
          .ignored_label = feed.ignored_label};
}

absl::Status CheckWeights(Task& task, const Settings& settings) {
  RETURN_IF_ERROR(task.file.OpenWeights(settings.scratch_folder, /*quick=*/settings.plan_only));
  const int64_t weights = std::ranges::count(task.model.variables, false, &Variable::of_optimizer);
  const int64_t slots = std::ssize(task.variables) - weights;
  const Optimizer& optimizer = task.model.optimizer;
  const int64_t saved_slots = task.file.CountOptimizerSlots(optimizer.scheduled);
  if (saved_slots != 0 && saved_slots != slots) {
    return absl::UnimplementedError(absl::StrCat(
        "the optimizer in ", task.file.name(), " has ", Count(saved_slots, "slot"),
        " where its model needs ", slots,
        "; compile the model with a new optimizer after freezing or unfreezing layers"));
  }
  task.saved_variables = weights + saved_slots;
  RETURN_IF_ERROR(task.file.Check(std::span(task.variables).first(task.saved_variables)));
  RETURN_IF_ERROR(task.file.CheckNoOthers(task.variables));
  ASSIGN_OR_RETURN(const std::optional<OptimizerCounters> counters,
                   task.file.ReadCounters(optimizer.scheduled));
  task.counters = counters.value_or(OptimizerCounters{0, optimizer.learning_rate});
  return absl::OkStatus();
}

absl::Status LoadModel(Task& task, const Settings& settings, const DataShapes& shapes,
                       bool sets_learning_rate) {
  absl::StatusOr<Model> model =
      ReadKerasConfig(task.file.config(), shapes, {settings.keras_backend, sets_learning_rate});
  if (!model.ok()) {
    return {model.status().code(), absl::StrCat(task.file.name(), ": ", model.status().message())};
  }
  task.model = *std::move(model);
  RETURN_IF_ERROR(FollowKerasRelease(task.file, task.model));
  for (const Variable& variable : task.model.variables) {
    task.variables.push_back({variable.path, variable.shape});
  }
  return CheckWeights(task, settings);
}

absl::Status Split(Task& task, const Settings& settings) {
  const int64_t examples = task.training_arrays.front().examples();
  task.training = {0, examples, settings.batch_size};
  const std::vector<ArrayFile>& held_out = task.validation_arrays;
  task.validation = {0, held_out.empty() ? 0 : held_out.front().examples(), settings.batch_size};
  if (settings.validation_split == 0) return absl::OkStatus();
  // The same arithmetic as Keras's, so that the same examples are held out.
  const auto kept = static_cast<int64_t>(
      std::floor(static_cast<double>(examples) * (1 - settings.validation_split)));
  if (kept == 0 || kept >= examples) {
    return BadInput("a validation split of ", settings.validation_split, " leaves none of ",
                    Count(examples, "example"), " for ", kept == 0 ? "training" : "validation");
  }
  task.training.examples = kept;
  task.validation = {kept, examples - kept, settings.batch_size};
  return absl::OkStatus();
}

// So that a slip is found now, and not after hours of training.
absl::Status CheckWritable(const Path& path) {
  if (path.empty()) return absl::OkStatus();
  std::error_code missing;
  const std::filesystem::file_status status = std::filesystem::status(path, missing);
  if (!path.has_filename() || (exists(status) && !is_regular_file(status))) {
    return BadInput("cannot write ", Printable(path.native()), ": it is not a regular file");
  }
  if (access((path.parent_path() / ".").c_str(), W_OK) != 0) return ErrnoError("write", path);
  return absl::OkStatus();
}

absl::StatusOr<std::vector<ExampleReader>> OpenEach(const std::vector<ArrayFile>& arrays,
                                                    const Model& model, const Settings& settings,
                                                    bool training) {
  std::vector<ExampleReader> readers;
  if (arrays.empty()) return readers;
  for (const ArrayFile& array : arrays) {
    if (array.needs_copy() && array.header().data_size >= kCopyWorthMentioning) {
      Say(absl::StrCat(array.name(),
                       " is compressed or in Fortran order; making a working copy of ",
                       FormatSize(array.header().data_size), " on disk"));
    }
    Meaning meaning = MeaningOf(model, readers.size());
    if (training && &array == &arrays.back()) meaning.class_weights = settings.class_weights;
    ASSIGN_OR_RETURN(ExampleReader reader,
                     ExampleReader::Open(array, meaning, settings.scratch_folder));
    readers.push_back(std::move(reader));
  }
  for (const std::vector<const Feed*> feeds = model.feeds(); readers.size() < feeds.size();) {
    readers.push_back(ExampleReader::OfOnes(ElementCount(feeds[readers.size()]->shape)));
  }
  return readers;
}

}  // namespace

absl::StatusOr<Task> OpenModel(const Settings& settings, const DataShapes& shapes,
                               bool sets_learning_rate) {
  ASSIGN_OR_RETURN(KerasFile file, KerasFile::Open(settings.model.path, settings.model.name));
  Task task{.file = std::move(file)};
  RETURN_IF_ERROR(LoadModel(task, settings, shapes, sets_learning_rate));
  return task;
}

absl::StatusOr<Task> OpenTask(const Settings& settings) {
  ASSIGN_OR_RETURN(KerasFile file, KerasFile::Open(settings.model.path, settings.model.name));
  Task task{.file = std::move(file)};
  RETURN_IF_ERROR(CheckFileIsComplete(task.file));
  ASSIGN_OR_RETURN(DataFiles data, OpenDataFiles(settings, task.file.config()));
  task.training_arrays = std::move(data.training);
  task.validation_arrays = std::move(data.validation);
  RETURN_IF_ERROR(LoadModel(task, settings, data.shapes, /*sets_learning_rate=*/false));
  RETURN_IF_ERROR(Split(task, settings));
  for (const auto* arrays : {&task.training_arrays, &task.validation_arrays}) {
    for (size_t i = 0; i < arrays->size(); ++i) {
      RETURN_IF_ERROR(CheckIndices((*arrays)[i], MeaningOf(task.model, i), kIndicesCheckedAhead));
    }
  }
  RETURN_IF_ERROR(CheckWritable(settings.output));
  RETURN_IF_ERROR(CheckWritable(settings.history));
  return task;
}

absl::StatusOr<Readers> OpenReaders(const Task& task, const Settings& settings) {
  Readers readers;
  ASSIGN_OR_RETURN(readers.training,
                   OpenEach(task.training_arrays, task.model, settings, /*training=*/true));
  ASSIGN_OR_RETURN(readers.validation,
                   OpenEach(task.validation_arrays, task.model, settings, /*training=*/false));
  return readers;
}

}  // namespace trainshed::trainer
