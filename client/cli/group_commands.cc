#include <algorithm>
#include <limits>

#include "absl/strings/str_cat.h"
#include "absl/strings/strip.h"
#include "absl/time/clock.h"
#include "base/rpc/json.h"
#include "base/status_macros.h"
#include "base/text.h"
#include "base/text_file.h"
#include "client/cli/commands.h"
#include "client/cli/format.h"
#include "client/job_state.h"
#include "client/transfer.h"

namespace trainshed {
namespace {

absl::Status AddPointsFile(const std::string& name, v1::Sweep& sweep) {
  ASSIGN_OR_RETURN(const Path path, AbsolutePath(name));
  if (std::error_code error;
      std::filesystem::file_size(path, error) > static_cast<uintmax_t>(kMaxRequestSize) && !error) {
    return absl::InvalidArgumentError(
        absl::StrCat(Printable(name), " is larger than ", FormatSize(kMaxRequestSize)));
  }
  sweep.set_file_name(EscapeStrayBytes(name));
  ASSIGN_OR_RETURN(*sweep.mutable_file(), ReadFile(path));
  return absl::OkStatus();
}

}  // namespace

absl::StatusOr<std::vector<v1::Job>> ListRuns(const Client& client, std::string_view group,
                                              const std::vector<v1::JobState>& states,
                                              std::string_view name) {
  ASSIGN_OR_RETURN(std::vector<v1::Job> runs,
                   client.List(std::numeric_limits<int>::max(), states, name, group));
  std::ranges::sort(runs, {}, [](const v1::Job& run) { return run.spec().run().point(); });
  return runs;
}

absl::StatusOr<int> SweepCommand(Invocation& invocation) {
  const Arguments& arguments = invocation.arguments();
  if (arguments.points_files.size() > 1) {
    return absl::InvalidArgumentError(
        "--from takes one file; join them, or submit a sweep for each");
  }
  v1::SubmitSweepRequest request;
  v1::Sweep& sweep = *request.mutable_sweep();
  sweep.mutable_typed_grid()->Assign(arguments.grid.begin(), arguments.grid.end());
  sweep.set_max_parallel(arguments.max_parallel);
  for (const std::string& name : arguments.points_files)
    RETURN_IF_ERROR(AddPointsFile(name, sweep));
  ASSIGN_OR_RETURN(JobRequest job, ReadJobFlags(invocation, {}));
  request.set_idempotency_key(EscapeStrayBytes(job.idempotency_key));
  ASSIGN_OR_RETURN(const Client* client, invocation.Connect());
  const auto upload_and_submit = [&]() -> absl::StatusOr<v1::Group> {
    RETURN_IF_ERROR(UploadIfAsked(invocation, job));
    *request.mutable_spec() = job.spec;
    return client->Sweep(request);
  };
  ASSIGN_OR_RETURN(const v1::Group group, ResendIfDropped(upload_and_submit, invocation.notify()));
  return invocation.Print(group.id() + "\n");
}

absl::StatusOr<int> ShowGroup(Invocation& invocation) {
  const Arguments& arguments = invocation.arguments();
  ASSIGN_OR_RETURN(const Client* client, invocation.Connect());
  ASSIGN_OR_RETURN(const v1::Group group, client->GetGroup(arguments.id));
  if (arguments.json) return invocation.Print(ToJson(group));
  ASSIGN_OR_RETURN(const std::vector<v1::Job> runs,
                   ListRuns(*client, group.id(), {v1::JOB_STATE_FAILED}));
  return invocation.Print(FormatGroup(group, runs, absl::Now(), absl::LocalTimeZone()));
}

absl::StatusOr<int> ListGroup(Invocation& invocation, const std::string& id) {
  const Arguments& arguments = invocation.arguments();
  ASSIGN_OR_RETURN(const Client* client, invocation.Connect());
  ASSIGN_OR_RETURN(const v1::Group group, client->GetGroup(id));
  ASSIGN_OR_RETURN(std::vector<v1::Job> runs,
                   ListRuns(*client, group.id(), arguments.states, arguments.name));
  if (!arguments.sort.empty()) RETURN_IF_ERROR(SortByMetric(arguments.sort, runs));
  if (arguments.json) return invocation.Print(ToJson(runs));
  return invocation.Print(
      FormatRuns(group, runs, absl::Now(), absl::StripPrefix(arguments.sort, "-")));
}

absl::StatusOr<int> WaitForGroup(Invocation& invocation, const std::string& id) {
  ASSIGN_OR_RETURN(const Client* client, invocation.Connect());
  ASSIGN_OR_RETURN(const v1::Group group, client->WaitGroup(id));
  if (group.state() == v1::JOB_STATE_SUCCEEDED) return 0;
  invocation.console().Say(absl::StrCat(group.id(), ": ", Printable(group.summary(), KiB(4))));
  ASSIGN_OR_RETURN(const std::vector<v1::Job> runs, ListRuns(*client, id, {group.state()}));
  // Someone may have resumed them since.
  return runs.empty() ? 1 : ExitStatusOf(runs.front());
}

}  // namespace trainshed
