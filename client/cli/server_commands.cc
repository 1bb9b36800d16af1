#include <unistd.h>

#include "absl/strings/str_cat.h"
#include "absl/time/clock.h"
#include "base/home.h"
#include "base/process.h"
#include "base/rpc/json.h"
#include "base/status_macros.h"
#include "base/text.h"
#include "client/cli/commands.h"
#include "client/cli/format.h"
#include "client/private_server.h"

namespace trainshed {
namespace {

// Becomes the server program, and so returns only an error.
absl::Status AskServerProgram(const std::string& flag) {
  ASSIGN_OR_RETURN(const Path program, SiblingProgram("trainshed-server"));
  execl(program.c_str(), program.filename().c_str(), flag.c_str(), nullptr);
  return ErrnoError("run", program);
}

// A server that is starting cannot be asked to stop yet, and one that is exiting is not gone yet.
absl::Status AwaitSteadyServer(const Path& home) {
  const absl::Time deadline = MonotonicNow() + absl::Minutes(1);
  while (IsServerAlive(home) && !IsListening(ServerSocket(home)).value_or(true)) {
    if (MonotonicNow() > deadline) {
      return absl::DeadlineExceededError(absl::StrCat(
          "the server is alive but does not listen; see ", Printable(ServerLog(home).native())));
    }
    absl::SleepFor(absl::Milliseconds(10));
  }
  return absl::OkStatus();
}

}  // namespace

absl::StatusOr<int> DevicesCommand(Invocation& invocation) {
  ASSIGN_OR_RETURN(const Client* client, invocation.Connect());
  ASSIGN_OR_RETURN(const std::vector<v1::Device> devices, client->ListDevices());
  return invocation.Print(invocation.arguments().json ? ToJson(devices) : FormatDevices(devices));
}

absl::StatusOr<int> DoctorCommand(Invocation& invocation) {
  ASSIGN_OR_RETURN(const Client* client, invocation.Connect());
  ASSIGN_OR_RETURN(const v1::ServerInfo server, client->GetServer(/*check_logout=*/true));
  ASSIGN_OR_RETURN(const std::vector<v1::Device> devices, client->ListDevices());
  if (server.version() != TRAINSHED_VERSION) {
    invocation.console().Say(absl::StrCat("this client is version " TRAINSHED_VERSION
                                          ", and the server is version ",
                                          server.version()));
  }
  return invocation.Print(absl::StrCat(FormatServer(server, absl::Now()), "\n",
                                       FormatDevices(devices), "\n", FormatProtections(server)));
}

absl::StatusOr<int> ServerStartCommand(Invocation& invocation) {
  const std::vector<std::string>& flags = invocation.arguments().rest;
  for (const std::string& flag : flags) {
    if (flag == "--help" || flag == "-h" || flag == "--version") return AskServerProgram(flag);
  }
  ASSIGN_OR_RETURN(const Endpoint endpoint, ChooseEndpoint(invocation.arguments().server));
  ASSIGN_OR_RETURN(const Path home, FindHome());
  ASSIGN_OR_RETURN(
      const ServerStart start,
      StartServer(home, flags.empty() ? std::vector<std::string>{"--saved-settings"} : flags));
  if (!start.started && !flags.empty()) {
    return absl::FailedPreconditionError(
        "a server is already running, so these flags were not applied; run 'trainshed server "
        "stop' first (running jobs go on)");
  }
  Console& console = invocation.console();
  console.Say(start.output);
  console.Say(absl::StrCat(start.started ? "started a server" : "a server is already running",
                           " at ", Printable(ServerSocket(home).native())));
  if (endpoint.socket.lexically_normal() != ServerSocket(home).lexically_normal()) {
    console.Say(absl::StrCat("other commands will not use it while they are pointed at ",
                             AddressOf(endpoint)));
  }
  return 0;
}

absl::StatusOr<int> ServerStopCommand(Invocation& invocation, bool drain) {
  Console& console = invocation.console();
  ASSIGN_OR_RETURN(const Endpoint endpoint, ChooseEndpoint(invocation.arguments().server));
  if (endpoint.private_home) RETURN_IF_ERROR(AwaitSteadyServer(*endpoint.private_home));
  const absl::StatusOr<const Client*> client = invocation.Connect(/*autostart=*/false);
  // A server on a network that cannot be reached may well be running.
  if (absl::IsUnavailable(client.status()) && !endpoint.network) {
    console.Say(client.status().message());
    return 0;
  }
  RETURN_IF_ERROR(client.status());
  absl::StatusOr<v1::ServerInfo> server = (*client)->GetServer();
  const bool may_stop = server.ok() && server->admin();
  if (may_stop && endpoint.network) console.Say("stopping the server at " + AddressOf(endpoint));
  if (may_stop && server->running_jobs() > 0) {
    const std::string running = Count(server->running_jobs(), "running job");
    console.Say(drain
                    ? absl::StrCat("waiting for ", running, " to end; Ctrl-C lets jobs start again")
                    : absl::StrCat("leaving ", running, " for the next server to adopt"));
  }
  const absl::Status stop = server.ok() ? (*client)->StopServer(*server, drain) : server.status();
  if (absl::IsUnavailable(stop) && !endpoint.network &&
      !IsListening(endpoint.socket).value_or(true)) {
    // Someone else has stopped it meanwhile.
    if (endpoint.private_home) RETURN_IF_ERROR(AwaitSteadyServer(*endpoint.private_home));
    return 0;
  }
  RETURN_IF_ERROR(stop);
  return 0;
}

absl::StatusOr<int> ServerStatusCommand(Invocation& invocation) {
  ASSIGN_OR_RETURN(const Client* client, invocation.Connect(/*autostart=*/false));
  ASSIGN_OR_RETURN(const v1::ServerInfo server, client->GetServer());
  return invocation.Print(invocation.arguments().json ? ToJson(server)
                                                      : FormatServer(server, absl::Now()));
}

}  // namespace trainshed
