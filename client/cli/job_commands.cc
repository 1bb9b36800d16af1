#include <sys/ioctl.h>
#include <unistd.h>

#include <algorithm>
#include <cstdlib>
#include <ranges>
#include <set>

#include "absl/strings/str_cat.h"
#include "absl/strings/strip.h"
#include "absl/time/clock.h"
#include "base/rpc/editable_installs.h"
#include "base/rpc/json.h"
#include "base/status_macros.h"
#include "base/text.h"
#include "base/text_file.h"
#include "client/checkout.h"
#include "client/cli/commands.h"
#include "client/cli/format.h"
#include "client/cli/narrator.h"
#include "client/cli/raw_terminal.h"
#include "client/cli/run_signals.h"
#include "client/cli/session.h"
#include "client/job_state.h"
#include "client/transfer.h"

namespace trainshed {
namespace {

// `list` shows this many of the newest jobs, and all older ones that have not ended.
constexpr int kListedJobs = 1000;

absl::Status AskForTerminal(v1::JobSpec& spec) {
  ASSIGN_OR_RETURN(*spec.mutable_terminal(), SizeOfOwnTerminal());
  const char* type = std::getenv("TERM");
  if (type == nullptr || !VariableOf(spec, "TERM").empty()) return absl::OkStatus();
  v1::EnvironmentVariable& variable = *spec.add_environment();
  variable.set_name("TERM");
  variable.set_value(type);
  return absl::OkStatus();
}

// For a group it is one of the runs, which all have the same folder.
absl::StatusOr<v1::Job> FindJobToResume(const Client& client, const std::string& id) {
  if (!IsGroupId(id)) {
    ASSIGN_OR_RETURN(v1::Job job, client.Get(id));
    if (HasEnded(job)) return job;
    return absl::FailedPreconditionError("job " + job.id() + " has not ended");
  }
  RETURN_IF_ERROR(client.GetGroup(id).status());
  ASSIGN_OR_RETURN(const std::vector<v1::Job> runs, client.List(1, {}, "", id));
  return runs.empty() ? v1::Job() : runs.front();
}

// The folder with today's code for a job that resumes `ended` in a copy. Empty: none is sent.
absl::StatusOr<Path> FolderToResend(const JobRequest& request, const v1::Job& ended) {
  const v1::JobSpec& spec = ended.spec();
  if (request.spec.has_workdir() || (!request.upload && !spec.has_upload())) return Path();
  // `resume` may be typed anywhere, and --upload says that here is meant.
  if (!request.upload && !spec.origin().empty() && Exists(spec.origin()))
    return Path(spec.origin());
  return CurrentFolder();
}

absl::Status StartAtTail(const Client& client, std::optional<int64_t> lines,
                         v1::FollowJobRequest& request) {
  if (!lines) return absl::OkStatus();
  ASSIGN_OR_RETURN(*request.mutable_start(), client.FindLogTail(request, *lines));
  return absl::OkStatus();
}

absl::StatusOr<v1::Job> ShowOutput(const Client& client, v1::FollowJobRequest request,
                                   Console& console, std::optional<int64_t> tail = std::nullopt) {
  for (const auto stream : {v1::LOG_STREAM_STDOUT, v1::LOG_STREAM_STDERR, v1::LOG_STREAM_NOTICE}) {
    request.add_streams(stream);
  }
  Narrator narrator(&console, request.start().attempt());
  RETURN_IF_ERROR(StartAtTail(client, tail, request));
  narrator.SkipAttemptsBelow(request.start().attempt());
  ASSIGN_OR_RETURN(v1::Job job, client.Follow(request, [&](const v1::FollowJobResponse& response) {
    return narrator.Show(response);
  }));
  narrator.Finish();
  return job;
}

absl::StatusOr<v1::Job> ShowMetrics(const Client& client, v1::FollowJobRequest request,
                                    Console& console, std::optional<int64_t> tail) {
  request.add_streams(v1::LOG_STREAM_METRICS);
  RETURN_IF_ERROR(StartAtTail(client, tail, request));
  return client.Follow(request, [&](const v1::FollowJobResponse& response) -> absl::Status {
    for (const v1::LogChunk& chunk : response.chunks()) {
      RETURN_IF_ERROR(console.WriteOut(chunk.data()));
    }
    return absl::OkStatus();
  });
}

void ReportLeftBehind(const v1::Job& job, Console& console) {
  for (const std::string& line : job.results().left_behind()) {
    console.Say("left behind: " + Printable(line));
  }
}

// One bad ID does not keep the command from the others.
absl::StatusOr<int> ForEachJob(
    Invocation& invocation,
    absl::FunctionRef<absl::Status(const Client&, const std::string& id)> act) {
  ASSIGN_OR_RETURN(const Client* client, invocation.Connect());
  int exit_status = 0;
  for (const std::string& id : invocation.arguments().ids) {
    absl::Status status = act(*client, id);
    if (absl::IsUnavailable(status) || absl::IsUnauthenticated(status)) return status;
    if (!status.ok()) {
      invocation.console().Say(status.message());
      exit_status = kExitOwnFailure;
    }
  }
  return exit_status;
}

}  // namespace

absl::StatusOr<JobRequest> ReadJobFlags(Invocation& invocation, TerminalSize terminal) {
  const Arguments& arguments = invocation.arguments();
  ASSIGN_OR_RETURN(const Reach reach, invocation.FindReach());
  ASSIGN_OR_RETURN(JobRequest request,
                   MakeJobRequest(arguments.job_flags, arguments.rest, terminal, reach));
  ASSIGN_OR_RETURN(const Path folder, CurrentFolder());
  if (request.upload || reach == Reach::kSocket || folder == request.spec.workdir()) {
    AddCheckout(request.upload ? folder : Path(request.spec.workdir()), request.spec);
  }
  return request;
}

absl::Status UploadIfAsked(Invocation& invocation, JobRequest& request) {
  if (!request.upload) return absl::OkStatus();
  ASSIGN_OR_RETURN(const Path folder, CurrentFolder());
  ASSIGN_OR_RETURN(const Client* client, invocation.Connect());
  request.spec.set_origin(folder.native());
  ASSIGN_OR_RETURN(*request.spec.mutable_upload(),
                   UploadFolder(*client, folder, request.spec, invocation.notify()));
  return absl::OkStatus();
}

TerminalSize MeasureTerminal() {
  for (const int fd : {STDERR_FILENO, STDOUT_FILENO}) {
    winsize size{};
    if (ioctl(fd, TIOCGWINSZ, &size) == 0) return {.columns = size.ws_col, .lines = size.ws_row};
  }
  return {};
}

absl::StatusOr<int> RunJob(Invocation& invocation, JobRequest request,
                           absl::FunctionRef<absl::Status(JobRequest&)> upload,
                           absl::FunctionRef<absl::StatusOr<bool>(const v1::Job&)> take_results) {
  Console& console = invocation.console();
  ASSIGN_OR_RETURN(const Client* client, invocation.Connect());
  std::unique_ptr<RunSignals> signals;
  const auto upload_and_submit = [&]() -> absl::StatusOr<v1::Job> {
    if (signals && signals->interrupted()) return absl::CancelledError();
    // There is no job yet, so Ctrl-C ends an upload at once.
    signals.reset();
    RETURN_IF_ERROR(upload(request));
    ASSIGN_OR_RETURN(signals, RunSignals::Install(client, &console));
    return client->Submit(request.spec, request.idempotency_key);
  };
  const absl::StatusOr<v1::Job> submitted = ResendIfDropped(upload_and_submit, invocation.notify());
  if (absl::IsCancelled(submitted.status()) && signals && signals->interrupted()) {
    return kExitInterrupted;
  }
  RETURN_IF_ERROR(submitted.status());
  signals->SetJob(submitted->id());

  v1::FollowJobRequest follow;
  follow.set_id(submitted->id());
  // With a repeated key the job may be one that has a terminal, where this run has none.
  const bool gives_input = request.spec.has_terminal() == submitted->spec().has_terminal() &&
                           request.spec.piped_input() == submitted->spec().piped_input();
  JobInput input(client, gives_input ? *submitted : v1::Job(), &console);
  const absl::StatusOr<v1::Job> job = ShowOutput(*client, follow, console);
  input.Finish(job.value_or(v1::Job()));
  if (!job.ok()) {
    // The same Ctrl-C has ended the rest of the pipeline.
    if (signals->interrupted() && console.reader_gone()) return kExitInterrupted;
    const absl::StatusOr<v1::Job> now =
        absl::IsNotFound(job.status()) ? job : client->Get(follow.id());
    if (now.ok() && !HasEnded(*now)) console.Say(signals->farewell());
    return job.status();
  }
  const absl::StatusOr<bool> taken = take_results(*job);
  if (!taken.value_or(false) && HasFiles(job->results())) {
    console.Say(absl::StrCat("job ", job->id(), " wrote ", FormatResults(job->results()),
                             "; to copy the results here: trainshed fetch ", job->id()));
  }
  ReportLeftBehind(*job, console);
  RETURN_IF_ERROR(taken.status());
  return signals->interrupted() ? kExitInterrupted : ExitStatusOf(*job);
}

absl::StatusOr<int> RunCommand(Invocation& invocation) {
  const Arguments& arguments = invocation.arguments();
  // On a terminal of its own, a size in variables would only outlast the next resize.
  ASSIGN_OR_RETURN(
      JobRequest request,
      ReadJobFlags(invocation, arguments.terminal ? TerminalSize() : MeasureTerminal()));
  if (arguments.terminal) RETURN_IF_ERROR(AskForTerminal(request.spec));
  request.spec.set_piped_input(!arguments.terminal &&
                               (arguments.interactive || OwnInput::IsPiped()));
  return RunJob(
      invocation, std::move(request),
      [&](JobRequest& job) { return UploadIfAsked(invocation, job); },
      [](const v1::Job&) { return false; });
}

absl::StatusOr<int> SubmitCommand(Invocation& invocation) {
  ASSIGN_OR_RETURN(JobRequest request, ReadJobFlags(invocation, {}));
  ASSIGN_OR_RETURN(const Client* client, invocation.Connect());
  const auto upload_and_submit = [&]() -> absl::StatusOr<v1::Job> {
    RETURN_IF_ERROR(UploadIfAsked(invocation, request));
    return client->Submit(request.spec, request.idempotency_key);
  };
  ASSIGN_OR_RETURN(const v1::Job job, ResendIfDropped(upload_and_submit, invocation.notify()));
  return invocation.Print(job.id() + "\n");
}

absl::StatusOr<int> ListCommand(Invocation& invocation) {
  const Arguments& arguments = invocation.arguments();
  if (arguments.group) return ListGroup(invocation, *arguments.group);
  constexpr int kAll = std::numeric_limits<int>::max();
  ASSIGN_OR_RETURN(const Client* client, invocation.Connect());
  // A program would take a part for the whole, so JSON is never cut short. Nor is a ranking.
  const bool all = arguments.all || arguments.json || !arguments.sort.empty();
  ASSIGN_OR_RETURN(std::vector<v1::Job> jobs,
                   client->List(all ? kAll : kListedJobs + 1, arguments.states, arguments.name));
  if (!arguments.sort.empty()) RETURN_IF_ERROR(SortByMetric(arguments.sort, jobs));
  if (arguments.json) return invocation.Print(ToJson(jobs));
  if (all || std::ssize(jobs) <= kListedJobs) {
    return invocation.Print(
        FormatJobList(jobs, absl::Now(), absl::StripPrefix(arguments.sort, "-")));
  }
  jobs.resize(kListedJobs);
  std::set<std::string> shown;
  for (const v1::Job& job : jobs) shown.insert(job.id());
  ASSIGN_OR_RETURN(
      const std::vector<v1::Job> live,
      client->List(kAll, {v1::JOB_STATE_QUEUED, v1::JOB_STATE_RUNNING}, arguments.name));
  std::ranges::copy_if(live, std::back_inserter(jobs), [&](const v1::Job& job) {
    return !shown.contains(job.id()) &&
           (arguments.states.empty() || std::ranges::count(arguments.states, job.state()) > 0);
  });
  const absl::StatusOr<int> printed = invocation.Print(FormatJobList(jobs, absl::Now()));
  invocation.console().Say("older jobs that have ended are left out; --all lists them too");
  return printed;
}

absl::StatusOr<int> StatusCommand(Invocation& invocation) {
  const Arguments& arguments = invocation.arguments();
  if (IsGroupId(arguments.id) && !arguments.diff) return ShowGroup(invocation);
  ASSIGN_OR_RETURN(const Client* client, invocation.Connect());
  ASSIGN_OR_RETURN(const v1::Job job, client->Get(arguments.id, arguments.diff));
  if (arguments.json) return invocation.Print(ToJson(job));
  if (!arguments.diff) return invocation.Print(FormatJob(job, absl::Now(), absl::LocalTimeZone()));
  if (!job.spec().has_checkout()) {
    return absl::NotFoundError(
        absl::StrCat("job ", job.id(), " was not submitted from a Git checkout"));
  }
  const std::string& diff = job.spec().checkout().diff();
  if (std::ssize(diff) >= KiB(256))
    invocation.console().Say("only the first 256 KiB of the changes were kept");
  return invocation.Print(diff);
}

absl::StatusOr<int> AttachCommand(Invocation& invocation) {
  constexpr int kLinesOfContext = 20;
  RETURN_IF_ERROR(SizeOfOwnTerminal().status());
  ASSIGN_OR_RETURN(const Client* client, invocation.Connect());
  ASSIGN_OR_RETURN(const v1::Job job, client->Get(invocation.arguments().id));
  if (!job.spec().has_terminal() || HasEnded(job)) {
    return absl::FailedPreconditionError(absl::StrCat(
        "job ", job.id(),
        HasEnded(job) ? " has ended" : " has no terminal, as it was not started by 'run -it'"));
  }
  v1::FollowJobRequest follow;
  follow.set_id(job.id());
  const JobInput input(client, job, &invocation.console());
  ASSIGN_OR_RETURN(const v1::Job ended,
                   ShowOutput(*client, follow, invocation.console(), kLinesOfContext));
  return ExitStatusOf(ended);
}

absl::StatusOr<int> LogsCommand(Invocation& invocation) {
  const Arguments& arguments = invocation.arguments();
  ASSIGN_OR_RETURN(const Client* client, invocation.Connect());
  v1::FollowJobRequest request;
  request.set_id(arguments.id);
  request.set_snapshot(!arguments.follow);
  request.set_single_attempt(arguments.attempt != 0);
  request.mutable_start()->set_attempt(arguments.attempt);
  if (arguments.rank) request.set_rank(*arguments.rank);
  ASSIGN_OR_RETURN(const v1::Job job,
                   arguments.metrics
                       ? ShowMetrics(*client, request, invocation.console(), arguments.tail)
                       : ShowOutput(*client, request, invocation.console(), arguments.tail));
  if (arguments.attempt > job.attempts_size()) {
    return absl::NotFoundError(absl::StrCat("job ", job.id(), " has no attempt ", arguments.attempt,
                                            "; it has had ",
                                            Count(job.attempts_size(), "attempt")));
  }
  return 0;
}

absl::StatusOr<int> WaitCommand(Invocation& invocation) {
  const std::vector<std::string>& ids = invocation.arguments().ids;
  ASSIGN_OR_RETURN(const Client* client, invocation.Connect());
  // A mistyped ID should not come to light hours later.
  for (const std::string& id : ids | std::views::drop(1)) {
    RETURN_IF_ERROR(IsGroupId(id) ? client->GetGroup(id).status() : client->Get(id).status());
  }
  int exit_status = 0;
  for (const std::string& id : ids) {
    if (IsGroupId(id)) {
      ASSIGN_OR_RETURN(const int of_group, WaitForGroup(invocation, id));
      if (exit_status == 0) exit_status = of_group;
      continue;
    }
    ASSIGN_OR_RETURN(const v1::Job job, client->Wait(id));
    if (job.state() != v1::JOB_STATE_SUCCEEDED || job.attempts_size() > 1)
      invocation.console().Say(DescribeEnding(job));
    for (const std::string& warning : WarningsOf(job))
      invocation.console().Say(absl::StrCat("job ", job.id(), ": ", warning));
    if (exit_status == 0) exit_status = ExitStatusOf(job);
  }
  return exit_status;
}

absl::StatusOr<int> CancelCommand(Invocation& invocation) {
  return ForEachJob(invocation, [&](const Client& client, const std::string& id) -> absl::Status {
    ASSIGN_OR_RETURN(const v1::Job job, client.Cancel(id, invocation.arguments().force));
    if (!IsGroupId(id) && HasEnded(job) && job.state() != v1::JOB_STATE_CANCELLED) {
      invocation.console().Say(absl::StrCat("job ", job.id(), " had already ended"));
    }
    return absl::OkStatus();
  });
}

absl::StatusOr<int> SuspendCommand(Invocation& invocation, bool suspended) {
  v1::UpdateJobRequest changes;
  changes.set_suspended(suspended);
  return ForEachJob(invocation, [&](const Client& client, const std::string& id) -> absl::Status {
    ASSIGN_OR_RETURN(const v1::Job job, client.Update(id, changes));
    if (suspended && !job.attempts().empty() && !job.attempts().rbegin()->park_obstacle().empty()) {
      invocation.console().Say(absl::StrCat("job ", job.id(), " is ", job.wait_reason()));
    }
    return absl::OkStatus();
  });
}

absl::StatusOr<int> UpdateCommand(Invocation& invocation) {
  const Arguments& arguments = invocation.arguments();
  if (arguments.job_flags.empty()) {
    return absl::InvalidArgumentError("say what to change: --priority N, or --timeout DURATION");
  }
  ASSIGN_OR_RETURN(const JobRequest asked,
                   MakeJobChanges(arguments.job_flags, {}, Reach::kNetwork));
  v1::UpdateJobRequest changes;
  for (const auto& [flag, value] : arguments.job_flags) {
    if (flag->name == "--priority") changes.set_priority(asked.spec.priority());
    if (flag->name == "--timeout") *changes.mutable_timeout() = asked.spec.timeout();
  }
  ASSIGN_OR_RETURN(const Client* client, invocation.Connect());
  RETURN_IF_ERROR(client->Update(arguments.id, changes).status());
  return 0;
}

absl::StatusOr<int> RerunCommand(Invocation& invocation) {
  ASSIGN_OR_RETURN(const Client* client, invocation.Connect());
  ASSIGN_OR_RETURN(const v1::Job job, client->Rerun(invocation.arguments().id));
  return invocation.Print(job.id() + "\n");
}

absl::StatusOr<int> ResumeCommand(Invocation& invocation) {
  const Arguments& arguments = invocation.arguments();
  ASSIGN_OR_RETURN(const Reach reach, invocation.FindReach());
  ASSIGN_OR_RETURN(const JobRequest changes,
                   MakeJobChanges(arguments.job_flags, arguments.rest, reach));
  if (arguments.same_code && changes.upload) {
    return absl::InvalidArgumentError(
        "--same-code sends no folder, so it cannot be combined with --upload or --mount");
  }
  ASSIGN_OR_RETURN(const Client* client, invocation.Connect());
  ASSIGN_OR_RETURN(const v1::Job ended, FindJobToResume(*client, arguments.id));
  v1::ResumeJobRequest request;
  request.set_id(arguments.id);
  request.set_idempotency_key(EscapeStrayBytes(changes.idempotency_key));
  request.set_same_code(arguments.same_code);
  *request.mutable_changes() = changes.spec;
  for (const auto& [flag, value] : arguments.job_flags) {
    if (flag->name == "--priority" && changes.spec.priority() == 0) request.add_cleared("priority");
    if (flag->name == "--cpus" && changes.spec.cpus() == 0) request.add_cleared("cpus");
  }
  ASSIGN_OR_RETURN(const Path folder,
                   arguments.same_code ? Path() : FolderToResend(changes, ended));
  const Path in_place =
      changes.spec.has_workdir() ? changes.spec.workdir() : ended.spec().workdir();
  if (!arguments.same_code && (!folder.empty() || reach == Reach::kSocket))
    AddCheckout(folder.empty() ? in_place : folder, *request.mutable_changes());
  const auto upload_and_resume = [&]() -> absl::StatusOr<v1::ResumeJobResponse> {
    if (!folder.empty()) {
      v1::JobSpec merged = ended.spec();
      merged.MergeFrom(changes.spec);
      invocation.console().Say("sending today's code from " + Printable(folder.native()));
      request.mutable_changes()->set_origin(folder.native());
      ASSIGN_OR_RETURN(*request.mutable_changes()->mutable_upload(),
                       UploadFolder(*client, folder, merged, invocation.notify()));
    }
    return client->Resume(request);
  };
  ASSIGN_OR_RETURN(const auto resumed, ResendIfDropped(upload_and_resume, invocation.notify()));
  return invocation.Print((resumed.has_group() ? resumed.group().id() : resumed.job().id()) + "\n");
}

absl::StatusOr<int> RemoveCommand(Invocation& invocation) {
  return ForEachJob(invocation, [&](const Client& client, const std::string& id) {
    return client.Remove(id, invocation.arguments().force);
  });
}

}  // namespace trainshed
