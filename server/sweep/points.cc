#include "server/sweep/points.h"

#include <algorithm>
#include <limits>
#include <ranges>
#include <set>
#include <utility>

#include "absl/container/flat_hash_set.h"
#include "absl/strings/ascii.h"
#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "base/status_macros.h"
#include "base/text.h"
#include "base/text_file.h"
#include "base/units.h"

namespace trainshed::server {
namespace {

constexpr size_t kMostParameters = 100;
constexpr size_t kLongestParameterName = 100;
constexpr Bytes kMostParameterBytes = MiB(64);

absl::Status Blame(std::string_view what, std::string_view problem) {
  return absl::InvalidArgumentError(absl::StrCat(Printable(what, 200), ": ", problem));
}

template <typename Values>
absl::StatusOr<PointTable> AxisOf(const std::string& name, const Values& values) {
  if (values.empty()) return Blame("--grid " + name, "it has no values");
  PointTable axis{.names = {name}};
  for (const std::string& value : values) axis.rows.push_back({value});
  return axis;
}

absl::StatusOr<PointTable> ReadTypedAxis(const std::string& text) {
  const size_t equals = text.find('=');
  if (equals == std::string::npos || EscapeStrayBytes(text) != text) {
    return Blame("--grid " + text, "it is not NAME=A,B,... in UTF-8");
  }
  const std::string name(absl::StripAsciiWhitespace(text.substr(0, equals)));
  const absl::StatusOr<std::vector<std::string>> values = SplitValues(text.substr(equals + 1));
  if (!values.ok()) return Blame("--grid " + name, values.status().message());
  return AxisOf(name, *values);
}

absl::Status CheckNames(const std::vector<std::string>& names) {
  if (names.empty()) return absl::InvalidArgumentError("a sweep needs --grid or --from");
  if (names.size() > kMostParameters) {
    return absl::InvalidArgumentError(absl::StrCat("the sweep has ", names.size(),
                                                   " parameters; the limit is ", kMostParameters));
  }
  for (std::set<std::string_view> seen; const std::string& name : names) {
    const std::string subject = absl::StrCat("the parameter '", name, "'");
    if (name.empty() || name.size() > kLongestParameterName ||
        name.find_first_of("{}") != std::string::npos) {
      return Blame(subject, "a name has 1 to 100 bytes, and no braces");
    }
    if (!seen.insert(name).second) return Blame(subject, "it is given twice");
  }
  return absl::OkStatus();
}

// Moves to the front, one by one, the run with most values that no earlier one has had. Of equals
// it takes the nearest to an even spread, so that a single axis gives both ends and the middle.
void PutTrialFirst(std::vector<v1::SweepRun>& runs) {
  const int64_t last = std::ssize(runs) - 1;
  absl::flat_hash_set<std::pair<std::string, std::string>> tried;
  for (int place = 0; place < kTrialRuns && last >= kTrialRuns; ++place) {
    const auto merit = [&](const v1::SweepRun& run) {
      const auto is_new = [&](const v1::Parameter& each) {
        return !tried.contains(std::pair(each.name(), each.value()));
      };
      return std::pair(std::ranges::count_if(run.parameters(), is_new),
                       -std::abs(run.point() - last * place / (kTrialRuns - 1)));
    };
    const auto best = std::ranges::max_element(runs.begin() + place, runs.end(), {}, merit);
    for (const v1::Parameter& each : best->parameters()) tried.emplace(each.name(), each.value());
    std::rotate(runs.begin() + place, best, best + 1);
  }
}

}  // namespace

absl::StatusOr<Points> Points::Read(const v1::Sweep& sweep) {
  if (sweep.max_parallel() < 0) return Blame("--max-parallel", "it is negative");
  Points points;
  points.has_file_ = sweep.has_file();
  if (sweep.has_file()) {
    absl::StatusOr<PointTable> table = ReadPointsFile(sweep.file());
    if (!table.ok()) return Blame(sweep.file_name(), table.status().message());
    points.factors_.push_back(*std::move(table));
  }
  for (const v1::Axis& axis : sweep.grid()) {
    ASSIGN_OR_RETURN(points.factors_.emplace_back(), AxisOf(axis.name(), axis.values()));
  }
  for (const std::string& text : sweep.typed_grid()) {
    ASSIGN_OR_RETURN(points.factors_.emplace_back(), ReadTypedAxis(text));
  }
  RETURN_IF_ERROR(CheckNames(points.names()));
  return points;
}

int64_t Points::count() const {
  int64_t count = 1;
  for (const PointTable& factor : factors_) {
    if (__builtin_mul_overflow(count, std::ssize(factor.rows), &count)) {
      return std::numeric_limits<int64_t>::max();
    }
  }
  return count;
}

std::vector<std::string> Points::names() const {
  std::vector<std::string> names;
  for (const PointTable& factor : factors_) {
    names.insert(names.end(), factor.names.begin(), factor.names.end());
  }
  return names;
}

std::vector<std::string> Points::grid_names() const {
  std::vector<std::string> names;
  for (const PointTable& axis : factors_ | std::views::drop(has_file_ ? 1 : 0)) {
    names.push_back(axis.names.front());
  }
  return names;
}

absl::StatusOr<std::vector<v1::SweepRun>> Points::Expand() const {
  std::vector<v1::SweepRun> runs(count());
  Bytes size = 0;
  for (int point = 0; v1::SweepRun& run : runs) {
    run.set_point(point++);
    size_t period = runs.size();
    for (const PointTable& factor : factors_) {
      period /= factor.rows.size();
      const std::vector<std::string>& row = factor.rows[run.point() / period % factor.rows.size()];
      for (size_t column = 0; column < row.size(); ++column) {
        if (absl::StrContains(row[column], '\0')) {
          return Blame(factor.names[column], "a value holds a NUL byte");
        }
        v1::Parameter& parameter = *run.add_parameters();
        parameter.set_name(factor.names[column]);
        parameter.set_value(row[column]);
      }
    }
    size += static_cast<Bytes>(run.ByteSizeLong());
    if (size > kMostParameterBytes) {
      return absl::InvalidArgumentError("the parameters of all the runs take more than " +
                                        FormatSize(kMostParameterBytes));
    }
  }
  PutTrialFirst(runs);
  return runs;
}

}  // namespace trainshed::server
