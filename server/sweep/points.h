// The points of a sweep, and the order in which they are run.
#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "server/sweep/points_file.h"
#include "trainshed/v1/job_service.pb.h"

namespace trainshed::server {

// So many runs from across the grid go first. If all of them fail alike, the sweep is broken.
inline constexpr int kTrialRuns = 5;

// A sweep that has been read, but not expanded.
class Points {
 public:
  static absl::StatusOr<Points> Read(const v1::Sweep& sweep);

  // It stops at the largest int64_t.
  int64_t count() const;
  // The file's columns, and then the axes.
  std::vector<std::string> names() const;
  // Those of the axes.
  std::vector<std::string> grid_names() const;

  // Each run with its point and parameters, in the order in which they are to start: first
  // kTrialRuns that differ as much as can be, and then the rest as loops would give them.
  // INVALID_ARGUMENT if that would take too much memory.
  absl::StatusOr<std::vector<v1::SweepRun>> Expand() const;

 private:
  // The file, if any, and then each axis. The last varies fastest.
  std::vector<PointTable> factors_;
  bool has_file_ = false;
};

}  // namespace trainshed::server
