#pragma once

#include <map>
#include <optional>
#include <set>
#include <string>
#include <utility>
#include <vector>

#include "absl/functional/function_ref.h"
#include "absl/status/status.h"
#include "scheduler/scheduler.h"
#include "server/store/disk_reserve.h"
#include "server/store/store.h"

namespace trainshed::server {

// A job that the scheduler holds, or whose end is not yet committed.
struct LiveJob {
  // With every decision so far, so it may be ahead of the store.
  JobRecord record;
  int followers = 0;

  // What is known of one of the attempt's workers, beyond its record.
  struct Worker {
    v1::AttendRequest usage;
    absl::Time last_heard;
    // From this time on it should have ended, so its silence gets it killed.
    absl::Time should_end = absl::InfiniteFuture();
    // What keeps it from starting, or from delivering.
    std::string stall;
  };

  // The attempt that the executor has been told to run. It follows the store, never the record.
  struct Running {
    int number = 0;
    // Tells it from an attempt that never ran its command, and had the same number.
    absl::Time start_time;
    // As in LiveAttempt.
    bool prepare_only = false;
    v1::AttendResponse orders;
    // As its workers were last woken for.
    std::vector<scheduler::GpuLimits> gpu_limits;
    // These three are as in AttendResponse.
    int64_t waits = 0;
    int64_t interrupts = 0;
    bool crowded = false;
    // The latest that was asked, and how many calls wait for an answer.
    int64_t files_question = 0;
    int askers = 0;
    // These two are for several workers. The first is as in GangOrders.
    bool read_stacks = false;
    absl::Time last_common_silence = absl::InfinitePast();
    // Each worker is at the place of its rank.
    std::vector<Worker> workers;
  };
  std::optional<Running> running;
};

// The live jobs' records, and which of them the store does not have yet. Not thread-safe.
class LiveJobs {
 public:
  // Both must outlive this object.
  LiveJobs(Store* store, DiskReserve* reserve) : store_(store), reserve_(reserve) {}

  // The record must be in the store.
  LiveJob& Add(JobRecord record);
  void Drop(JobId id);
  LiveJob* Find(JobId id);
  const LiveJob* Find(JobId id) const;
  const std::map<JobId, LiveJob>& all() const { return jobs_; }
  // A live job that starts with the files of job `id`, if there is one.
  std::optional<JobId> HeirOf(JobId id) const;

  std::vector<JobId> RunsOf(GroupId group) const;
  bool HasRuns(GroupId group) const { return groups_.contains(group); }
  // Each has the ends of the group's runs judged, while it is on trial. The group, or the job,
  // must have been added.
  void SetTrial(const GroupRecord& group);
  absl::Status LoadTrial(JobId job);
  // What the groups that have turned out to be broken ask of the scheduler. The caller must write
  // its decisions before the next Commit.
  std::vector<scheduler::Event> TakeHalts() { return std::exchange(halts_, {}); }

  // The job's record, to be committed by the next Commit.
  JobRecord& Change(JobId id);
  void Write(const scheduler::Action& action, absl::Time now);

  // Commits all changes as one, and returns the jobs that had any. After an error they all remain.
  absl::StatusOr<std::set<JobId>> Commit();
  // Commits at once, drawing on the disk's reserve if need be.
  absl::Status CommitUrgently(const Store::Batch& batch);

  bool IsAhead(JobId id) const { return changed_.contains(id); }
  // Why the last Commit failed, or OK.
  const absl::Status& error() const { return error_; }

 private:
  struct Group {
    std::set<JobId> runs;
    // Empty until it has been loaded.
    GroupRecord record;
  };

  void JudgeIfOnTrial(const JobRecord& ended);

  Store* store_;
  DiskReserve* reserve_;
  std::map<JobId, LiveJob> jobs_;
  // Each is a job, and a live one that starts with its files.
  std::set<std::pair<JobId, JobId>> heirs_;
  std::set<JobId> changed_;
  std::map<GroupId, Group> groups_;
  std::vector<scheduler::Event> halts_;
  // To profiles and groups.
  Store::Batch other_changes_;
  absl::Status error_;
};

}  // namespace trainshed::server
