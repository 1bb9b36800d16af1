#include "scheduler/state.h"

#include <algorithm>
#include <utility>

#include "absl/strings/str_cat.h"

namespace trainshed::scheduler {

std::string ProfileKeyOf(const Job& job, DeviceKind processor, DeviceKind memory) {
  if (processor == DeviceKind::kHost) return job.request.profile_key;
  return absl::StrCat(job.request.profile_key, processor == DeviceKind::kCuda ? "/cuda" : "/hip",
                      memory == DeviceKind::kHost ? "/host" : "");
}

State::State(Config settings, Profiles known, absl::Time start)
    : config(std::move(settings)), profiles(std::move(known)), now(start) {
  for (const auto& [name, quota] : config.quotas) owners[name].quota = quota;
}

MemoryDemand State::HostDemand(const Job& job, DeviceKind processor) const {
  MemoryDemand demand{job.request.HostCap(processor != DeviceKind::kHost), job.history.host};
  if (!demand.cap) {
    demand.similar_peak = profiles.PeakOf(ProfileKeyOf(job, processor, DeviceKind::kHost));
  }
  if (const auto& expected = job.request.expected_memory;
      expected && processor == DeviceKind::kHost) {
    demand.floor.needed = std::max(demand.floor.needed, expected->minimum);
    demand.floor.wanted = std::max(demand.floor.wanted, expected->preferred);
  }
  return demand;
}

MemoryDemand State::GpuDemand(const Job& job, DeviceKind kind,
                              std::optional<Bytes> running_peak) const {
  MemoryDemand demand{job.request.gpu.kinds.at(kind), job.history.gpu};
  demand.mostly_idle = job.request.on_demand;
  if (demand.cap || demand.mostly_idle) return demand;
  demand.similar_peak = std::max(profiles.PeakOf(ProfileKeyOf(job, kind, kind)), running_peak);
  const auto similar = outgrown.find(job.request.profile_key);
  if (demand.IsUnknown() && similar != outgrown.end()) {
    demand.floor = jobs.at(similar->second).job.history.gpu;
  }
  return demand;
}

bool State::IsLingering(const Entry& entry) const {
  return !entry.attempt().stop && (entry.job.request.on_demand || entry.job.suspended ||
                                   now - entry.run.last_busy >= config.pause_limit);
}

bool State::MayStay(const Entry& entry, const Entry& waiting) const {
  return IsLingering(entry) ||
         (!entry.attempt().stop && now - entry.run.start > 2 * waiting.longest_run_seen);
}

void State::Register(Entry& entry) {
  const Request& request = entry.job.request;
  ++OwnerOf(entry.job).queued;
  ++similar_counts[request.profile_key];
  preemptible_count += request.preemptible ? 1 : 0;
  entry.has_slot = request.max_parallel > 0 && entry.job.attempt;
  if (entry.has_slot) ++slots[request.group].taken;
}

Entry* State::FindAttempt(JobId job, int attempt) {
  const auto found = jobs.find(job);
  const bool alive = found != jobs.end() && found->second.job.attempt &&
                     found->second.job.history.attempts == attempt;
  return alive ? &found->second : nullptr;
}

void State::Unregister(Entry& entry) {
  const Request& request = entry.job.request;
  Dequeue(entry);
  GiveUpSlot(entry);
  --OwnerOf(entry.job).queued;
  if (--similar_counts[request.profile_key] == 0) similar_counts.erase(request.profile_key);
  preemptible_count -= request.preemptible ? 1 : 0;
}

void State::EnqueueIfReady(Entry& entry) {
  const Job& job = entry.job;
  if (job.attempt || job.suspended || !entry.awaited.empty() || entry.retry_time || entry.dormant) {
    return;
  }
  if (job.request.max_parallel > 0 && !entry.has_slot) {
    Slots& sweep = slots[job.request.group];
    if (sweep.taken >= job.request.max_parallel) {
      sweep.waiting.insert(TurnOf(job));
      return;
    }
    ++sweep.taken;
    entry.has_slot = true;
  }
  LaneOf(job).ready.insert(TurnOf(job));
  entry.ready_since = now;
}

void State::Dequeue(const Entry& entry) {
  LaneOf(entry.job).ready.erase(TurnOf(entry.job));
  if (const auto sweep = slots.find(entry.job.request.group); sweep != slots.end()) {
    sweep->second.waiting.erase(TurnOf(entry.job));
  }
}

void State::GiveUpSlot(Entry& entry) {
  if (!std::exchange(entry.has_slot, false)) return;
  Slots& sweep = slots.at(entry.job.request.group);
  --sweep.taken;
  if (!sweep.waiting.empty()) {
    EnqueueIfReady(jobs.at(sweep.waiting.extract(sweep.waiting.begin()).value().job));
  }
  if (sweep.taken == 0) slots.erase(entry.job.request.group);
}

void State::Open(Entry& entry) {
  Owner& owner = OwnerOf(entry.job);
  owner.last_start = next_start_number++;
  --owner.queued;
  owner.holding.Add(entry.job);
  entry.run = {.start_number = owner.last_start, .start = now, .last_busy = now};
  entry.times_passed = 0;
  entry.longest_run_seen = absl::ZeroDuration();
  running[entry.run.start_number] = &entry;
  reserved_cpus += entry.job.request.cpus;
}

void State::Close(Entry& entry) {
  Owner& owner = OwnerOf(entry.job);
  ++owner.queued;
  owner.holding.Add(entry.job, -1);
  running.erase(entry.run.start_number);
  reserved_cpus -= entry.job.request.cpus;
  longest_run_ended = std::max(longest_run_ended, now - entry.run.start);
  entry.job.attempt.reset();
}

void State::SetBudget(Job& job, size_t share, Bytes budget) {
  Holding& holding = OwnerOf(job).holding;
  holding.Add(job, -1);
  job.attempt.value().shares.at(share).budget = budget;
  holding.Add(job);
  actions.emplace_back(scheduler::SetBudget{job.id, share, budget});
}

void State::SetParking(Job& job, std::optional<Parking> parking) {
  Holding& holding = OwnerOf(job).holding;
  holding.Add(job, -1);
  job.attempt.value().parking = parking;
  holding.Add(job);
  actions.emplace_back(scheduler::SetParking{job.id, parking, job.attempt.value().idle});
}

void State::RequestStop(Job& job, Stop stop) {
  job.attempt.value().stop = stop;
  actions.emplace_back(StopAttempt{job.id, std::move(stop)});
}

}  // namespace trainshed::scheduler
