#include "server/web/api.h"

#include <algorithm>
#include <limits>
#include <ranges>
#include <utility>
#include <vector>

#include "absl/strings/escaping.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "absl/strings/str_split.h"
#include "absl/strings/strip.h"
#include "base/rpc/json.h"
#include "base/rpc/ranks.h"
#include "base/status_macros.h"
#include "base/text.h"
#include "server/jobs/groups.h"
#include "server/rpc/views.h"
#include "server/store/memory_history.h"
#include "server/web/log_window.h"

namespace trainshed::server::web {
namespace {

constexpr size_t kMaxLiveRows = 100;
constexpr int kEndedRows = 20;
constexpr int kAttemptsInRow = 2;
constexpr size_t kMaxCommandBytes = 200;
constexpr size_t kMaxRunRows = 2000;

Response JsonResponse(std::string body) { return {.type = kJsonType, .body = std::move(body)}; }

absl::Status NoSuchPage() { return absl::NotFoundError("there is no such page"); }

// A command may have megabytes and a job 1,000 attempts, and a row shows little of either.
void ShortenToRow(v1::Job& job) {
  v1::JobSpec spec;
  spec.set_priority(job.spec().priority());
  spec.set_nodes(job.spec().nodes());
  if (job.spec().has_run()) spec.mutable_run()->set_group(job.spec().run().group());
  spec.add_command(Printable(absl::StrJoin(job.spec().command(), " "), kMaxCommandBytes));
  *job.mutable_spec() = std::move(spec);
  job.clear_results();
  job.mutable_attempts()->DeleteSubrange(0, std::max(0, job.attempts_size() - kAttemptsInRow));
  for (v1::Attempt& attempt : *job.mutable_attempts()) {
    attempt.clear_evidence();
    attempt.clear_ranks();
  }
}

std::string Rows(const Backend& backend, const Principal& principal, const std::vector<JobId>& ids,
                 v1::JobState state) {
  std::vector<v1::Job> jobs;
  for (const JobId id : ids) {
    absl::StatusOr<v1::Job> job = ViewJob(backend, principal, id);
    // It may have moved on since the tally named it.
    if (job.ok() && job->state() == state) ShortenToRow(jobs.emplace_back(*std::move(job)));
  }
  return ToJson(jobs);
}

Response Overview(const Backend& backend, const JobTally& tally, const Principal& principal) {
  const std::string devices = ToJson(ViewDevices(backend, principal));
  const JobTally::Live live = tally.ListLive(
      principal.admin ? std::nullopt : std::optional<std::string_view>(principal.name),
      kMaxLiveRows);
  return JsonResponse(absl::StrCat(
      R"({"server":)", ToJson(ViewServer(backend, principal)), R"(,"devices":)", devices,
      R"(,"running":)", Rows(backend, principal, live.running, v1::JOB_STATE_RUNNING),
      R"(,"queued":)", Rows(backend, principal, live.queued, v1::JOB_STATE_QUEUED),
      R"(,"running_count":)", live.running_count, R"(,"queued_count":)", live.queued_count,
      R"(,"endings":)", live.ended_count, "}"));
}

absl::StatusOr<Response> Ended(const Backend& backend, const Principal& principal,
                               const Request& request) {
  v1::ListJobsRequest listing;
  listing.set_page_size(kEndedRows);
  if (const auto page = request.query.find("page"); page != request.query.end()) {
    listing.set_page_token(page->second);
  }
  for (const auto state :
       {v1::JOB_STATE_SUCCEEDED, v1::JOB_STATE_FAILED, v1::JOB_STATE_CANCELLED}) {
    listing.add_states(state);
  }
  ASSIGN_OR_RETURN(v1::ListJobsResponse page, ViewJobs(backend, principal, listing));
  for (v1::Job& job : *page.mutable_jobs()) ShortenToRow(job);
  return JsonResponse(ToJson(page));
}

// Of a run's attempts, only what leads to their curves.
void ShortenToRun(v1::Job& job) {
  v1::Job run;
  run.set_id(job.id());
  run.set_state(job.state());
  for (const v1::Parameter& parameter : job.spec().run().parameters()) {
    run.mutable_spec()->mutable_run()->add_parameters()->set_value(
        Printable(parameter.value(), kMaxCommandBytes));
  }
  for (const v1::Attempt& attempt : job.attempts()) {
    if (!attempt.has_progress()) continue;
    v1::Attempt& kept = *run.add_attempts();
    kept.set_number(attempt.number());
    *kept.mutable_progress() = attempt.progress();
    if (attempt.has_end_time()) *kept.mutable_end_time() = attempt.end_time();
  }
  job = std::move(run);
}

absl::StatusOr<Response> GroupWithRuns(const Backend& backend, const Principal& principal,
                                       std::string_view id) {
  ASSIGN_OR_RETURN(const v1::Group group, ViewGroup(backend, principal, id));
  ASSIGN_OR_RETURN(const std::vector<JobId> ids,
                   LatestRuns(*backend.store, ParseGroupId(id).value()));
  std::vector<v1::Job> runs;
  for (const JobId run : ids | std::views::take(kMaxRunRows)) {
    absl::StatusOr<v1::Job> job = ViewJob(backend, principal, run);
    if (job.ok()) ShortenToRun(runs.emplace_back(*std::move(job)));
  }
  return JsonResponse(absl::StrCat(R"({"group":)", ToJson(group), R"(,"runs":)", ToJson(runs),
                                   R"(,"run_count":)", ids.size(), "}"));
}

absl::StatusOr<Bytes> Offset(const Request& request, std::string_view name, Bytes otherwise) {
  const auto given = request.query.find(name);
  if (given == request.query.end()) return otherwise;
  Bytes offset = 0;
  if (absl::SimpleAtoi(given->second, &offset) && offset >= 0) return offset;
  return absl::InvalidArgumentError(absl::StrCat("'", name, "' must be a count of bytes"));
}

absl::StatusOr<Response> WindowResponse(const absl::StatusOr<LogWindow>& window) {
  RETURN_IF_ERROR(window.status());
  const auto format = [](std::string* out, const LogWindow::Chunk& chunk) {
    absl::StrAppend(out, R"({"stream":")",
                    EnumWord(v1::LogStream_descriptor(), static_cast<int>(chunk.stream)),
                    R"(","data":")", absl::Base64Escape(chunk.data), R"("})");
  };
  return JsonResponse(absl::StrCat(R"({"start":)", window->start, R"(,"end":)", window->end,
                                   R"(,"size":)", window->size, R"(,"chunks":[)",
                                   absl::StrJoin(window->chunks, ",", format), "]}"));
}

absl::StatusOr<Response> PartOfWorker(const Backend& backend, WorkerId worker,
                                      std::string_view part, const Request& request) {
  ASSIGN_OR_RETURN(const Bytes from, Offset(request, "from", 0));
  ASSIGN_OR_RETURN(const Bytes to, Offset(request, "to", std::numeric_limits<Bytes>::max()));
  if (part == "memory") {
    ASSIGN_OR_RETURN(std::string lines,
                     ReadMemoryHistory(MemoryHistoryFile(backend.layout, worker), from));
    return Response{.body = std::move(lines)};
  }
  if (part == "metrics" || part == "observed") {
    return WindowResponse(ReadLogFrom(*backend.logs, worker, from,
                                      part == "metrics" ? LogPart::kMetrics : LogPart::kObserved));
  }
  if (part != "log") return NoSuchPage();
  return WindowResponse(request.query.contains("from")
                            ? ReadLogFrom(*backend.logs, worker, from, LogPart::kText)
                            : ReadLogUpTo(*backend.logs, worker, to));
}

}  // namespace

absl::StatusOr<Response> AnswerApi(const Backend& backend, const JobTally& tally,
                                   const Principal& principal, const Request& request) {
  const std::string_view path = absl::StripPrefix(request.path, kApiPrefix);
  if (path == "overview") return Overview(backend, tally, principal);
  if (path == "server") return JsonResponse(ToJson(ViewServer(backend, principal)));
  if (path == "ended") return Ended(backend, principal, request);
  const std::vector<std::string_view> words = absl::StrSplit(path, '/');
  if (words[0] == "groups" && words.size() == 2) return GroupWithRuns(backend, principal, words[1]);
  if (words[0] != "jobs" || (words.size() != 2 && words.size() != 4)) return NoSuchPage();
  ASSIGN_OR_RETURN(const v1::Job job, ViewJob(backend, principal, words[1]));
  if (words.size() == 2) return JsonResponse(ToJson(job));
  // Such as "2", or "2.r3" for one rank.
  const std::optional<WorkerId> worker = ParseWorkerId(absl::StrCat(job.id(), ".", words[2]));
  if (!worker || worker->attempt.number < 1 || worker->attempt.number > job.attempts_size()) {
    return absl::NotFoundError(absl::StrCat("job ", job.id(), " has no such attempt"));
  }
  RETURN_IF_ERROR(CheckRank(job, worker->rank));
  return PartOfWorker(backend, *worker, words[3], request);
}

}  // namespace trainshed::server::web
