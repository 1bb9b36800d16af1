#pragma once

#include <map>
#include <string>
#include <utility>

#include "tests/scheduler/scheduler_fixture.h"

namespace trainshed::scheduler {

// Adds GPUs with 256 MiB of headroom each, and keeps the truth of what is on them.
class GpuTest : public SchedulerTest {
 protected:
  static constexpr Bytes kHeadroom = MiB(256);

  struct Card {
    GpuReading reading;
    Bytes others = 0;
    std::map<JobId, Bytes> jobs;
  };

  // It takes so little host memory that only the GPUs decide.
  static Request Undeclared(std::string like = "") {
    return {.profile_key = std::move(like),
            .memory = Cap{MiB(64), MiB(64)},
            .gpu = {.kinds = {{DeviceKind::kCuda, {}}, {DeviceKind::kHip, {}}}}};
  }

  static Request Capped(Bytes size, int count = 1) {
    Request request = Undeclared();
    for (auto& [kind, cap] : request.gpu.kinds) cap = Cap{size, size};
    request.gpu.count = count;
    request.gpu.insists = true;
    return request;
  }

  // Jobs can have `capacity` of it.
  Card& AddGpu(const std::string& id, Bytes capacity, DeviceKind kind = DeviceKind::kCuda) {
    cards_[id].reading = {.id = id,
                          .kind = kind,
                          .limits = {capacity + kHeadroom, kHeadroom},
                          .itemized = true,
                          .largest_holder = "blender (pid 9)"};
    Read();
    return cards_[id];
  }

  GpuReading ReadingOf(const Card& card) const {
    GpuReading reading = card.reading;
    reading.taken = now_;
    Bytes used = card.others;
    for (const auto& [job, size] : card.jobs) used += size;
    reading.used = used;
    if (reading.itemized) reading.jobs = card.jobs;
    return reading;
  }

  void Read() {
    for (const auto& [id, card] : cards_) Apply(GpuMeasured{ReadingOf(card)});
  }

  void ReadFor(absl::Duration time) {
    for (const absl::Time end = now_ + time; now_ < end; Read()) now_ += absl::Milliseconds(250);
  }

  void Tell(JobId job, GpuUsage usage, bool has_checkpoint = false) {
    Apply(UsageReported{job, Of(job).attempts, MiB(1), MiB(1), 0, has_checkpoint, {usage}});
  }

  // The job comes to hold `size`, and both its worker and the driver say so.
  void Hold(JobId job, Bytes size) {
    cards_.at(GpuOf(job)).jobs[job] = size;
    Tell(job, {size, size});
    Read();
  }

  void Ask(JobId job, Bytes size, bool has_checkpoint = false) {
    const Bytes held = cards_.at(GpuOf(job)).jobs[job];
    Tell(job, {held, held, size}, has_checkpoint);
  }

  void Settle(JobId job, Bytes size) {
    Hold(job, size);
    Pass(absl::Seconds(20));
    Hold(job, size);
  }

  void Finish(JobId job, Outcome outcome = {}) {
    for (auto& [id, card] : cards_) card.jobs.erase(job);
    End(job, std::move(outcome));
    Read();
  }

  void ObeyStop(JobId job) { Finish(job, {.cause = Cause::kCancelled, .obeyed_stop = true}); }

  void Teach(const std::string& like, Bytes peak) {
    const JobId job = Submit(Undeclared(like));
    Hold(job, peak);
    Finish(job);
  }

  std::string GpuOf(JobId job) { return Of(job).gpus.at(0).device; }
  Bytes BudgetOf(JobId job) { return Of(job).gpus.at(0).budget; }
  GpuLimits GpuLimitsOf(JobId job) const { return scheduler_.GpusOf(job).at(0).limits; }
  DeviceView FirstGpu() const { return scheduler_.Devices().at(1); }

  std::map<std::string, Card> cards_;
};

}  // namespace trainshed::scheduler
