#include "worker/gpu/gpu_keeper.h"

#include <algorithm>
#include <functional>
#include <tuple>

#include "base/gpu_context.h"
#include "base/rpc/time.h"
#include "base/status_macros.h"

namespace trainshed::worker {
namespace {

// Longer than a reading takes to get here, so the count at its moment is among those remembered.
constexpr absl::Duration kReadingAge = absl::Seconds(3);

// Keeps the recent figures that no later one has outdone, so the first is the extreme of them all.
template <typename Outdone>
void Remember(std::deque<std::pair<absl::Time, Bytes>>& recent, Bytes figure, absl::Time now,
              Outdone outdone) {
  while (!recent.empty() && outdone(recent.back().second, figure)) recent.pop_back();
  recent.emplace_back(now, figure);
  while (now - recent.front().first > kReadingAge) recent.pop_front();
}

}  // namespace

absl::StatusOr<GpuKeeper> GpuKeeper::Open(const v1::ClaimAttemptResponse& claim_response,
                                          const Path& tally) {
  GpuKeeper keeper;
  if (claim_response.gpus().empty()) return keeper;
  if (claim_response.orders().gpus_size() != claim_response.gpus_size()) {
    return absl::InternalError("the server gave no budget for one of the job's GPUs");
  }
  std::vector<GuardTally::Gpu> lines;
  for (int index = 0; index < claim_response.gpus_size(); ++index) {
    const Gpu& gpu = keeper.gpus_.emplace_back(
        Gpu{claim_response.gpus(index), claim_response.orders().gpus(index)});
    lines.push_back({gpu.grant.id(), gpu.Limits(/*current=*/true)});
  }
  const absl::Duration wait_limit = claim_response.has_gpu_wait_limit()
                                        ? FromProto(claim_response.gpu_wait_limit())
                                        : absl::InfiniteDuration();
  ASSIGN_OR_RETURN(keeper.tally_, GuardTally::Create(tally, std::move(lines), wait_limit));
  return keeper;
}

void GpuKeeper::Check(const v1::AttendResponse& orders, bool current, absl::Time now) {
  for (int index = 0; index < std::ssize(gpus_); ++index) {
    Gpu& gpu = gpus_[index];
    if (index < orders.gpus_size()) gpu.orders = orders.gpus(index);
    gpu.Take(tally_->Read(index), now);
    if (current && gpu.orders.has_measured_bytes()) gpu.Compare(gpu.orders.measured_bytes());
    const Bytes count = gpu.highs.front().second;
    // A cap has to hold the job's trials too.
    gpu.peak.Observe(count, gpu.uncounted, gpu.grant.hard_cap() ? count : gpu.reading.needed, now);
    gpu.at_work = gpu.at_work || !gpu.orders.has_trial_limit_bytes();
    GuardLimits limits = gpu.Limits(current);
    if (now < no_waiting_until_) limits.worth_waiting = 0;
    // The budget of an attempt that is being stopped no longer grows.
    if (orders.has_stop()) limits.room = limits.budget;
    tally_->SetLimits(index, limits);
  }
}

GuardLimits GpuKeeper::Gpu::Limits(bool current) const {
  GuardLimits limits{.budget = orders.budget_bytes(),
                     .room = orders.room_bytes(),
                     .ceiling = orders.ceiling_bytes(),
                     .uncounted = uncounted};
  // With the server away, nobody can say that the job has got to work.
  if (current && !at_work && orders.has_trial_limit_bytes()) {
    limits.worth_waiting = orders.trial_limit_bytes();
  }
  return limits;
}

void GpuKeeper::Gpu::Take(const GuardReading& latest, absl::Time now) {
  if (latest.refusals != reading.refusals) refused_time = now;
  reading = latest;
  Remember(highs, reading.high_water, now, std::less_equal());
  Remember(listed_lows, reading.counted - reading.unlisted, now, std::greater_equal());
  Remember(unlisted_lows, reading.unlisted_throughout, now, std::greater_equal());
}

void GpuKeeper::Gpu::Compare(Bytes measured) {
  const Bytes held = measured + unlisted_lows.front().second;
  // The count at the reading's moment is not known, only its bounds. What was missed changes only
  // as far as those prove, so a job that allocates or frees quickly is neither blamed nor excused.
  uncounted = std::clamp(uncounted, std::max<Bytes>(0, held - highs.front().second),
                         std::max<Bytes>(0, measured - listed_lows.front().second));
  // The driver also lists the processes that have a context and have allocated nothing.
  const int contexts = std::max({1, reading.processes, orders.processes()});
  escaped =
      held > orders.budget_bytes() && uncounted > ContextAllowance(grant.total_bytes()) * contexts;
}

bool GpuKeeper::broke_cap() const {
  return std::ranges::any_of(gpus_,
                             [](const Gpu& gpu) { return gpu.escaped && gpu.grant.hard_cap(); });
}

bool GpuKeeper::waiting() const {
  return std::ranges::any_of(gpus_, [](const Gpu& gpu) { return gpu.reading.wanted > 0; });
}

bool GpuKeeper::busy() const { return std::ranges::any_of(gpus_, &Gpu::busy); }

bool GpuKeeper::busy_on_display() const {
  return std::ranges::any_of(gpus_,
                             [](const Gpu& gpu) { return gpu.busy() && gpu.grant.display(); });
}

Bytes GpuKeeper::used() const {
  Bytes sum = 0;
  for (const Gpu& gpu : gpus_) {
    sum += std::max(gpu.reading.counted + gpu.uncounted, gpu.orders.measured_bytes());
  }
  return sum;
}

bool GpuKeeper::reading_lags() const {
  return std::ranges::any_of(
      gpus_, [](const Gpu& gpu) { return gpu.orders.measured_bytes() < gpu.reading.counted; });
}

int GpuKeeper::processes() const { return gpus_.empty() ? 0 : gpus_.front().reading.processes; }

std::string GpuKeeper::ParkObstacle() const {
  for (const Gpu& gpu : gpus_) {
    if (gpu.reading.unlisted > 0) return "it has managed memory";
    if (gpu.reading.exchanged) return "it shares GPU memory between processes";
    if (gpu.escaped) return "it has memory of a kind that the guard did not see";
  }
  return "";
}

void GpuKeeper::Describe(v1::AttendRequest& usage) const {
  for (const Gpu& gpu : gpus_) {
    v1::GpuUsage& line = *usage.add_gpus();
    line.set_used_bytes(gpu.reading.counted + gpu.uncounted);
    line.set_peak_bytes(gpu.peak.value());
    line.set_wanted_bytes(gpu.reading.wanted);
    line.set_escaped(gpu.escaped);
  }
}

std::vector<Bytes> GpuKeeper::Peaks() const {
  std::vector<Bytes> peaks;
  peaks.reserve(gpus_.size());
  for (const Gpu& gpu : gpus_) peaks.push_back(gpu.peak.value());
  return peaks;
}

std::optional<GpuEnding> GpuKeeper::Conclude(absl::Time now) const {
  if (gpus_.empty()) return std::nullopt;
  const Gpu& gpu = *std::ranges::max_element(gpus_, {}, [](const Gpu& candidate) {
    return std::tuple(candidate.escaped, candidate.refused_time, candidate.peak.value());
  });
  return GpuEnding{.id = gpu.grant.id(),
                   .total = gpu.grant.total_bytes(),
                   .budget = gpu.orders.budget_bytes(),
                   .hard_cap = gpu.grant.hard_cap(),
                   .room = gpu.orders.room_bytes(),
                   .peak = gpu.peak.value(),
                   .refused_size = gpu.reading.refused_size,
                   .refused_total = gpu.reading.refused_total,
                   .since_refusal = now - gpu.refused_time,
                   .told_of_less = gpu.reading.told_of_less &&
                                   gpu.orders.budget_bytes() < gpu.orders.ceiling_bytes()};
}

}  // namespace trainshed::worker
