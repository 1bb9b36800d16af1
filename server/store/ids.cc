#include "server/store/ids.h"

#include "absl/strings/numbers.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_split.h"
#include "base/text.h"

namespace trainshed::server {

std::string ToString(JobId job) { return absl::StrCat(static_cast<int64_t>(job)); }

std::string ToString(GroupId group) { return absl::StrCat("g", static_cast<int64_t>(group)); }

std::string ToString(AttemptId attempt) {
  return absl::StrCat(ToString(attempt.job), ".", attempt.number);
}

std::string RankSuffix(int rank) { return rank == 0 ? "" : absl::StrCat(".r", rank); }

std::string ToString(WorkerId worker) { return ToString(worker.attempt) + RankSuffix(worker.rank); }

absl::StatusOr<JobId> ParseJobId(std::string_view text) {
  int64_t number = 0;
  if (!absl::SimpleAtoi(text, &number) || number <= 0 || absl::StrCat(number) != text) {
    return NoSuchJob(text);
  }
  return JobId{number};
}

std::optional<GroupId> ParseGroupId(std::string_view text) {
  int64_t number = 0;
  const bool parsed = text.starts_with('g') && absl::SimpleAtoi(text.substr(1), &number) &&
                      number > 0 && ToString(GroupId{number}) == text;
  return parsed ? std::optional(GroupId{number}) : std::nullopt;
}

std::optional<AttemptId> ParseAttemptId(std::string_view text) {
  const std::pair<std::string_view, std::string_view> parts = absl::StrSplit(text, '.');
  const absl::StatusOr<JobId> job = ParseJobId(parts.first);
  int number = 0;
  if (!job.ok() || !absl::SimpleAtoi(parts.second, &number)) return std::nullopt;
  const AttemptId attempt{*job, number};
  return ToString(attempt) == text ? std::optional(attempt) : std::nullopt;
}

std::optional<WorkerId> ParseWorkerId(std::string_view text) {
  const std::pair<std::string_view, std::string_view> parts = absl::StrSplit(text, ".r");
  const std::optional<AttemptId> attempt = ParseAttemptId(parts.first);
  int rank = 0;
  if (!attempt || (!parts.second.empty() && !absl::SimpleAtoi(parts.second, &rank))) {
    return std::nullopt;
  }
  const WorkerId worker{*attempt, rank};
  return rank >= 0 && ToString(worker) == text ? std::optional(worker) : std::nullopt;
}

absl::Status NoSuchGroup(std::string_view id) {
  return absl::NotFoundError(absl::StrCat("there is no group '", Printable(id, 100), "'"));
}

absl::Status NoSuchJob(std::string_view id) {
  if (ParseGroupId(id)) {
    return absl::NotFoundError(absl::StrCat("'", id,
                                            "' is a group's ID, and this takes a job's; "
                                            "`trainshed list --group ",
                                            id, "` lists its runs"));
  }
  return absl::NotFoundError(absl::StrCat("there is no job '", Printable(id, 100), "'"));
}

}  // namespace trainshed::server
