#include <algorithm>

#include "absl/strings/str_cat.h"
#include "base/status_macros.h"
#include "base/text.h"
#include "base/text_file.h"
#include "client/cli/commands.h"
#include "client/cli/table.h"
#include "client/fetch.h"
#include "client/job_state.h"

namespace trainshed {
namespace {

constexpr size_t kEditsNamed = 10;

std::string_view WhyNothing(const Arguments& arguments, const v1::Job& job) {
  if (arguments.checkpoints) return " has no checkpoints";
  if (arguments.attempt != 0) return " has nothing from that attempt, or has it in place";
  if (!HasEnded(job) && !job.spec().has_workdir()) return " has no results yet";
  if (!HasEnded(job))
    return " has no results yet; in place, those are what it writes to TRAINSHED_OUTPUT_DIR";
  return " has no stored results; a job that runs in place has only what it writes to "
         "TRAINSHED_OUTPUT_DIR";
}

v1::ListFilesRequest FilesAskedFor(const Arguments& arguments) {
  v1::ListFilesRequest request;
  request.set_id(EscapeStrayBytes(arguments.id));
  request.set_attempt(arguments.attempt);
  request.set_checkpoints(arguments.checkpoints);
  request.set_now(true);
  request.mutable_only()->Assign(arguments.only.begin(), arguments.only.end());
  return request;
}

void TellOfGaps(const Fetched& fetched, Console& console) {
  for (const std::string& line : fetched.missing) console.Say("left behind: " + Printable(line));
  for (size_t index = 0; index < std::min(fetched.edited.size(), kEditsNamed); ++index) {
    console.Say("not replaced, as it was edited since the submit: " +
                Printable(fetched.edited[index]));
  }
  if (!fetched.edited.empty()) {
    console.Say(absl::StrCat("to get ", Count(std::ssize(fetched.edited), "such file"),
                             ", fetch into another folder, or use --overwrite"));
  }
}

// Each run's files go in a folder that has the run's ID for its name.
absl::StatusOr<int> FetchGroup(Invocation& invocation, const Client& client, const Path& folder) {
  const Arguments& arguments = invocation.arguments();
  RETURN_IF_ERROR(client.GetGroup(arguments.id).status());
  ASSIGN_OR_RETURN(const std::vector<v1::Job> runs, ListRuns(client, arguments.id));
  Fetched all;
  int64_t with_files = 0;
  for (const v1::Job& run : runs) {
    if (run.attempts_size() < std::max(1, arguments.attempt)) continue;
    v1::ListFilesRequest request = FilesAskedFor(arguments);
    request.set_id(run.id());
    const absl::StatusOr<Fetched> one =
        Fetch(client, run, request, folder / run.id(), arguments.overwrite);
    if (absl::IsUnavailable(one.status())) return one.status();
    // A pattern need not match in every run.
    if (absl::IsNotFound(one.status()) && !arguments.only.empty()) continue;
    const Fetched fetched = one.value_or(Fetched{.missing = {std::string(one.status().message())}});
    with_files += fetched.file_count > 0 ? 1 : 0;
    all.file_count += fetched.file_count;
    all.size += fetched.size;
    for (const std::string& path : fetched.edited) all.edited.push_back(run.id() + "/" + path);
    for (const std::string& line : fetched.missing) {
      all.missing.push_back(absl::StrCat("job ", run.id(), ": ", line));
    }
  }
  invocation.console().Say(
      with_files == 0
          ? absl::StrCat("no run of ", arguments.id,
                         " has such files; in place, a job's results are ",
                         "what it writes to TRAINSHED_OUTPUT_DIR")
          : absl::StrCat("fetched ", Count(all.file_count, "file"), " (", FormatSize(all.size),
                         ") of ", Count(with_files, "run"), " into ", Printable(folder.native()),
                         std::ranges::all_of(runs, HasEnded) ? "" : "; more may follow"));
  TellOfGaps(all, invocation.console());
  const bool found = with_files > 0 || (arguments.only.empty() && !arguments.checkpoints);
  return found && all.edited.empty() && all.missing.empty() ? 0 : kExitOwnFailure;
}

}  // namespace

absl::StatusOr<int> LsCommand(Invocation& invocation) {
  const Arguments& arguments = invocation.arguments();
  ASSIGN_OR_RETURN(const Client* client, invocation.Connect());
  ASSIGN_OR_RETURN(const v1::Job job, client->Get(arguments.id));
  ASSIGN_OR_RETURN(const v1::ListFilesResponse listing,
                   client->Files().List(FilesAskedFor(arguments)));
  for (const std::string& line : listing.missing())
    invocation.console().Say("cannot be fetched: " + Printable(line));
  if (listing.files().empty())
    invocation.console().Say(absl::StrCat("job ", job.id(), WhyNothing(arguments, job)));
  Table table;
  for (const v1::JobFile& file : listing.files()) {
    const v1::ManifestEntry& entry = file.entry();
    const absl::Time written = absl::FromUnixNanos(entry.modify_time_ns());
    table.Add({entry.has_digest() ? FormatSize(entry.size_bytes()) : "-",
               entry.modify_time_ns() == 0
                   ? "-"
                   : absl::FormatTime("%Y-%m-%d %H:%M:%S", written, absl::LocalTimeZone()),
               absl::StrCat(entry.path(), entry.has_directory() ? "/" : "",
                            entry.has_link_target() ? " -> " + entry.link_target() : "",
                            file.being_written() ? "  (being written)" : "")});
  }
  return invocation.Print(table.Format());
}

absl::StatusOr<int> FetchCommand(Invocation& invocation) {
  const Arguments& arguments = invocation.arguments();
  Console& console = invocation.console();
  ASSIGN_OR_RETURN(const Client* client, invocation.Connect());
  const Path folder = arguments.folder.empty() ? "trainshed-" + arguments.id : arguments.folder;
  if (IsGroupId(arguments.id)) return FetchGroup(invocation, *client, folder);
  ASSIGN_OR_RETURN(const v1::Job job, client->Get(arguments.id));
  const bool wants_results = arguments.attempt == 0 && !arguments.checkpoints;
  ASSIGN_OR_RETURN(const Fetched fetched,
                   Fetch(*client, job, FilesAskedFor(arguments), folder, arguments.overwrite));
  const bool whole = fetched.edited.empty() && fetched.missing.empty();
  if (fetched.file_count == 0 && whole) {
    console.Say(absl::StrCat("job ", job.id(), WhyNothing(arguments, job)));
    return wants_results && HasEnded(job) ? 0 : kExitOwnFailure;
  }
  console.Say(absl::StrCat("fetched ", Count(fetched.file_count, "file"), " (",
                           FormatSize(fetched.size), ") into ", Printable(folder.native()),
                           HasEnded(job) || arguments.attempt != 0
                               ? ""
                               : "; the job has not ended, so more may follow"));
  if (const std::vector<std::string>& logs = fetched.growing; !logs.empty()) {
    console.Say(
        absl::StrCat("logs are copied as far as they go: ", Printable(logs.front()),
                     logs.size() == 1 ? "" : absl::StrCat(" and ", logs.size() - 1, " more")));
  }
  TellOfGaps(fetched, console);
  return whole ? 0 : kExitOwnFailure;
}

}  // namespace trainshed
