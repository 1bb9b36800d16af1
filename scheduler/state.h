// The scheduler's working state, shared by its parts and its pool, and by nothing else.
#pragma once

#include <algorithm>
#include <array>
#include <compare>
#include <map>
#include <optional>
#include <set>
#include <string>
#include <vector>

#include "absl/time/time.h"
#include "scheduler/budget.h"
#include "scheduler/config.h"
#include "scheduler/events.h"
#include "scheduler/fair_share.h"
#include "scheduler/job.h"
#include "scheduler/profiles.h"

namespace trainshed::scheduler {

// A job's place in its owner's line: lower starts first.
struct Turn {
  int64_t negated_priority = 0;
  JobId job{};

  auto operator<=>(const Turn&) const = default;
};

inline Turn TurnOf(const Job& job) { return {-int64_t{job.request.priority}, job.id}; }

// What has been seen of a live attempt as a whole. A new scheduler learns it again.
struct Run {
  // Higher for a younger attempt.
  int64_t start_number = 0;
  absl::Time start;
  // When it last used a CPU or a GPU, or its worker was at work on its files.
  absl::Time last_busy;
  // How many CPUs it was expected to keep busy when it started.
  double expected_cpus = 0;
  // The rest is from its latest report.
  absl::Duration run_time;
  bool has_checkpoint = false;
  bool has_collectives = false;
  bool has_helpers = false;
  bool parked = false;
  std::optional<std::string> park_obstacle;
  std::optional<CpuUse> cpu;
};

// A job that has not ended.
struct Entry {
  Job job;
  // The jobs that it waits for, and those that wait for it.
  std::set<JobId> awaited;
  std::set<JobId> dependents;
  // It runs on demand, and nobody has asked for it since its last attempt.
  bool dormant = false;
  // It was accepted before the GPUs were known, so it may never fit.
  bool unchecked = false;
  std::optional<absl::Time> retry_time;
  std::optional<absl::Time> lease_end;
  // It counts against its sweep's limit on runs that are under way.
  bool has_slot = false;
  // Until then no job makes way for it, since that has once been in vain.
  absl::Time no_way_until = absl::InfinitePast();

  // These three are about its present wait for room.
  absl::Time ready_since;
  int times_passed = 0;
  // The longest that an attempt which ended meanwhile had run.
  absl::Duration longest_run_seen;

  // Only meaningful while it has an attempt.
  Run run;

  Attempt& attempt() { return job.attempt.value(); }
  const Attempt& attempt() const { return job.attempt.value(); }
};

// Queued jobs of one owner that wait for nothing but room.
struct Lane {
  std::set<Turn> ready;
  // Where the search of a long lane goes on. See kLookAhead.
  std::optional<Turn> bookmark;
};

struct Owner {
  // CPU jobs, and those that may use a GPU. They stand apart so that a long line for the GPUs hides
  // no CPU job.
  std::array<Lane, 2> lanes;
  Quota quota;
  // What their live attempts have.
  Holding holding;
  int64_t queued = 0;
  // The Run::start_number of their latest attempt.
  int64_t last_start = -1;

  bool HasReady() const { return !lanes[0].ready.empty() || !lanes[1].ready.empty(); }
  // The most host memory that one of their jobs may have, where `most` is the pool's own limit.
  Bytes WithinQuota(Bytes most) const { return quota.host > 0 ? std::min(most, quota.host) : most; }
};

// The runs of a sweep that limits how many are under way. Those that wait for a slot are in no
// lane, so that they cost a pass over the queue nothing.
struct Slots {
  int taken = 0;
  std::set<Turn> waiting;
};

// How room is made for a job.
struct Way {
  JobId job{};
  // The GPUs that it is to have.
  std::vector<std::string> gpus;
  // The attempts that must go back to the queue, and those that need only leave their GPU.
  std::vector<Entry*> stopped;
  std::vector<Entry*> parked;
  // Not all of the room is free yet.
  bool pending = false;
};

// Similar jobs need other sizes on the CPU than on each kind of GPU, so each has its own profile:
// of the `memory` that they use while they compute on `processor`.
std::string ProfileKeyOf(const Job& job, DeviceKind processor, DeviceKind memory);

struct State {
  State(Config settings, Profiles known, absl::Time start);

  Config config;
  Profiles profiles;
  absl::Time now;
  // By profile key: a live job that was requeued for more GPU memory. Until a similar job has shown
  // its peak, the others go by that one's floor, and do not each find it out by dying.
  std::map<std::string, JobId> outgrown;

  std::map<JobId, Entry> jobs;
  std::map<std::string, Owner> owners;
  // By Request::group.
  std::map<int64_t, Slots> slots;
  // How many jobs have each profile key, and how many are preemptible.
  std::map<std::string, int> similar_counts;
  int64_t preemptible_count = 0;
  // By Run::start_number, so oldest first.
  std::map<int64_t, Entry*> running;
  int64_t next_start_number = 0;
  int reserved_cpus = 0;
  bool draining = false;
  // The job that has been passed too often, if any: room is being gathered for it.
  std::optional<JobId> gathering_for;
  // The job that others are making way for, if any. Its lists hold only within one step.
  std::optional<Way> way;

  // What has been decided in this step, and the longest that an attempt which ended in it had run.
  std::vector<Action> actions;
  absl::Duration longest_run_ended;

  Owner& OwnerOf(const Job& job) { return owners[job.request.owner]; }
  const Owner& OwnerOf(const Job& job) const { return owners.at(job.request.owner); }
  Lane& LaneOf(const Job& job) { return OwnerOf(job).lanes[job.MayUseGpu() ? 1 : 0]; }

  bool HasReady() const {
    return std::ranges::any_of(owners, [](const auto& pair) { return pair.second.HasReady(); });
  }

  // Null unless that attempt is alive.
  Entry* FindAttempt(JobId job, int attempt);

  MemoryDemand HostDemand(const Job& job, DeviceKind processor) const;
  // The job must be able to use `kind`. `running_peak` is what similar jobs that have not ended
  // have shown of their size.
  MemoryDemand GpuDemand(const Job& job, DeviceKind kind,
                         std::optional<Bytes> running_peak = std::nullopt) const;

  // Whether a live attempt shows no sign of heading for an end: it serves a client, is
  // suspended, or is idle.
  bool IsLingering(const Entry& entry) const;
  // Whether `waiting` cannot count on the attempt's end: it lingers, or has run for much longer
  // than any attempt that `waiting` has seen end.
  bool MayStay(const Entry& entry, const Entry& waiting) const;

  // Each keeps the counts of jobs in step. The entry is in `jobs` during both.
  void Register(Entry& entry);
  void Unregister(Entry& entry);

  // Puts the job in its lane, if it waits for nothing but room.
  void EnqueueIfReady(Entry& entry);
  void Dequeue(const Entry& entry);
  // Lets the next run of the job's sweep have its slot, if it has one.
  void GiveUpSlot(Entry& entry);

  // Each keeps the owner's holding in step with the job's attempt.
  void Open(Entry& entry);
  void Close(Entry& entry);
  void SetBudget(Job& job, size_t share, Bytes budget);
  void SetParking(Job& job, std::optional<Parking> parking);

  void RequestStop(Job& job, Stop stop);
};

}  // namespace trainshed::scheduler
