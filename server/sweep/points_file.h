// Reads the rows of a sweep from CSV or JSON Lines, as spreadsheets and scripts save them.
#pragma once

#include <string>
#include <string_view>
#include <vector>

#include "absl/status/statusor.h"

namespace trainshed::server {

// Each row has a value for each name.
struct PointTable {
  std::vector<std::string> names;
  std::vector<std::vector<std::string>> rows;
};

// An error names the line.
absl::StatusOr<PointTable> ReadPointsFile(std::string_view content);

// The values in "A,B". A comma within quotes or brackets is part of its value.
absl::StatusOr<std::vector<std::string>> SplitValues(std::string_view text);

}  // namespace trainshed::server
