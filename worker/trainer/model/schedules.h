// Keras's own learning-rate schedules.
#pragma once

#include "absl/status/statusor.h"
#include "worker/trainer/model/model.h"
#include "worker/trainer/model/options.h"

namespace trainshed::trainer {

absl::StatusOr<RateSchedule> ReadSchedule(Json given);

}  // namespace trainshed::trainer
