#include "server/jobs/groups.h"

#include <map>
#include <string>
#include <utility>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "base/status_macros.h"
#include "base/text.h"
#include "re2/re2.h"
#include "server/sweep/points.h"

namespace trainshed::server {
namespace {

constexpr LazyRE2 kAnyNumber = {R"(\d[\d.e+-]*)"};

// Equal for runs whose failures differ only by their own values, and by numbers.
std::string FailureOf(const v1::Job& run) {
  std::string summary = run.summary();
  for (const v1::Parameter& parameter : run.spec().run().parameters()) {
    if (parameter.value().empty()) continue;
    RE2::GlobalReplace(
        &summary,
        absl::StrCat(R"((^|[^\pL\pN]))", RE2::QuoteMeta(parameter.value()), R"(($|[^\pL\pN]))"),
        R"(\10\2)");
  }
  RE2::GlobalReplace(&summary, *kAnyNumber, "0");
  if (run.attempts().empty()) return summary;
  const v1::Attempt& last = *run.attempts().rbegin();
  return absl::StrCat(last.cause(), " ", last.exit_code(), " ", last.signal(), " ", summary);
}

std::string CountRuns(const v1::Group& group, int64_t all) {
  std::vector<std::string> parts;
  for (const auto& [count, state] :
       {std::pair(group.succeeded(), "succeeded"), std::pair(group.failed(), "failed"),
        std::pair(group.cancelled(), "cancelled"), std::pair(group.running(), "running"),
        std::pair(group.queued(), "queued")}) {
    if (count > 0) parts.push_back(absl::StrCat(count, " ", state));
  }
  return absl::StrCat(Count(all, "run"), ": ", absl::StrJoin(parts, ", "), ".");
}

}  // namespace

std::optional<GroupId> GroupOf(const v1::JobSpec& spec) { return ParseGroupId(spec.run().group()); }

absl::StatusOr<std::vector<JobId>> LatestRuns(const Store& store, GroupId id) {
  ASSIGN_OR_RETURN(const auto all, store.RunsOf(id));
  std::map<int, JobId> by_point;
  for (const auto& [job, point] : all) by_point[point] = job;
  std::vector<JobId> latest;
  latest.reserve(by_point.size());
  for (const auto& [point, job] : by_point) latest.push_back(job);
  return latest;
}

absl::StatusOr<std::vector<JobRecord>> ReadLatestRuns(const Store& store, GroupId id) {
  ASSIGN_OR_RETURN(const std::vector<JobId> latest, LatestRuns(store, id));
  std::vector<JobRecord> runs;
  for (const JobId job : latest) {
    absl::StatusOr<JobRecord> run = store.GetJob(job);
    if (absl::IsNotFound(run.status())) continue;
    ASSIGN_OR_RETURN(runs.emplace_back(), std::move(run));
  }
  return runs;
}

absl::StatusOr<v1::Group> DescribeGroup(const Store& store, const GroupRecord& record) {
  ASSIGN_OR_RETURN(const std::vector<JobRecord> runs, ReadLatestRuns(store, GroupId{record.id()}));
  std::map<v1::JobState, int> counts;
  for (const JobRecord& run : runs) ++counts[run.job().state()];
  v1::Group group = record.group();
  for (const v1::JobState state :
       {v1::JOB_STATE_SUCCEEDED, v1::JOB_STATE_CANCELLED, v1::JOB_STATE_FAILED,
        v1::JOB_STATE_QUEUED, v1::JOB_STATE_RUNNING}) {
    if (counts[state] > 0) group.set_state(state);
  }
  group.set_queued(counts[v1::JOB_STATE_QUEUED]);
  group.set_running(counts[v1::JOB_STATE_RUNNING]);
  group.set_succeeded(counts[v1::JOB_STATE_SUCCEEDED]);
  group.set_failed(counts[v1::JOB_STATE_FAILED]);
  group.set_cancelled(counts[v1::JOB_STATE_CANCELLED]);
  group.set_summary(CountRuns(group, std::ssize(runs)));
  if (!record.halt().empty()) {
    absl::StrAppend(group.mutable_summary(), " The rest were cancelled, because ", record.halt(),
                    " Once that is mended, `trainshed resume ", group.id(), "` runs them.");
  }
  return group;
}

bool JudgeRun(const JobRecord& ended, GroupRecord& group) {
  store::v1::Trial& trial = *group.mutable_trial();
  const v1::Job& run = ended.job();
  if (ended.id() > trial.last_job() && run.state() != v1::JOB_STATE_SUCCEEDED) return false;
  const std::string failure = FailureOf(run);
  if (run.state() != v1::JOB_STATE_FAILED ||
      (trial.failures() > 0 && failure != trial.signature())) {
    group.clear_trial();
    return false;
  }
  trial.set_signature(failure);
  trial.set_failures(trial.failures() + 1);
  if (trial.failures() < kTrialRuns) return false;
  group.clear_trial();
  group.set_halt(absl::StrCat(kTrialRuns, " runs from across the grid failed alike, and none ",
                              "succeeded. Job ", run.id(), ": ", run.summary()));
  return true;
}

}  // namespace trainshed::server
