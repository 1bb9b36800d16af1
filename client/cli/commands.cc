#include "client/cli/commands.h"

#include "base/status_macros.h"

namespace trainshed {

absl::StatusOr<Reach> Invocation::FindReach() const {
  ASSIGN_OR_RETURN(const Endpoint endpoint, ChooseEndpoint(arguments_.server));
  return endpoint.network ? Reach::kNetwork : Reach::kSocket;
}

absl::StatusOr<const Client*> Invocation::Connect(bool autostart) {
  if (!client_) {
    ASSIGN_OR_RETURN(Endpoint endpoint, ChooseEndpoint(arguments_.server));
    ASSIGN_OR_RETURN(client_, Client::Connect(std::move(endpoint),
                                              {.autostart = autostart, .notify = notify()}));
  }
  return &*client_;
}

absl::StatusOr<int> Invocation::Print(std::string_view text) const {
  RETURN_IF_ERROR(console_.WriteOut(text));
  return 0;
}

Notify Invocation::notify() const {
  return [console = &console_](std::string_view sentence) { console->Say(sentence); };
}

absl::StatusOr<int> Execute(Invocation& invocation) {
  switch (invocation.arguments().command) {
    case Command::kPrint:
      return invocation.Print(invocation.arguments().text);
    case Command::kRun:
      return RunCommand(invocation);
    case Command::kSubmit:
      return SubmitCommand(invocation);
    case Command::kSweep:
      return SweepCommand(invocation);
    case Command::kFit:
      return FitCommand(invocation);
    case Command::kList:
      return ListCommand(invocation);
    case Command::kStatus:
      return StatusCommand(invocation);
    case Command::kLogs:
      return LogsCommand(invocation);
    case Command::kWait:
      return WaitCommand(invocation);
    case Command::kCancel:
      return CancelCommand(invocation);
    case Command::kSuspend:
      return SuspendCommand(invocation, /*suspended=*/true);
    case Command::kContinue:
      return SuspendCommand(invocation, /*suspended=*/false);
    case Command::kUpdate:
      return UpdateCommand(invocation);
    case Command::kRerun:
      return RerunCommand(invocation);
    case Command::kResume:
      return ResumeCommand(invocation);
    case Command::kRemove:
      return RemoveCommand(invocation);
    case Command::kFetch:
      return FetchCommand(invocation);
    case Command::kLs:
      return LsCommand(invocation);
    case Command::kExec:
      return ExecCommand(invocation);
    case Command::kAttach:
      return AttachCommand(invocation);
    case Command::kForward:
      return ForwardCommand(invocation);
    case Command::kStack:
      return StackCommand(invocation);
    case Command::kDevices:
      return DevicesCommand(invocation);
    case Command::kDoctor:
      return DoctorCommand(invocation);
    case Command::kServerStart:
      return ServerStartCommand(invocation);
    case Command::kServerStop:
      return ServerStopCommand(invocation, /*drain=*/false);
    case Command::kServerDrain:
      return ServerStopCommand(invocation, /*drain=*/true);
    case Command::kServerStatus:
      return ServerStatusCommand(invocation);
    case Command::kLogin:
      return LoginCommand(invocation);
    case Command::kLogout:
      return LogoutCommand(invocation);
    case Command::kUserAdd:
      return UserAddCommand(invocation);
    case Command::kUserRevoke:
      return UserRevokeCommand(invocation);
    case Command::kUserList:
      return UserListCommand(invocation);
    case Command::kDashboard:
      return DashboardCommand(invocation);
    case Command::kCompletion:
      return CompletionCommand(invocation);
    case Command::kComplete:
      return CompleteCommand(invocation);
  }
  return absl::InternalError("unknown command");
}

}  // namespace trainshed
