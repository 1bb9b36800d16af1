#include "server/web/metrics.h"

#include <algorithm>
#include <functional>
#include <limits>
#include <optional>
#include <vector>

#include "absl/strings/str_cat.h"
#include "base/rpc/json.h"
#include "base/rpc/time.h"
#include "prometheus/metric_family.h"
#include "prometheus/text_serializer.h"

namespace trainshed::server::web {
namespace {

using prometheus::MetricType;
using Labels = std::vector<prometheus::ClientMetric::Label>;

class Exposition {
 public:
  // Starts a family, which the next samples belong to.
  Exposition& Gauge(std::string_view name, std::string help) {
    return Begin(name, std::move(help), MetricType::Gauge);
  }
  Exposition& Counter(std::string_view name, std::string help) {
    return Begin(name, std::move(help), MetricType::Counter);
  }

  template <typename Number>
  Exposition& Add(Number value, Labels labels = {}) {
    prometheus::ClientMetric& sample = families_.back().metric.emplace_back();
    sample.label = std::move(labels);
    sample.gauge.value = sample.counter.value = static_cast<double>(value);
    return *this;
  }

  void Histogram(std::string_view name, std::string help, const DurationHistogram& durations) {
    Begin(name, std::move(help), MetricType::Histogram);
    auto& histogram = families_.back().metric.emplace_back().histogram;
    histogram.sample_sum = durations.sum_seconds;
    for (size_t index = 0; index < durations.counts.size(); ++index) {
      histogram.sample_count += durations.counts[index];
      histogram.bucket.push_back({.cumulative_count = histogram.sample_count,
                                  .upper_bound = index < DurationHistogram::kBounds.size()
                                                     ? DurationHistogram::kBounds[index]
                                                     : std::numeric_limits<double>::infinity()});
    }
  }

  std::string Text() && {
    std::erase_if(families_, [](const auto& family) { return family.metric.empty(); });
    return prometheus::TextSerializer().Serialize(families_);
  }

 private:
  Exposition& Begin(std::string_view name, std::string help, MetricType type) {
    families_.push_back({absl::StrCat("trainshed_", name), std::move(help), type});
    return *this;
  }

  std::vector<prometheus::MetricFamily> families_;
};

void AddJobs(const JobTally& tally, absl::Time now, Exposition& out) {
  const JobTally::Live live = tally.ListLive(std::nullopt, 0);
  JobTally::Totals totals = tally.totals();
  out.Gauge("jobs", "Jobs that have not ended.")
      .Add(live.queued_count, {{"state", "queued"}})
      .Add(live.running_count, {{"state", "running"}});
  out.Gauge("queue_longest_wait_seconds", "How long the job that has waited longest has waited.")
      .Add(std::max(0.0, absl::ToDoubleSeconds(now - live.oldest_wait)));
  out.Counter("jobs_submitted_total", "Jobs that were accepted.").Add(totals.submitted);
  // Series that are still 0 are there too, or a rate would miss their first event.
  out.Counter("jobs_ended_total", "Jobs that have ended, by their final state.");
  for (const auto state :
       {v1::JOB_STATE_SUCCEEDED, v1::JOB_STATE_FAILED, v1::JOB_STATE_CANCELLED}) {
    out.Add(totals.jobs_ended[state], {{"state", EnumWord(v1::JobState_descriptor(), state)}});
  }
  out.Counter("attempts_started_total", "Attempts that were started.").Add(totals.attempts_started);
  out.Counter("attempts_ended_total", "Attempts that have ended, by cause; none is a success.");
  for (int cause = v1::CAUSE_NONE; cause <= v1::Cause_MAX; ++cause) {
    out.Add(totals.attempts_ended[static_cast<v1::Cause>(cause)],
            {{"cause", EnumWord(v1::Cause_descriptor(), cause)}});
  }
  out.Histogram("attempt_wait_seconds", "Time in the queue before an attempt.", totals.waits);
  out.Histogram("attempt_run_seconds", "Running time of ended attempts, less pauses.", totals.runs);
}

void AddDevices(const std::vector<v1::Device>& devices, Exposition& out) {
  using Reading = std::optional<double>;
  // What is unknown has no sample, since 0 would be taken for a reading.
  const auto gauge = [&](std::string_view name, std::string help, auto read) {
    out.Gauge(absl::StrCat("device_", name), std::move(help));
    for (const v1::Device& device : devices) {
      if (const auto value = std::optional(std::invoke(read, device))) {
        out.Add(*value, {{"device", device.id()}});
      }
    }
  };
  out.Gauge("device_info", "Always 1. The device is host or a GPU's ID.");
  for (const v1::Device& device : devices) {
    out.Add(1, {{"device", device.id()},
                {"kind", EnumWord(v1::DeviceKind_descriptor(), device.kind())},
                {"model", device.model()}});
  }
  gauge("in_service", "Whether attempts may start on it.",
        [](const v1::Device& device) { return device.out_of_service().empty(); });
  gauge("attempts", "Attempts that are charged to it.", &v1::Device::tenants_size);
  gauge("memory_bytes", "All of its memory.", [](const v1::Device& device) {
    return device.total_bytes() == 0 ? Reading() : static_cast<double>(device.total_bytes());
  });
  gauge("headroom_bytes", "Memory that is never given to jobs.", &v1::Device::headroom_bytes);
  gauge("others_bytes", "Memory that other programs hold.", [](const v1::Device& device) {
    return device.use_unknown() ? Reading() : static_cast<double>(device.others_bytes());
  });
  gauge("offered_bytes", "Memory that jobs may have in all.", &v1::Device::offered_bytes);
  gauge("budgeted_bytes", "Memory that is charged to attempts.", &v1::Device::budgeted_bytes);
  gauge("used_bytes", "Memory that attempts use.", &v1::Device::used_bytes);
  gauge("utilization_ratio", "Use of a GPU's compute, by all.", [](const v1::Device& device) {
    return device.has_utilization_percent() ? device.utilization_percent() / 100.0 : Reading();
  });
}

}  // namespace

std::string FormatMetrics(const v1::ServerInfo& server, const std::vector<v1::Device>& devices,
                          const JobTally& tally, absl::Time now) {
  Exposition out;
  out.Gauge("build_info", "Always 1.")
      .Add(1, {{"executor", server.executor()}, {"version", server.version()}});
  out.Gauge("start_time_seconds", "When the server started, in Unix time.")
      .Add(absl::ToUnixSeconds(FromProto(server.start_time())));
  out.Gauge("draining", "Whether the server starts nothing more.").Add(server.draining());
  AddJobs(tally, now, out);
  AddDevices(devices, out);
  return std::move(out).Text();
}

}  // namespace trainshed::server::web
