#include "client/cli/format.h"

#include <algorithm>
#include <optional>
#include <ranges>

#include "absl/strings/ascii.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "absl/strings/str_join.h"
#include "absl/strings/str_replace.h"
#include "base/rpc/json.h"
#include "base/rpc/time.h"
#include "base/text.h"
#include "base/units.h"
#include "client/cli/table.h"
#include "client/job_state.h"

namespace trainshed {
namespace {

constexpr size_t kMaxLabelSize = 40;
constexpr size_t kMaxWarningSize = 80;

std::string Age(const google::protobuf::Timestamp& time, absl::Time now) {
  return trainshed::FormatDuration(absl::Trunc(now - FromProto(time), absl::Seconds(1)));
}

absl::Duration RunTime(const v1::Attempt& attempt, absl::Time now) {
  if (attempt.has_end_time() || !attempt.has_start_time()) return FromProto(attempt.run_time());
  return now - FromProto(attempt.start_time());
}

// "3 GiB", or "2 x 3 GiB" for the fuller of two GPUs, in the attempt that had the highest peak.
std::string GpuPeak(const v1::Job& job) {
  Bytes peak = 0;
  int count = 0;
  for (const v1::Attempt& attempt : job.attempts()) {
    for (const v1::DeviceUse& device : attempt.devices()) {
      if (device.peak_bytes() < peak) continue;
      peak = device.peak_bytes();
      count = attempt.devices_size();
    }
  }
  if (count == 0) return "-";
  return count == 1 ? FormatSize(peak) : absl::StrCat(count, " x ", FormatSize(peak));
}

std::string TimeRun(const v1::Job& job, absl::Time now) {
  absl::Duration time;
  for (const v1::Attempt& attempt : job.attempts()) time += RunTime(attempt, now);
  return job.attempts().empty() ? "-" : trainshed::FormatDuration(time);
}

std::string HostPeak(const v1::Job& job) {
  Bytes peak = 0;
  for (const v1::Attempt& attempt : job.attempts())
    peak = std::max(peak, attempt.peak_host_bytes());
  return peak == 0 ? "-" : FormatSize(peak);
}

std::string Why(const v1::Job& job) {
  std::string why = job.wait_reason();
  if (job.state() == v1::JOB_STATE_FAILED && !job.attempts().empty()) {
    why = CauseWord(job.attempts().rbegin()->cause());
  } else if (job.state() == v1::JOB_STATE_SUCCEEDED && job.attempts_size() > 1) {
    why = "retried after " + CauseWord(job.attempts(job.attempts_size() - 2).cause());
  }
  for (const std::string& warning : WarningsOf(job))
    absl::StrAppend(&why, why.empty() ? "" : "; ", Printable(warning, kMaxWarningSize));
  return why;
}

std::string Moment(const google::protobuf::Timestamp& time, absl::Time now, absl::TimeZone zone) {
  return absl::StrCat(absl::FormatTime("%Y-%m-%d %H:%M:%S", FromProto(time), zone), " (",
                      Age(time, now), " ago)");
}

// "lr=0.1 layers=2".
std::string FormatParameters(const v1::SweepRun& run) {
  return absl::StrJoin(run.parameters(), " ", [](std::string* text, const v1::Parameter& each) {
    absl::StrAppend(text, each.name(), "=", QuoteWord(each.value()));
  });
}

// `first`, if it is not empty, and then the runs' metrics in the order in which they turn up.
std::vector<std::string> ListMetrics(const std::vector<v1::Job>& runs, std::string_view first) {
  constexpr size_t kMostMetricColumns = 6;
  std::vector<std::string> names;
  const auto add = [&](std::string_view name) {
    if (!name.empty() && names.size() < kMostMetricColumns &&
        std::ranges::count(names, name) == 0) {
      names.emplace_back(name);
    }
  };
  add(first);
  for (const v1::Job& run : runs) {
    for (const v1::Metric& metric : ProgressOf(run).metrics()) add(metric.name());
  }
  return names;
}

std::vector<std::string> ListRow(const v1::Job& job, absl::Time now) {
  return {job.id(),      StateWord(job), Age(job.submit_time(), now),       TimeRun(job, now),
          HostPeak(job), GpuPeak(job),   absl::StrCat(job.attempts_size()), JobLabel(job),
          Why(job)};
}

std::string FormatNumber(std::optional<double> value) {
  return value ? absl::StrFormat("%.4g", *value) : "-";
}

// "epoch 2/10, step 45/100, loss 0.31, 5m left". Empty if nothing is known.
std::string FormatProgress(const v1::Progress& progress) {
  std::vector<std::string> parts;
  const auto add_count = [&](const char* word, int64_t count, int64_t total) {
    parts.push_back(absl::StrCat(word, " ", count, total > 0 ? absl::StrCat("/", total) : ""));
  };
  if (progress.has_epoch()) add_count("epoch", progress.epoch(), progress.total_epochs());
  if (progress.has_step()) add_count("step", progress.step(), progress.total_steps());
  if (progress.has_loss()) parts.push_back("loss " + FormatNumber(progress.loss()));
  if (progress.has_time_left()) {
    parts.push_back(absl::StrCat(trainshed::FormatDuration(FromProto(progress.time_left())),
                                 progress.epoch_only() ? " left in the epoch" : " left"));
  }
  return absl::StrJoin(parts, ", ");
}

// "1a2b3c4d5e6f (main), with changes to train.py"
std::string FormatCheckout(const v1::Checkout& checkout) {
  constexpr size_t kShortCommit = 12;
  std::string text = checkout.commit().substr(0, kShortCommit);
  if (!checkout.branch().empty()) absl::StrAppend(&text, " (", checkout.branch(), ")");
  if (checkout.changed().empty()) return text;
  const int more = checkout.changed_count() - checkout.changed_size();
  return absl::StrCat(text, ", with changes to ", absl::StrJoin(checkout.changed(), ", "),
                      more > 0 ? absl::StrCat(" and ", more, " more") : "", "; --diff shows them");
}

std::string FormatPackages(const v1::Packages& packages) {
  std::vector<std::string> parts;
  if (!packages.project().empty()) parts.push_back("all from " + packages.project());
  for (const v1::RequirementsFile& file : packages.requirements())
    parts.push_back("those in " + file.path());
  parts.insert(parts.end(), packages.pip().begin(), packages.pip().end());
  return absl::StrJoin(parts, ", ");
}

std::string AttemptHeading(const v1::Attempt& attempt, absl::Time now) {
  const std::string time = trainshed::FormatDuration(RunTime(attempt, now));
  std::string heading = absl::StrCat("Attempt ", attempt.number(), ": ");
  if (!attempt.has_end_time()) return absl::StrCat(heading, "running for ", time);
  if (attempt.cause() == v1::CAUSE_NONE) return absl::StrCat(heading, "succeeded after ", time);
  absl::StrAppend(&heading, CauseWord(attempt.cause()), " after ", time);
  if (attempt.has_signal()) return absl::StrCat(heading, " (", SignalName(attempt.signal()), ")");
  if (attempt.has_exit_code())
    absl::StrAppend(&heading, " (exit status ", attempt.exit_code(), ")");
  return heading;
}

std::string KindWord(v1::DeviceKind kind) { return EnumWord(v1::DeviceKind_descriptor(), kind); }

std::string FormatUse(const v1::Attempt& attempt, Bytes used, Bytes peak, Bytes budget,
                      v1::BudgetSource source) {
  return absl::StrCat(
      attempt.has_end_time() ? "" : FormatSize(used) + " now, ", "peak ", FormatSize(peak),
      ", budget ", FormatSize(budget), " (",
      absl::StrReplaceAll(EnumWord(v1::BudgetSource_descriptor(), source), {{"_", " "}}), ")");
}

// "2, cuda, exclusive". Empty for a job that takes what there is.
std::string FormatGpuRequest(const v1::GpuRequest& gpu) {
  if (gpu.kind() == v1::DEVICE_KIND_HOST) return "none";
  std::vector<std::string> parts;
  if (gpu.count() > 0) parts.push_back(absl::StrCat(gpu.count()));
  if (gpu.kind() != v1::DEVICE_KIND_UNSPECIFIED) parts.push_back(KindWord(gpu.kind()));
  if (gpu.exclusive()) parts.emplace_back("exclusive");
  if (gpu.fallback_cpu()) parts.emplace_back("may fall back to the CPU");
  return absl::StrJoin(parts, ", ");
}

std::string FormatRank(const v1::Rank& rank) {
  if (rank.node().empty()) return "no node";
  std::string text =
      absl::StrCat("on ", rank.node(), ", peak ", FormatSize(rank.peak_host_bytes()));
  if (rank.peak_gpu_bytes() > 0)
    absl::StrAppend(&text, ", GPU ", FormatSize(rank.peak_gpu_bytes()));
  if (rank.cause() == v1::CAUSE_NONE) return text;
  return absl::StrCat(text, ", ",
                      rank.cause() == v1::CAUSE_CANCELLED ? "stopped" : CauseWord(rank.cause()));
}

std::string FormatAttempt(const v1::Attempt& attempt, absl::Time now) {
  Table table;
  if (attempt.cause() != v1::CAUSE_NONE) table.AddIfSet("Why", attempt.summary());
  table.AddIfSet("Advice", attempt.advice());
  table.AddEach("Evidence", attempt.evidence());
  table.AddEach("Warning", attempt.warnings());
  table.AddIfSet("Recovery", attempt.recovery());
  table.AddIfSet("Progress", FormatProgress(attempt.progress()));
  table.AddIfSet("Metrics", absl::StrJoin(attempt.progress().metrics(), ", ",
                                          [](std::string* text, const v1::Metric& metric) {
                                            absl::StrAppend(text, metric.name(), " ",
                                                            FormatNumber(metric.value()));
                                          }));
  if (attempt.resumed()) {
    table.Add({"Resumed", attempt.made_progress() ? "yes, and saved something new" : "yes"});
  }
  if (attempt.kept_file_count() > 0) {
    table.Add({"Kept", absl::StrCat(Count(attempt.kept_file_count(), "file"), " (",
                                    FormatSize(attempt.kept_bytes()), "), for fetch --attempt ",
                                    attempt.number())});
  }
  table.Add({"Memory", FormatUse(attempt, attempt.host_bytes(), attempt.peak_host_bytes(),
                                 attempt.host_budget_bytes(), attempt.host_budget_source())});
  for (const v1::DeviceUse& device : attempt.devices()) {
    table.Add({"GPU", absl::StrCat(FormatUse(attempt, device.used_bytes(), device.peak_bytes(),
                                             device.budget_bytes(), device.budget_source()),
                                   " on ", device.id(), " (", KindWord(device.kind()), ")")});
  }
  if (attempt.threads() > 0) {
    table.Add(
        {"Threads", absl::StrCat(attempt.threads(), " in each pool, as its share of the CPUs")});
  }
  if (attempt.ranks().empty()) table.AddIfSet("Node", attempt.node());
  for (const v1::Rank& rank : attempt.ranks()) {
    table.Add({absl::StrCat("Rank ", rank.rank()), FormatRank(rank)});
  }
  table.AddIfSet("No GPU", attempt.placement());
  if (attempt.microbatch() > 0) table.Add({"Microbatch", absl::StrCat(attempt.microbatch())});
  return absl::StrCat(AttemptHeading(attempt, now), "\n", table.Format("  "));
}

std::string SizeIf(bool known, Bytes size) { return known ? FormatSize(size) : "unknown"; }

std::string GpuHeading(const v1::Device& gpu) {
  std::vector<std::string> parts;
  if (!gpu.model().empty()) parts.push_back(gpu.model());
  parts.push_back(KindWord(gpu.kind()));
  parts.push_back(gpu.has_utilization_percent() ? absl::StrCat(gpu.utilization_percent(), "% busy")
                                                : "utilisation unknown");
  if (gpu.display()) parts.emplace_back("drives a display");
  return absl::StrCat(gpu.id(), ": ", absl::StrJoin(parts, ", "));
}

// Who has the device's memory. Empty for a host with nothing to tell.
std::string DeviceDetails(const v1::Device& device) {
  Table table;
  table.AddIfSet("Out of service", device.out_of_service());
  for (const v1::Tenant& tenant : device.tenants()) {
    table.Add({tenant.job_id().empty() ? "another user's job" : "job " + tenant.job_id(),
               absl::StrCat(FormatSize(tenant.used_bytes()), " of a budget of ",
                            FormatSize(tenant.budget_bytes()))});
  }
  for (const v1::Holder& holder : device.holders()) {
    table.Add(
        {absl::StrCat(
             holder.name().empty() ? "a program" : holder.name(), " (",
             holder.pid() == 0 ? "another PID namespace" : absl::StrCat("pid ", holder.pid()), ")"),
         SizeIf(holder.has_held_bytes(), holder.held_bytes())});
  }
  const std::string rows = table.Format("  ");
  const bool is_host = device.kind() == v1::DEVICE_KIND_HOST;
  if (is_host && rows.empty()) return "";
  return absl::StrCat("\n", Printable(is_host ? device.id() : GpuHeading(device)), "\n", rows);
}

std::vector<std::string> FormatNamed(const google::protobuf::RepeatedPtrField<v1::NamedPath>& all) {
  std::vector<std::string> lines;
  for (const v1::NamedPath& named : all) {
    lines.push_back(absl::StrCat(named.name(), " (", named.path(), ")"));
  }
  return lines;
}

std::string LimitIf(int64_t limit, std::string text) { return limit == 0 ? "-" : std::move(text); }

}  // namespace

std::string QuoteWord(std::string_view word) {
  const bool plain = !word.empty() && std::ranges::all_of(word, [](char character) {
    return absl::ascii_isalnum(character) || static_cast<unsigned char>(character) >= 0x80 ||
           std::string_view("_-+=/.,:@%").find(character) != std::string_view::npos;
  });
  if (plain) return std::string(word);
  return absl::StrCat("'", absl::StrReplaceAll(word, {{"'", "'\\''"}}), "'");
}

std::string StateWord(const v1::Job& job) {
  return EnumWord(v1::JobState_descriptor(), job.state());
}

std::string JobLabel(const v1::Job& job) {
  return Printable(job.name().empty() ? FormatCommand(job.spec()) : job.name(), kMaxLabelSize);
}

std::string CauseWord(v1::Cause cause) { return EnumWord(v1::Cause_descriptor(), cause); }

std::string FormatResults(const v1::Results& results) {
  return absl::StrCat(Count(results.file_count(), "file"), " (", FormatSize(results.total_bytes()),
                      ")");
}

std::string FormatCommand(const v1::JobSpec& spec) {
  const auto quote = [](std::string* text, std::string_view word) { *text += QuoteWord(word); };
  return Printable(absl::StrJoin(spec.command(), " ", quote));
}

std::string FormatJobList(const std::vector<v1::Job>& jobs, absl::Time now,
                          std::string_view metric) {
  Table table;
  const bool several_owners = std::ranges::any_of(
      jobs, [&](const v1::Job& job) { return job.owner() != jobs.front().owner(); });
  const bool any_progress = std::ranges::any_of(
      jobs, [](const v1::Job& job) { return !FormatProgress(ProgressOf(job)).empty(); });
  const auto add = [&](std::vector<std::string> row, const std::string& owner,
                       const std::string& value, const std::string& progress) {
    if (several_owners) row.insert(row.begin() + 1, owner);
    if (!metric.empty()) row.insert(row.end() - 1, value);
    if (any_progress) row.insert(row.end() - 1, progress.empty() ? "-" : progress);
    table.Add(std::move(row));
  };
  add({"ID", "STATE", "AGE", "RAN", "PEAK", "GPU", "ATTEMPTS", "JOB", "WHY"}, "OWNER",
      absl::AsciiStrToUpper(metric), "PROGRESS");
  for (const v1::Job& job : jobs) {
    add(ListRow(job, now), job.owner(), FormatNumber(MetricOf(job, metric)),
        FormatProgress(ProgressOf(job)));
  }
  return table.Format();
}

std::string FormatJob(const v1::Job& job, absl::Time now, absl::TimeZone zone) {
  const v1::JobSpec& spec = job.spec();
  Table table;
  table.AddIfSet("Name", job.name());
  table.AddIfSet("Owner", job.owner());
  table.AddIfSet("Waiting", job.wait_reason());
  table.AddIfSet("Summary", job.summary());
  table.Add({"Command", FormatCommand(spec)});
  if (spec.has_run())
    table.Add({"Sweep", spec.run().group() + ", " + FormatParameters(spec.run())});
  table.AddIfSet("Image", spec.image());
  table.AddIfSet("Git", FormatCheckout(spec.checkout()));
  table.AddIfSet("Packages", FormatPackages(spec.packages()));
  table.Add({"Folder", spec.has_workdir() ? spec.workdir() : "private"});
  for (const v1::Mount& mount : spec.mounts()) {
    table.Add({mount.job().empty() ? "Mount" : "Input",
               absl::StrCat(mount.name(), " -> ",
                            mount.job().empty() ? mount.server_path()
                                                : "the results of job " + mount.job())});
  }
  table.AddIfSet("GPUs", FormatGpuRequest(spec.gpu()));
  if (spec.nodes() > 1) table.Add({"Nodes", absl::StrCat(spec.nodes())});
  table.AddIfSet("Resumes", spec.resume_from());
  table.AddIfSet("After", absl::StrJoin(spec.after(), ", "));
  if (spec.priority() != 0) table.Add({"Priority", absl::StrCat(spec.priority())});
  if (spec.preemptible()) table.Add({"Preemptible", "yes"});
  if (const absl::Duration timeout = FromProto(spec.timeout()); timeout > absl::ZeroDuration()) {
    table.Add({"Timeout", trainshed::FormatDuration(timeout)});
  }
  table.Add({"Submitted", Moment(job.submit_time(), now, zone)});
  if (HasEnded(job)) table.Add({"Ended", Moment(job.end_time(), now, zone)});
  if (HasFiles(job.results())) {
    table.Add({"Results", absl::StrCat(FormatResults(job.results()),
                                       job.results().fetched() ? ", fetched" : ", not fetched")});
  }
  table.AddEach("Left behind", job.results().left_behind());
  table.AddIfSet("Notification", job.notification());

  std::string text =
      absl::StrCat("Job ", Printable(job.id()), ": ", StateWord(job), "\n", table.Format("  "));
  for (const v1::Attempt& attempt : job.attempts()) {
    absl::StrAppend(&text, "\n", FormatAttempt(attempt, now));
  }
  return text;
}

std::string FormatRuns(const v1::Group& group, const std::vector<v1::Job>& runs, absl::Time now,
                       std::string_view metric) {
  const std::vector<std::string> metrics = ListMetrics(runs, metric);
  std::vector<std::string> row = {"ID", "STATE"};
  row.insert(row.end(), group.parameters().begin(), group.parameters().end());
  row.insert(row.end(), metrics.begin(), metrics.end());
  row.insert(row.end(), {"RAN", "PEAK", "GPU", "WHY"});
  Table table;
  table.Add(row);
  for (const v1::Job& run : runs) {
    row = {run.id(), StateWord(run)};
    for (const v1::Parameter& each : run.spec().run().parameters()) {
      row.push_back(each.value().empty() ? "''" : Printable(each.value(), kMaxLabelSize));
    }
    for (const std::string& name : metrics) row.push_back(FormatNumber(MetricOf(run, name)));
    row.insert(row.end(), {TimeRun(run, now), HostPeak(run), GpuPeak(run), Why(run)});
    table.Add(row);
  }
  return table.Format();
}

std::string FormatGroup(const v1::Group& group, const std::vector<v1::Job>& failed, absl::Time now,
                        absl::TimeZone zone) {
  constexpr size_t kFailuresShown = 10;
  v1::JobSpec spec;
  *spec.mutable_command() = group.command();
  Table table;
  table.AddIfSet("Name", group.name());
  table.AddIfSet("Owner", group.owner());
  table.Add({"Summary", group.summary()});
  table.Add({"Command", FormatCommand(spec)});
  table.Add({"Parameters", absl::StrJoin(group.parameters(), ", ")});
  if (group.max_parallel() > 0) table.Add({"At once", absl::StrCat(group.max_parallel())});
  table.Add({"Submitted", Moment(group.submit_time(), now, zone)});
  std::vector<std::string> failures;
  for (const v1::Job& run : failed | std::views::take(kFailuresShown)) {
    failures.push_back(absl::StrCat("job ", run.id(), " (", FormatParameters(run.spec().run()),
                                    "): ", run.summary()));
  }
  if (failed.size() > kFailuresShown) {
    failures.push_back(absl::StrCat("and ", failed.size() - kFailuresShown, " more"));
  }
  table.AddEach("Failed", failures);
  table.Add({"Runs", "trainshed list --group " + group.id()});
  return absl::StrCat("Group ", Printable(group.id()), ": ",
                      EnumWord(v1::JobState_descriptor(), group.state()), "\n", table.Format("  "));
}

std::string FormatDevices(const std::vector<v1::Device>& devices) {
  Table table;
  table.Add({"DEVICE", "TOTAL", "HEADROOM", "OTHERS", "OFFERED", "BUDGETED", "USED"});
  std::string details;
  for (const v1::Device& device : devices) {
    table.Add({device.id(), SizeIf(device.total_bytes() > 0, device.total_bytes()),
               FormatSize(device.headroom_bytes()),
               SizeIf(!device.use_unknown(), device.others_bytes()),
               FormatSize(device.offered_bytes()), FormatSize(device.budgeted_bytes()),
               FormatSize(device.used_bytes())});
    absl::StrAppend(&details, DeviceDetails(device));
  }
  return table.Format() + details;
}

std::string FormatServer(const v1::ServerInfo& server, absl::Time now) {
  const v1::Limits& limits = server.limits();
  Table table;
  table.Add({"Version", server.version()});
  if (!server.user().empty()) {
    table.Add({"User", absl::StrCat(server.user(), server.admin() ? " (admin)" : "")});
  }
  table.AddIfSet("Address", server.address());
  table.AddIfSet("Executor", server.executor());
  table.AddIfSet("Home", server.home());
  std::vector<std::string> pythons = FormatNamed(server.pythons());
  if (!pythons.empty()) pythons.front() += ", the default";
  table.AddEach("Pythons", pythons);
  table.AddEach("Data folders", FormatNamed(server.data_folders()));
  table.Add({"Jobs", absl::StrCat(server.running_jobs(), " running (at most ",
                                  limits.max_running_jobs(), "), ", server.queued_jobs(),
                                  " queued (at most ", limits.max_queued_jobs(), ")")});
  table.Add({"CPUs", absl::StrCat(server.cpus())});
  table.Add({"Memory", FormatSize(server.host_memory_bytes()) + " at most for one job"});
  table.Add({"Limits", absl::StrCat("request ", FormatSize(limits.max_request_bytes()), ", upload ",
                                    FormatSize(limits.max_upload_bytes()), ", log ",
                                    FormatSize(limits.max_log_bytes()), " for each attempt")});
  const absl::Duration retention = FromProto(limits.retention());
  table.Add({"Retention", retention == absl::ZeroDuration()
                              ? "for ever"
                              : trainshed::FormatDuration(retention)});
  return absl::StrCat("Server: ", server.draining() ? "draining" : "running", " (pid ",
                      server.pid(), ", up ", Age(server.start_time(), now), ")\n",
                      table.Format("  "));
}

std::string FormatUsers(const std::vector<v1::User>& users, absl::TimeZone zone) {
  Table table;
  table.Add({"USER", "ADMIN", "ACCOUNT", "RUNNING", "GPUS", "MEMORY", "QUEUED", "TOKENS"});
  for (const v1::User& user : users) {
    const v1::Quota& quota = user.quota();
    const auto count = [](int limit) { return LimitIf(limit, absl::StrCat(limit)); };
    const std::string tokens =
        absl::StrJoin(user.tokens(), ", ", [&](std::string* text, const v1::Token& token) {
          absl::StrAppend(text, token.id(),
                          absl::FormatTime(" (%Y-%m-%d)", FromProto(token.create_time()), zone));
        });
    table.Add({user.name(), user.admin() ? "yes" : "no",
               user.account().empty() ? "-" : user.account(), count(quota.running_jobs()),
               count(quota.gpus()),
               LimitIf(quota.host_memory_bytes(), FormatSize(quota.host_memory_bytes())),
               count(quota.queued_jobs()), tokens.empty() ? "none" : tokens});
  }
  return table.Format();
}

std::string FormatProtections(const v1::ServerInfo& server) {
  Table table;
  table.Add({"PROTECTION", "ACTIVE", "HOW"});
  for (const v1::Protection& protection : server.protections()) {
    table.Add({protection.name(), protection.active() ? "yes" : "no", protection.detail()});
  }
  return table.Format();
}

}  // namespace trainshed
