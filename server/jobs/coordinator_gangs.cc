// The coordinator's dealings with attempts that have several workers: the barrier at their start,
// and ending all of them when one fails, is lost, or all hang.
#include <algorithm>

#include "absl/log/log.h"
#include "absl/strings/str_cat.h"
#include "base/process.h"
#include "base/rpc/time.h"
#include "server/jobs/coordinator.h"
#include "server/jobs/gang_verdict.h"
#include "server/jobs/records.h"

namespace trainshed::server {
namespace {

// When no worker of a gang has been heard for this long, the fault may be at the server's end.
constexpr absl::Duration kCommonSilence = absl::Seconds(2);

}  // namespace

void Coordinator::TakeGangReport(WorkerId worker, const LiveJob& job,
                                 const v1::GangReport& before) {
  const JobId id = worker.attempt.job;
  const v1::GangReport& report = job.running.value().workers[worker.rank].usage.gang();
  const store::v1::LiveWorker& stored = job.record.live().workers(worker.rank);
  if (report.has_ending() && !stored.has_ending()) {
    v1::AttemptResult ending = report.ending();
    if (ending.cause() == v1::CAUSE_UNSPECIFIED || !v1::Cause_IsValid(ending.cause())) return;
    KeepHighestPeaks(Measured(job, worker.rank), ending);
    *live_.Change(id).mutable_live()->mutable_workers(worker.rank)->mutable_ending() = ending;
    return Step(ReviewGang(worker.attempt));
  }
  if (report.ready() && !stored.ready() && !job.record.live().has_stop()) {
    store::v1::LiveAttempt& live = *live_.Change(id).mutable_live();
    live.mutable_workers(worker.rank)->set_ready(true);
    if (worker.rank == 0) *live.mutable_meeting_point() = report.meeting_point();
    CommitAndAct();
  }
  if (report.evicted() != before.evicted() || report.silent() != before.silent() ||
      report.has_stacks() != before.has_stacks()) {
    Step(ReviewGang(worker.attempt));
  }
}

std::vector<scheduler::Event> Coordinator::ReviewGang(AttemptId attempt) {
  LiveJob& job = *live_.Find(attempt.job);
  LiveJob::Running& running = job.running.value();
  scheduler::WorkerFailed failure{attempt.job, attempt.number};
  bool failed = false;
  int alive = 0;
  int silent = 0;
  int with_stacks = 0;
  for (int rank = 0; rank < std::ssize(running.workers); ++rank) {
    const v1::GangReport& report = running.workers[rank].usage.gang();
    const v1::AttemptResult* ending = EndingOf(job.record.live().workers(rank));
    failed = failed || report.evicted() || (ending != nullptr && FailedByItself(*ending));
    failure.graceful = failure.graceful || report.evicted() ||
                       (ending != nullptr && ending->cause() == v1::CAUSE_TIMEOUT);
    if (ending != nullptr) continue;
    ++alive;
    silent += report.silent() ? 1 : 0;
    with_stacks += report.silent() && report.has_stacks() ? 1 : 0;
  }
  const bool all_silent = alive > 0 && silent == alive;
  if (std::exchange(running.read_stacks, all_silent) != all_silent) hooks_.changed(attempt.job);
  failure.hung = !failed && all_silent && with_stacks == alive;
  if (alive == 0 || (!failed && !failure.hung)) return {};
  return {failure};
}

// Kubernetes never says that a pod on a dead node has ended, and the others would wait for it until
// their collective timed out. If it does live on, its lock keeps the next attempt from starting.
void Coordinator::EndLostWorkers() {
  const absl::Time now = MonotonicNow();
  std::vector<std::pair<WorkerId, absl::Duration>> lost;
  for (const JobId id : running_) {
    LiveJob& job = *live_.Find(id);
    LiveJob::Running& running = job.running.value();
    const store::v1::LiveAttempt& live = job.record.live();
    if (running.workers.size() == 1 || !FindAttempt({id, running.number}).ok()) continue;
    const absl::Time latest =
        std::ranges::max_element(running.workers, {}, &LiveJob::Worker::last_heard)->last_heard;
    if (now - latest > kCommonSilence &&
        std::ranges::none_of(live.workers(), &store::v1::LiveWorker::gone)) {
      running.last_common_silence = now;
    }
    for (int rank = 0; rank < live.workers_size(); ++rank) {
      const absl::Time heard = running.workers[rank].last_heard;
      if (!live.workers(rank).claimant().empty() && !live.workers(rank).gone() &&
          now - std::max(heard, running.last_common_silence) >= silence_limit_) {
        lost.emplace_back(WorkerId{{id, running.number}, rank}, now - heard);
      }
    }
  }
  for (const auto& [worker, silence] : lost) {
    LOG(WARNING) << "giving up the silent worker " << ToString(worker);
    v1::AttemptResult result = WorkerLostResult(
        absl::StrCat("its node did not answer for ", trainshed::FormatDuration(silence_limit_)));
    result.set_advice("The job is not at fault. One that saves checkpoints goes on from the last.");
    *result.mutable_failure_time() = ToProto(absl::Now() - silence);
    parts_.executor->Stop(worker);
    End(worker, result);
  }
}

}  // namespace trainshed::server
