// The arrays that the command line names, put in the order of the model's feeds.
#pragma once

#include <string_view>
#include <vector>

#include "absl/status/statusor.h"
#include "worker/trainer/files/array_file.h"
#include "worker/trainer/model/keras_config.h"
#include "worker/trainer/program/settings.h"

namespace trainshed::trainer {

struct DataFiles {
  // The inputs, the targets, and any sample weights. With class weights, the last array of
  // `training` is the targets again, from which they are read.
  std::vector<ArrayFile> training;
  // Empty if validation uses the same arrays, or there is none.
  std::vector<ArrayFile> validation;
  DataShapes shapes;
};

// `config` is the model's, for the names of its inputs and outputs. Only headers are read.
absl::StatusOr<DataFiles> OpenDataFiles(const Settings& settings, std::string_view config);

}  // namespace trainshed::trainer
