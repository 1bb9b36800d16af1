// Reads one of Keras's losses or metrics.
#pragma once

#include <cstdint>

#include "absl/status/statusor.h"
#include "worker/trainer/model/measure.h"
#include "worker/trainer/model/options.h"

namespace trainshed::trainer {

// Settles the names that Keras reads by the data: "accuracy" and "crossentropy".
struct TargetForm {
  int64_t columns = 1;  // Of the output.
  bool labels = false;  // Each row's target is the number of a class.
};

// `given` is a name, a function or an object. These set the options, and the name that Keras gives
// it, but not what it reads. `rule.labels` tells whether it needs labels.
absl::StatusOr<Measure> ReadLoss(Json given, TargetForm form);
absl::StatusOr<Measure> ReadMetric(Json given, TargetForm form);

}  // namespace trainshed::trainer
