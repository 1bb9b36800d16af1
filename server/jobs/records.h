// Translates between stored records and the scheduler's and workers' terms. No I/O.
#pragma once

#include <string>
#include <string_view>
#include <vector>

#include "absl/time/time.h"
#include "scheduler/events.h"
#include "server/store/store.h"

namespace trainshed::server {

// A queued job, as yet without its profile key. `spec` must be normalized.
JobRecord NewRecord(JobId id, std::string owner, const v1::JobSpec& spec,
                    std::string idempotency_key, absl::Time now);

scheduler::Job ToSchedulerJob(const JobRecord& record);
scheduler::Profile FromRecord(const store::v1::Profile& profile);
store::v1::Profile ToRecord(const scheduler::Profile& profile);

// Each writes one of the scheduler's decisions into the job's record.
void Record(const scheduler::StartAttempt& action, absl::Time now, JobRecord& record);
void Record(const scheduler::UpdateJob& action, absl::Time now, JobRecord& record);
void Record(const scheduler::SetParking& action, absl::Time now, JobRecord& record);
void Record(const scheduler::SetBudget& action, absl::Time now, JobRecord& record);
void Record(const scheduler::StopAttempt& action, absl::Time now, JobRecord& record);
void Record(const scheduler::EndAttempt& action, absl::Time now, JobRecord& record);
void Record(const scheduler::EndJob& action, absl::Time now, JobRecord& record);

// A stored spec is as it was submitted. This has the priority and timeout that the job has now.
v1::JobSpec WithUpdates(v1::JobSpec spec, const v1::Job& job);

// Whether removing the job would lose something that its owner has no copy of.
bool HasUnfetchedResults(const v1::Job& job);
// FAILED_PRECONDITION if it would.
absl::Status CheckFetched(const v1::Job& job);

// The jobs whose files one with this spec starts with.
std::vector<JobId> DirectSources(const v1::JobSpec& spec);

// These need a record with a live attempt.
const v1::Attempt& LastAttempt(const JobRecord& record);
v1::Attempt& LastAttempt(JobRecord& record);
AttemptId LiveAttemptOf(const JobRecord& record);
scheduler::GangCounted CountGang(const JobRecord& record);
// Each sets that of one worker, and with it the attempt's.
void SetNode(int rank, const std::string& node, JobRecord& record);
void SetPhase(int rank, v1::Phase phase, JobRecord& record);

bool MayBeAmended(const v1::AttemptResult& result);
// Puts in a worker's result what only its executor can know: why its pod was taken away, or that
// the kill which it saw was the kernel's, at the pod's limit. False if there is nothing to add.
bool AmendResult(const v1::AttemptResult& seen, v1::AttemptResult& result);
// A worker that delivers for a dead one knows less than the server does, which has `seen`.
void KeepHighestPeaks(const v1::Attempt& seen, v1::AttemptResult& result);
v1::Phase PhaseOf(const v1::AttendRequest& usage);
scheduler::UsageReported ToEvent(AttemptId attempt, const v1::AttendRequest& usage);
scheduler::Outcome ToOutcome(const v1::AttemptResult& result);

}  // namespace trainshed::server
