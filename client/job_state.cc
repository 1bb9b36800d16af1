#include "client/job_state.h"

#include <algorithm>
#include <cmath>
#include <csignal>
#include <functional>

#include "absl/strings/str_cat.h"
#include "absl/strings/strip.h"
#include "base/text.h"

namespace trainshed {

bool HasEnded(const v1::Job& job) {
  return job.state() == v1::JOB_STATE_SUCCEEDED || job.state() == v1::JOB_STATE_FAILED ||
         job.state() == v1::JOB_STATE_CANCELLED;
}

std::vector<std::string> WarningsOf(const v1::Job& job) {
  if (job.attempts().empty()) return {};
  const auto& warnings = job.attempts().rbegin()->warnings();
  return {warnings.begin(), warnings.end()};
}

const v1::Progress& ProgressOf(const v1::Job& job) {
  const auto found = std::find_if(job.attempts().rbegin(), job.attempts().rend(),
                                  std::mem_fn(&v1::Attempt::has_progress));
  return found == job.attempts().rend() ? v1::Progress::default_instance() : found->progress();
}

std::optional<double> MetricOf(const v1::Job& job, std::string_view name) {
  const v1::Progress& progress = ProgressOf(job);
  if (name == "loss" && progress.has_loss()) return progress.loss();
  const auto found = std::ranges::find(progress.metrics(), name, &v1::Metric::name);
  return found == progress.metrics().end() ? std::nullopt : std::optional(found->value());
}

int ExitStatusOf(const v1::Job& job) {
  constexpr int kTerminated = 128 + SIGTERM;
  if (job.state() == v1::JOB_STATE_SUCCEEDED) return 0;
  const bool cancelled = job.state() == v1::JOB_STATE_CANCELLED;
  if (job.attempts().empty()) return cancelled ? kTerminated : 1;
  const v1::Attempt& last = *job.attempts().rbegin();
  // Cancelled while it waited for a retry: the earlier crash is not how the job ended.
  if (cancelled && last.cause() != v1::CAUSE_CANCELLED) return kTerminated;
  if (last.signal() != 0) return 128 + last.signal();
  if (last.exit_code() != 0) return last.exit_code();
  return cancelled || last.cause() == v1::CAUSE_TIMEOUT ? kTerminated : 1;
}

absl::Status SortByMetric(std::string_view key, std::vector<v1::Job>& jobs) {
  const double sign = absl::ConsumePrefix(&key, "-") ? -1 : 1;
  const auto place = [&](const v1::Job& job) {
    const double value = MetricOf(job, key).value_or(NAN);
    return std::pair(std::isnan(value), std::isnan(value) ? 0 : sign * value);
  };
  std::ranges::stable_sort(jobs, {}, place);
  if (jobs.empty() ||
      std::ranges::any_of(jobs, [&](const v1::Job& job) { return MetricOf(job, key).has_value(); }))
    return absl::OkStatus();
  return absl::NotFoundError(
      absl::StrCat("none of these jobs has a metric named '", Printable(key), "'"));
}

}  // namespace trainshed
