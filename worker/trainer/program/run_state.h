// How far a run has come: what a checkpoint holds beside the variables.
#pragma once

#include <map>
#include <string>
#include <string_view>
#include <vector>

#include "absl/status/statusor.h"
#include "worker/trainer/data/schedule.h"
#include "worker/trainer/engine/totals.h"

namespace trainshed::trainer {

// By their keys in Keras's history.
using Logs = std::map<std::string, double>;

struct EpochRecord {
  Logs logs;
  // Of its training steps, without validation or checkpoints.
  double seconds = 0;
};

struct RunState {
  // Tells this run's checkpoints from those of another model, data or settings.
  std::string identity;
  uint64_t seed = 0;
  int64_t earlier_steps = 0;
  int64_t micro_batch = 0;
  // Never inside an epoch's validation.
  Position position;
  // Of the epoch's training so far.
  Totals totals;
  double seconds = 0;
  std::vector<EpochRecord> history;
};

// Every number comes back with the same bits.
std::string Serialize(const RunState& state);
absl::StatusOr<RunState> ParseRunState(std::string_view text);

// The file that --history names.
std::string FormatHistory(const RunState& state, int64_t steps, int64_t planned_host_bytes);

// One line of TRAINSHED_METRICS.
std::string FormatMetrics(const std::map<std::string, int64_t>& counts, const Logs& logs);

}  // namespace trainshed::trainer
