#include "absl/strings/str_cat.h"
#include "base/status_macros.h"
#include "base/text.h"
#include "client/cli/commands.h"
#include "client/fetch.h"
#include "client/job_state.h"

namespace trainshed {
namespace {

constexpr size_t kEditsNamed = 10;

std::string_view WhyNothing(const Arguments& arguments) {
  if (arguments.checkpoints) return " has no checkpoints";
  if (arguments.attempt != 0) return " has nothing from that attempt, or has it in place";
  return " has no stored results; a job that runs in place has only what it writes to "
         "TRAINSHED_OUTPUT_DIR";
}

}  // namespace

absl::StatusOr<int> FetchCommand(Invocation& invocation) {
  const Arguments& arguments = invocation.arguments();
  Console& console = invocation.console();
  ASSIGN_OR_RETURN(const Client* client, invocation.Connect());
  ASSIGN_OR_RETURN(const v1::Job job, client->Get(arguments.id));
  const bool wants_results = arguments.attempt == 0 && !arguments.checkpoints;
  if (wants_results && !job.has_results() && !HasEnded(job)) {
    return absl::FailedPreconditionError(absl::StrCat(
        "job ", job.id(), " has no results yet; they are stored when an attempt ends"));
  }
  const Path folder = arguments.folder.empty() ? "trainshed-" + arguments.id : arguments.folder;
  v1::ListFilesRequest request;
  request.set_attempt(arguments.attempt);
  request.set_checkpoints(arguments.checkpoints);
  ASSIGN_OR_RETURN(const Fetched fetched,
                   Fetch(*client, job, request, folder, arguments.overwrite));
  const bool whole = fetched.edited.empty() && fetched.missing.empty();
  if (fetched.file_count == 0 && whole) {
    console.Say(absl::StrCat("job ", job.id(), WhyNothing(arguments)));
    return wants_results ? 0 : kExitOwnFailure;
  }
  console.Say(absl::StrCat("fetched ", Count(fetched.file_count, "file"), " (",
                           FormatSize(fetched.size), ") into ", Printable(folder.native()),
                           HasEnded(job) || arguments.attempt != 0
                               ? ""
                               : "; the job has not ended, so more may follow"));
  for (const std::string& line : fetched.missing) console.Say("left behind: " + Printable(line));
  for (size_t index = 0; index < std::min(fetched.edited.size(), kEditsNamed); ++index) {
    console.Say("not replaced, as it was edited since the submit: " +
                Printable(fetched.edited[index]));
  }
  if (!fetched.edited.empty()) {
    console.Say(absl::StrCat("to get ", Count(std::ssize(fetched.edited), "such file"),
                             ", fetch into another folder, or use --overwrite"));
  }
  return whole ? 0 : kExitOwnFailure;
}

}  // namespace trainshed
