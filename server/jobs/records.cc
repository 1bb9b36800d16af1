#include "server/jobs/records.h"

#include <algorithm>
#include <csignal>
#include <utility>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "base/rpc/time.h"
#include "server/jobs/gang_verdict.h"
#include "server/jobs/spec.h"

namespace trainshed::server {
namespace {

using scheduler::StopKind;

static_assert(static_cast<int>(Cause::kPreempted) == v1::CAUSE_PREEMPTED);
static_assert(static_cast<int>(scheduler::BudgetSource::kFirstRun) == v1::BUDGET_SOURCE_FIRST_RUN);
static_assert(static_cast<int>(scheduler::DeviceKind::kHip) == v1::DEVICE_KIND_HIP);
static_assert(static_cast<int>(StopKind::kGiveBack) == store::v1::STOP_KIND_GIVE_BACK);
static_assert(static_cast<int>(scheduler::ParkReason::kIdle) == store::v1::PARK_REASON_IDLE);
static_assert(static_cast<int>(scheduler::ParkStep::kReturning) == store::v1::PARK_STEP_RETURNING);
static_assert(static_cast<int>(scheduler::Phase::kDelivering) == v1::PHASE_DELIVERING);

scheduler::BudgetSource SourceOf(v1::BudgetSource source) {
  return static_cast<scheduler::BudgetSource>(source);
}

// A worker runs beside its job, so no sum may overflow on what it says.
Bytes Plausible(int64_t size) { return std::clamp<Bytes>(size, 0, GiB(1 << 20)); }

scheduler::CpuUse ToCpuUse(const v1::CpuUse& use) {
  // A NaN fails the comparison too.
  const auto plausible = [](double cpus) { return cpus > 0 ? std::min(cpus, 1e5) : 0; };
  return {plausible(use.demand()), plausible(use.least_demand()), FromProto(use.time())};
}

void CopyResult(const v1::AttemptResult& result, v1::Attempt& attempt) {
  attempt.set_summary(result.summary());
  attempt.set_advice(result.advice());
  *attempt.mutable_evidence() = result.evidence();
  attempt.set_peak_host_bytes(result.peak_host_bytes());
  for (int gpu = 0; gpu < std::min(attempt.devices_size(), result.peak_gpu_bytes_size()); ++gpu) {
    attempt.mutable_devices(gpu)->set_peak_bytes(result.peak_gpu_bytes(gpu));
  }
  *attempt.mutable_run_time() = result.run_time();
  if (result.has_exit_code()) attempt.set_exit_code(result.exit_code());
  if (result.has_signal()) attempt.set_signal(result.signal());
  attempt.set_made_progress(result.made_progress());
  attempt.set_resumed(result.resumed());
  *attempt.mutable_warnings() = result.warnings();
  attempt.set_kept_file_count(result.kept_file_count());
  attempt.set_kept_bytes(result.kept_bytes());
  attempt.set_input_bytes(result.input_bytes());
  if (result.has_progress()) {
    *attempt.mutable_progress() = result.progress();
    attempt.mutable_progress()->clear_time_left();
  }
}

// "The job succeeded on attempt 3, after killed and native_crash."
std::string DescribeLateSuccess(const v1::Job& job) {
  std::vector<std::string_view> causes;
  for (const v1::Attempt& attempt : job.attempts()) {
    const std::string_view name = CauseName(static_cast<Cause>(attempt.cause()));
    if (attempt.cause() != v1::CAUSE_NONE && std::ranges::count(causes, name) == 0)
      causes.push_back(name);
  }
  return absl::StrCat("The job succeeded on attempt ", job.attempts_size(), ", after ",
                      absl::StrJoin(causes, " and "), ".");
}

void CopyHistory(const scheduler::History& history, store::v1::History& stored) {
  stored.set_crashes(history.crashes);
  stored.set_lost_workers(history.lost_workers);
  stored.set_last_signature(history.last_signature);
  stored.set_wanted_bytes(history.host.wanted);
  stored.set_needed_bytes(history.host.needed);
  stored.set_wanted_gpu_bytes(history.gpu.wanted);
  stored.set_needed_gpu_bytes(history.gpu.needed);
  stored.mutable_faulted_gpus()->Assign(history.faulted_gpus.begin(), history.faulted_gpus.end());
  stored.set_fell_back(history.fell_back);
  stored.set_prepared(history.prepared);
  stored.set_preemptions(history.preemptions);
  stored.set_microbatch(history.microbatch);
  *stored.mutable_run_time() = ToProto(history.run_time);
}

void KeepResults(const v1::AttemptResult& result, JobRecord& record) {
  // A worker always sets `results`, if only to say that there are none.
  const bool all_stored =
      result.results().left_behind().empty() && result.results().unstored_count() == 0;
  record.set_results_whole(result.has_results() && all_stored);
  if (!result.has_results()) return;
  v1::Job& job = *record.mutable_job();
  v1::Results results = result.results();
  if (results.manifest().empty() && all_stored) return job.clear_results();
  results.set_fetched(all_stored && job.results().fetched() &&
                      job.results().manifest() == results.manifest());
  *job.mutable_results() = std::move(results);
}

}  // namespace

JobRecord NewRecord(JobId id, std::string owner, const v1::JobSpec& spec,
                    std::string idempotency_key, absl::Time now) {
  JobRecord record;
  record.set_id(static_cast<int64_t>(id));
  record.set_idempotency_key(std::move(idempotency_key));
  record.mutable_history()->set_microbatch(spec.microbatch());
  v1::Job& job = *record.mutable_job();
  job.set_id(ToString(id));
  job.set_name(spec.name());
  job.set_owner(std::move(owner));
  job.set_state(v1::JOB_STATE_QUEUED);
  *job.mutable_spec() = Redact(spec);
  if (!spec.notify().empty()) job.set_notification(kNotificationPending);
  *job.mutable_submit_time() = ToProto(now);
  return record;
}

scheduler::Job ToSchedulerJob(const JobRecord& record) {
  const store::v1::History& history = record.history();
  scheduler::Job job{
      .id = JobId{record.id()},
      .request = ToRequest(record.job().owner(), record.job().spec(), record.profile_key()),
      .history = {.attempts = record.job().attempts_size(),
                  .crashes = history.crashes(),
                  .lost_workers = history.lost_workers(),
                  .last_signature = history.last_signature(),
                  .host = {history.wanted_bytes(), history.needed_bytes()},
                  .gpu = {history.wanted_gpu_bytes(), history.needed_gpu_bytes()},
                  .faulted_gpus = {history.faulted_gpus().begin(), history.faulted_gpus().end()},
                  .fell_back = history.fell_back(),
                  .microbatch = history.microbatch(),
                  .run_time = FromProto(history.run_time()),
                  .prepared = history.prepared(),
                  .preemptions = history.preemptions()},
      .suspended = record.job().suspended()};
  if (!record.has_live()) return job;
  const v1::Attempt& attempt = LastAttempt(record);
  job.attempt.emplace().workers = record.live().workers_size();
  job.attempt->prepare_only = record.live().prepare_only();
  if (job.attempt->workers > 1) {
    const scheduler::GangCounted count = CountGang(record);
    job.attempt->placed = count.placed;
    job.attempt->claimed = count.claimed;
  }
  job.attempt->threads = attempt.threads();
  job.attempt->idle = record.live().idle();
  if (const store::v1::Parking& parking = record.live().parking(); record.live().has_parking()) {
    job.attempt->parking = {static_cast<scheduler::ParkReason>(parking.reason()),
                            static_cast<scheduler::ParkStep>(parking.step()),
                            attempt.parked_bytes(), parking.needed_bytes()};
  }
  std::vector<scheduler::Share>& shares = job.attempt->shares;
  shares.push_back(
      {.budget = attempt.host_budget_bytes(), .source = SourceOf(attempt.host_budget_source())});
  for (const v1::DeviceUse& gpu : attempt.devices()) {
    shares.push_back({gpu.id(), static_cast<scheduler::DeviceKind>(gpu.kind()), gpu.budget_bytes(),
                      SourceOf(gpu.budget_source())});
  }
  if (record.live().has_stop()) {
    const store::v1::Stop& stop = record.live().stop();
    job.attempt->stop = {static_cast<StopKind>(stop.kind()),
                         stop.graceful(),
                         stop.summary(),
                         stop.gpu().empty() ? scheduler::kHost : stop.gpu(),
                         static_cast<Cause>(stop.cause()),
                         stop.reason(),
                         stop.advice()};
  }
  return job;
}

scheduler::Profile FromRecord(const store::v1::Profile& profile) {
  return {profile.key(),
          {profile.peak_bytes().begin(), profile.peak_bytes().end()},
          profile.recency(),
          ToCpuUse(profile.cpu())};
}

store::v1::Profile ToRecord(const scheduler::Profile& profile) {
  store::v1::Profile record;
  record.set_key(profile.key);
  record.mutable_peak_bytes()->Add(profile.peaks.begin(), profile.peaks.end());
  record.set_recency(profile.recency);
  record.mutable_cpu()->set_demand(profile.cpu.demand);
  record.mutable_cpu()->set_least_demand(profile.cpu.least_demand);
  *record.mutable_cpu()->mutable_time() = ToProto(profile.cpu.time);
  return record;
}

void Record(const scheduler::StartAttempt& action, absl::Time now, JobRecord& record) {
  for (int rank = 0; rank < action.workers; ++rank) {
    record.mutable_live()->add_workers()->set_phase(v1::PHASE_PREPARING);
  }
  record.mutable_live()->set_prepare_only(action.prepare_only);
  record.mutable_job()->set_state(v1::JOB_STATE_RUNNING);
  v1::Attempt& attempt = *record.mutable_job()->add_attempts();
  attempt.set_number(action.attempt);
  attempt.set_cause(v1::CAUSE_NONE);
  attempt.set_phase(v1::PHASE_PREPARING);
  for (int rank = 0; action.workers > 1 && rank < action.workers; ++rank) {
    v1::Rank& part = *attempt.add_ranks();
    part.set_rank(rank);
    part.set_cause(v1::CAUSE_NONE);
  }
  for (const scheduler::Share& share : action.shares) {
    const auto source = static_cast<v1::BudgetSource>(share.source);
    if (share.kind == scheduler::DeviceKind::kHost) {
      attempt.set_host_budget_bytes(share.budget);
      attempt.set_host_budget_source(source);
      continue;
    }
    v1::DeviceUse& gpu = *attempt.add_devices();
    gpu.set_id(share.device);
    gpu.set_kind(static_cast<v1::DeviceKind>(share.kind));
    gpu.set_budget_bytes(share.budget);
    gpu.set_budget_source(source);
  }
  attempt.set_placement(action.placement);
  attempt.set_microbatch(action.microbatch);
  attempt.set_threads(action.threads);
  *attempt.mutable_start_time() = ToProto(now);
}

void Record(const scheduler::UpdateJob& action, absl::Time /*now*/, JobRecord& record) {
  record.mutable_job()->set_suspended(action.suspended);
  v1::JobSpec& spec = *record.mutable_job()->mutable_spec();
  spec.set_priority(action.priority);
  spec.clear_timeout();
  if (action.timeout != absl::InfiniteDuration()) *spec.mutable_timeout() = ToProto(action.timeout);
}

void Record(const scheduler::SetParking& action, absl::Time /*now*/, JobRecord& record) {
  store::v1::LiveAttempt& live = *record.mutable_live();
  live.set_idle(action.idle);
  LastAttempt(record).set_parked_bytes(action.parking ? action.parking->size : 0);
  if (!action.parking) return live.clear_parking();
  store::v1::Parking& parking = *live.mutable_parking();
  parking.set_reason(static_cast<store::v1::ParkReason>(action.parking->reason));
  parking.set_step(static_cast<store::v1::ParkStep>(action.parking->step));
  parking.set_needed_bytes(action.parking->needed);
}

void Record(const scheduler::SetBudget& action, absl::Time /*now*/, JobRecord& record) {
  v1::Attempt& attempt = LastAttempt(record);
  if (action.share == 0) return attempt.set_host_budget_bytes(action.budget);
  attempt.mutable_devices(static_cast<int>(action.share) - 1)->set_budget_bytes(action.budget);
}

void Record(const scheduler::StopAttempt& action, absl::Time /*now*/, JobRecord& record) {
  store::v1::Stop& stop = *record.mutable_live()->mutable_stop();
  stop.set_kind(static_cast<store::v1::StopKind>(action.stop.kind));
  stop.set_graceful(action.stop.graceful);
  stop.set_summary(action.stop.summary);
  stop.set_gpu(action.stop.device == scheduler::kHost ? "" : action.stop.device);
  stop.set_cause(static_cast<v1::Cause>(action.stop.cause));
  stop.set_reason(action.stop.reason);
  stop.set_advice(action.stop.advice);
}

void Record(const scheduler::EndAttempt& action, absl::Time now, JobRecord& record) {
  v1::Attempt& attempt = LastAttempt(record);
  CopyResult(ResultOfAttempt(record.live(), attempt.devices_size()), attempt);
  if (!attempt.ranks().empty()) DescribeRanks(record.live(), attempt);
  attempt.clear_phase();
  attempt.clear_parked_bytes();
  attempt.set_cause(static_cast<v1::Cause>(action.cause));
  attempt.set_recovery(action.recovery);
  *attempt.mutable_end_time() = ToProto(now);
  if (action.stop) {
    attempt.set_summary(action.stop->summary);
    attempt.set_advice(action.stop->advice);
  }
  if (action.never_ran) {
    record.mutable_job()->mutable_attempts()->RemoveLast();
  } else {
    KeepResults(record.live().workers(0).result(), record);
  }
  CopyHistory(action.history, *record.mutable_history());
  record.clear_live();
  record.mutable_job()->set_state(v1::JOB_STATE_QUEUED);
}

void Record(const scheduler::EndJob& action, absl::Time now, JobRecord& record) {
  v1::Job& job = *record.mutable_job();
  job.set_state(action.ending == scheduler::Ending::kSucceeded ? v1::JOB_STATE_SUCCEEDED
                : action.ending == scheduler::Ending::kFailed  ? v1::JOB_STATE_FAILED
                                                               : v1::JOB_STATE_CANCELLED);
  const bool took_retries = job.state() == v1::JOB_STATE_SUCCEEDED && job.attempts_size() > 1;
  job.set_summary(took_retries ? DescribeLateSuccess(job) : action.summary);
  *job.mutable_end_time() = ToProto(now);
  job.clear_suspended();
}

v1::JobSpec WithUpdates(v1::JobSpec spec, const v1::Job& job) {
  spec.set_priority(job.spec().priority());
  spec.clear_timeout();
  if (job.spec().has_timeout()) *spec.mutable_timeout() = job.spec().timeout();
  return spec;
}

bool HasUnfetchedResults(const v1::Job& job) {
  return job.has_results() && !job.results().fetched();
}

absl::Status CheckFetched(const v1::Job& job) {
  if (!HasUnfetchedResults(job)) return absl::OkStatus();
  return absl::FailedPreconditionError(absl::StrCat(
      "job ", job.id(), " has results that were never fetched; fetch them, or use --force"));
}

std::vector<JobId> DirectSources(const v1::JobSpec& spec) {
  std::vector<JobId> sources;
  const auto add = [&](const std::string& text) {
    if (const absl::StatusOr<JobId> id = ParseJobId(text); id.ok()) sources.push_back(*id);
  };
  // In place, what they wrote is there already.
  if (!spec.has_workdir()) std::ranges::for_each(spec.after(), add);
  add(spec.resume_from());
  std::ranges::for_each(InputJobs(spec), add);
  return sources;
}

const v1::Attempt& LastAttempt(const JobRecord& record) {
  return *record.job().attempts().rbegin();
}

v1::Attempt& LastAttempt(JobRecord& record) {
  return *record.mutable_job()->mutable_attempts()->rbegin();
}

AttemptId LiveAttemptOf(const JobRecord& record) {
  return {JobId{record.id()}, record.job().attempts_size()};
}

scheduler::GangCounted CountGang(const JobRecord& record) {
  scheduler::GangCounted count{JobId{record.id()}, record.job().attempts_size()};
  for (const store::v1::LiveWorker& worker : record.live().workers()) {
    count.claimed += worker.claimant().empty() ? 0 : 1;
    count.placed += worker.claimant().empty() && worker.node().empty() ? 0 : 1;
  }
  return count;
}

void SetNode(int rank, const std::string& node, JobRecord& record) {
  record.mutable_live()->mutable_workers(rank)->set_node(node);
  v1::Attempt& attempt = LastAttempt(record);
  if (rank == 0) attempt.set_node(node);
  if (rank < attempt.ranks_size()) attempt.mutable_ranks(rank)->set_node(node);
}

void SetPhase(int rank, v1::Phase phase, JobRecord& record) {
  record.mutable_live()->mutable_workers(rank)->set_phase(phase);
  // An attempt is only as far on as its last worker, and waits for any that is suspended.
  v1::Phase whole = v1::PHASE_DELIVERING;
  for (const v1::Phase each : {v1::PHASE_RUNNING, v1::PHASE_SUSPENDED, v1::PHASE_PREPARING}) {
    if (std::ranges::count(record.live().workers(), each, &store::v1::LiveWorker::phase) > 0) {
      whole = each;
    }
  }
  LastAttempt(record).set_phase(whole);
}

bool MayBeAmended(const v1::AttemptResult& result) {
  return result.cause() == v1::CAUSE_WORKER_LOST || result.cause() == v1::CAUSE_KILLED ||
         (result.cause() == v1::CAUSE_HOST_OOM && !result.hit_budget());
}

bool AmendResult(const v1::AttemptResult& seen, v1::AttemptResult& result) {
  const bool knows_better = result.cause() == v1::CAUSE_WORKER_LOST
                                ? !seen.evidence().empty()
                                : seen.cause() == v1::CAUSE_HOST_OOM;
  if (!MayBeAmended(result) || !knows_better) return false;
  result.set_cause(seen.cause());
  result.set_summary(seen.summary());
  result.set_advice(seen.advice());
  result.set_hit_budget(seen.hit_budget());
  result.mutable_evidence()->MergeFrom(seen.evidence());
  return true;
}

void KeepHighestPeaks(const v1::Attempt& seen, v1::AttemptResult& result) {
  result.set_peak_host_bytes(Plausible(std::max(result.peak_host_bytes(), seen.peak_host_bytes())));
  if (!result.has_progress() && seen.has_progress()) *result.mutable_progress() = seen.progress();
  auto& peaks = *result.mutable_peak_gpu_bytes();
  // The worker's last figure for a GPU stands, since an earlier one may have had a trial in it.
  for (int gpu = peaks.size(); gpu < seen.devices_size(); ++gpu) {
    peaks.Add(seen.devices(gpu).peak_bytes());
  }
  peaks.Truncate(seen.devices_size());
  for (int64_t& peak : peaks) peak = Plausible(peak);
}

v1::Phase PhaseOf(const v1::AttendRequest& usage) {
  const bool known = usage.phase() != v1::PHASE_UNSPECIFIED && v1::Phase_IsValid(usage.phase());
  return known ? usage.phase() : v1::PHASE_RUNNING;
}

scheduler::UsageReported ToEvent(AttemptId attempt, const v1::AttendRequest& usage) {
  scheduler::UsageReported event{.job = attempt.job,
                                 .attempt = attempt.number,
                                 .used = Plausible(usage.host_bytes()),
                                 .peak = Plausible(usage.peak_host_bytes()),
                                 .paused_at = usage.paused_at_budget_bytes(),
                                 .has_checkpoint = usage.has_checkpoint(),
                                 .has_collectives = usage.has_collectives(),
                                 .phase = static_cast<scheduler::Phase>(PhaseOf(usage)),
                                 .run_time = FromProto(usage.run_time()),
                                 .busy = usage.busy(),
                                 .has_helpers = usage.has_helpers(),
                                 .parked = usage.parked()};
  if (usage.has_park_obstacle()) event.park_obstacle = usage.park_obstacle();
  if (usage.has_cpu()) event.cpu = ToCpuUse(usage.cpu());
  for (const v1::GpuUsage& gpu : usage.gpus()) {
    event.gpus.push_back({Plausible(gpu.used_bytes()), Plausible(gpu.peak_bytes()),
                          Plausible(gpu.wanted_bytes()), gpu.escaped()});
  }
  return event;
}

scheduler::Outcome ToOutcome(const v1::AttemptResult& result) {
  const bool was_killed = result.signal() == SIGKILL || result.exit_code() == 128 + SIGKILL;
  return {
      .cause = static_cast<Cause>(result.cause()),
      .summary = result.summary(),
      .signature = result.signature(),
      .peak = result.peak_host_bytes(),
      .run_time = FromProto(result.run_time()),
      .hit_budget = result.hit_budget(),
      .machine_ran_out = was_killed && !result.hit_budget(),
      .obeyed_stop = result.obeyed_stop(),
      .made_progress = result.made_progress(),
      .no_retry = result.no_retry(),
      .set_aside = result.set_aside(),
      .gpu_peak = result.peak_gpu_bytes().empty() ? 0 : std::ranges::max(result.peak_gpu_bytes()),
      .gpu_needed = Plausible(result.needed_gpu_bytes()),
      .cpu = ToCpuUse(result.cpu())};
}

}  // namespace trainshed::server
