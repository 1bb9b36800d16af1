// What the trainer is asked to do: its command line, and the variables of its job.
#pragma once

#include <cstdint>
#include <map>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "absl/status/statusor.h"
#include "base/file.h"
#include "worker/trainer/engine/plan.h"
#include "worker/trainer/model/keras_config.h"

namespace trainshed::trainer {

struct NamedPath {
  std::string path;
  // As messages show it.
  std::string name;
};

// As they were given, so each may start with "NAME=".
struct ArrayPaths {
  std::vector<NamedPath> inputs, targets, sample_weights;
};

// `word` may name one of the job's inputs.
NamedPath Locate(std::string_view word);

struct Settings {
  // If set, printing it is all there is to do: help, or the version.
  std::string text;
  bool plan_only = false;
  // Where relative paths start. Empty: the current folder.
  Path folder;

  NamedPath model;
  ArrayPaths training;
  // Empty if none were named.
  ArrayPaths validation;
  double validation_split = 0;
  std::map<int64_t, float> class_weights;
  std::optional<KerasBackend> keras_backend;
  // If set, batches come from trainshed.fit and not from files, and this JSON gives their shapes.
  std::string driven;
  int64_t epochs = 1;
  int64_t initial_epoch = 0;
  int64_t batch_size = 32;
  bool shuffle = true;
  std::optional<uint64_t> seed;
  // 0: by the time that has passed.
  int64_t checkpoint_steps = 0;
  bool quiet = false;
  bool bar = true;

  // Each is empty if it is not to be written.
  Path output;
  Path history;
  Path metrics;
  Path checkpoint_folder;
  Path scratch_folder;

  std::string device = "cpu";
  Footprint budget = {kUnlimited, kUnlimited};
  int64_t micro_batch_limit = kWholeBatch;
};

// Also reads the environment. Not thread-safe.
absl::StatusOr<Settings> ReadSettings(int argc, char** argv);

}  // namespace trainshed::trainer
