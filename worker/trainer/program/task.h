// A model and its data, opened and checked against each other.
#pragma once

#include <span>
#include <vector>

#include "absl/status/statusor.h"
#include "worker/trainer/data/batch_stream.h"
#include "worker/trainer/files/keras_file.h"
#include "worker/trainer/model/keras_config.h"
#include "worker/trainer/program/settings.h"

namespace trainshed::trainer {

struct Task {
  KerasFile file;
  Model model;
  // Those of the model, in its order: the weights, and then the optimizer's slots.
  std::vector<SavedVariable> variables;
  // How many of them the file has: it lacks the slots if the optimizer has never run.
  size_t saved_variables = 0;
  OptimizerCounters counters;

  // For the first of the model's feeds, in their order. Any sample weights after those are ones.
  std::vector<ArrayFile> training_arrays;
  std::vector<ArrayFile> validation_arrays;
  Batches training;
  Batches validation;
};

// Opens the model alone, for data of these shapes that comes from elsewhere.
absl::StatusOr<Task> OpenModel(const Settings& settings, const DataShapes& shapes,
                               bool sets_learning_rate);

// Reads headers, and the start of each array of labels or indices, so it is quick for any data.
absl::StatusOr<Task> OpenTask(const Settings& settings);

// May have to copy or verify whole arrays.
absl::StatusOr<Readers> OpenReaders(const Task& task, const Settings& settings);

}  // namespace trainshed::trainer
