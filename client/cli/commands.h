// The commands of the CLI. Each returns the status to exit with, or why it failed.
#pragma once

#include <optional>

#include "absl/status/statusor.h"
#include "client/cli/arguments.h"
#include "client/cli/console.h"
#include "client/client.h"

namespace trainshed {

// Trainshed's own failure, as `timeout`, `env` and `docker run` report theirs.
inline constexpr int kExitOwnFailure = 125;

// What one run of the CLI works with.
class Invocation {
 public:
  // `console` must outlive this object.
  Invocation(Arguments arguments, Console* console)
      : arguments_(std::move(arguments)), console_(*console) {}

  const Arguments& arguments() const { return arguments_; }
  Console& console() const { return console_; }

  // Does not connect.
  absl::StatusOr<Reach> FindReach() const;
  // Connects on first use. The client lives as long as this object.
  absl::StatusOr<const Client*> Connect(bool autostart = true);
  // Writes a command's result to standard output, and returns the status for success.
  absl::StatusOr<int> Print(std::string_view text) const;
  // Passes each sentence to Console::Say.
  Notify notify() const;

 private:
  Arguments arguments_;
  Console& console_;
  std::optional<Client> client_;
};

// Where a job's output will be shown. Zero if that is no terminal.
TerminalSize MeasureTerminal();

// Submits a job and follows it to its end. `upload` sends its files and names them in the spec, and
// may be called again. `take_results` says whether it has dealt with them.
absl::StatusOr<int> RunJob(Invocation& invocation, JobRequest request,
                           absl::FunctionRef<absl::Status(JobRequest&)> upload,
                           absl::FunctionRef<absl::StatusOr<bool>(const v1::Job&)> take_results);

// The job that the flags ask for, with its Git checkout; and the upload of its folder, if any.
absl::StatusOr<JobRequest> ReadJobFlags(Invocation& invocation, TerminalSize terminal);
absl::Status UploadIfAsked(Invocation& invocation, JobRequest& request);

// The latest run of each of a group's points, in their order.
absl::StatusOr<std::vector<v1::Job>> ListRuns(const Client& client, std::string_view group,
                                              const std::vector<v1::JobState>& states = {},
                                              std::string_view name = "");

// In group_commands.cc. Those after the first are their commands' parts for a group's ID.
absl::StatusOr<int> SweepCommand(Invocation& invocation);
absl::StatusOr<int> ShowGroup(Invocation& invocation);
absl::StatusOr<int> ListGroup(Invocation& invocation, const std::string& id);
absl::StatusOr<int> WaitForGroup(Invocation& invocation, const std::string& id);

// In file_commands.cc.
absl::StatusOr<int> LsCommand(Invocation& invocation);
absl::StatusOr<int> FetchCommand(Invocation& invocation);

// In reach_commands.cc.
absl::StatusOr<int> ExecCommand(Invocation& invocation);
absl::StatusOr<int> StackCommand(Invocation& invocation);
absl::StatusOr<int> ForwardCommand(Invocation& invocation);

// In fit_command.cc.
absl::StatusOr<int> FitCommand(Invocation& invocation);

// In job_commands.cc.
absl::StatusOr<int> RunCommand(Invocation& invocation);
absl::StatusOr<int> SubmitCommand(Invocation& invocation);
absl::StatusOr<int> ListCommand(Invocation& invocation);
absl::StatusOr<int> StatusCommand(Invocation& invocation);
absl::StatusOr<int> LogsCommand(Invocation& invocation);
absl::StatusOr<int> AttachCommand(Invocation& invocation);
absl::StatusOr<int> WaitCommand(Invocation& invocation);
absl::StatusOr<int> CancelCommand(Invocation& invocation);
absl::StatusOr<int> SuspendCommand(Invocation& invocation, bool suspended);
absl::StatusOr<int> UpdateCommand(Invocation& invocation);
absl::StatusOr<int> RerunCommand(Invocation& invocation);
absl::StatusOr<int> ResumeCommand(Invocation& invocation);
absl::StatusOr<int> RemoveCommand(Invocation& invocation);

// In server_commands.cc.
absl::StatusOr<int> DevicesCommand(Invocation& invocation);
absl::StatusOr<int> DoctorCommand(Invocation& invocation);
absl::StatusOr<int> ServerStartCommand(Invocation& invocation);
absl::StatusOr<int> ServerStopCommand(Invocation& invocation, bool drain);
absl::StatusOr<int> ServerStatusCommand(Invocation& invocation);

// In login_commands.cc.
absl::StatusOr<int> LoginCommand(Invocation& invocation);
absl::StatusOr<int> LogoutCommand(Invocation& invocation);

// In user_commands.cc.
absl::StatusOr<int> UserAddCommand(Invocation& invocation);
absl::StatusOr<int> UserRevokeCommand(Invocation& invocation);
absl::StatusOr<int> UserListCommand(Invocation& invocation);

// In dashboard_command.cc.
absl::StatusOr<int> DashboardCommand(Invocation& invocation);

// In completion_commands.cc.
absl::StatusOr<int> CompletionCommand(Invocation& invocation);
absl::StatusOr<int> CompleteCommand(Invocation& invocation);

// Runs the command that the arguments name.
absl::StatusOr<int> Execute(Invocation& invocation);

}  // namespace trainshed
