// The commands that reach into a running job.
#include <netinet/in.h>
#include <netinet/tcp.h>
#include <sys/socket.h>
#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <csignal>
#include <cstdlib>
#include <optional>
#include <thread>

#include "absl/strings/numbers.h"
#include "absl/strings/str_cat.h"
#include "absl/time/clock.h"
#include "base/process.h"
#include "base/rpc/host_port.h"
#include "base/rpc/ranks.h"
#include "base/status_macros.h"
#include "base/text.h"
#include "base/text_file.h"
#include "client/cli/commands.h"
#include "client/cli/narrator.h"
#include "client/cli/raw_terminal.h"
#include "client/cli/session.h"
#include "client/job_state.h"

namespace trainshed {
namespace {

// After a retry, the job's server takes a while to listen again.
constexpr absl::Duration kTimeToListen = absl::Seconds(10);
constexpr absl::Duration kConnectAgainAfter = absl::Milliseconds(200);

// Fails for a job that has ended, and says what one that is not running yet waits for.
absl::StatusOr<const Client*> ConnectToLiveJob(Invocation& invocation) {
  ASSIGN_OR_RETURN(const Client* client, invocation.Connect());
  ASSIGN_OR_RETURN(const v1::Job job, client->Get(invocation.arguments().id));
  if (HasEnded(job))
    return absl::FailedPreconditionError(absl::StrCat("job ", job.id(), " has ended"));
  RETURN_IF_ERROR(CheckRank(job, invocation.arguments().rank.value_or(0)));
  if (!job.wait_reason().empty())
    invocation.console().Say(absl::StrCat("job ", job.id(), ": ", job.wait_reason()));
  return client;
}

absl::Status ExplainBreak(const absl::Status& status, const std::string& job) {
  if (absl::IsAborted(status))
    return absl::AbortedError(absl::StrCat("the attempt of job ", job, " has ended"));
  return IsTransient(status) ? absl::UnavailableError(absl::StrCat("lost the connection to job ",
                                                                   job, ", which goes on"))
                             : status;
}

absl::StatusOr<std::string> AskForStacks(const Client& client, const std::string& job, int rank) {
  v1::ChannelTarget target;
  target.set_stacks(true);
  target.set_rank(rank);
  const std::unique_ptr<JobChannel> channel = client.NewChannel();
  RETURN_IF_ERROR(ExplainBreak(channel->Open(job, target), job));
  std::string text;
  for (v1::OpenChannelResponse message; channel->Receive(message);) text += message.data();
  RETURN_IF_ERROR(ExplainBreak(channel->Finish(), job));
  return text;
}

struct Ports {
  std::optional<int> local;
  int remote = 0;
};

absl::StatusOr<Ports> ParsePorts(std::string_view text) {
  constexpr int kLastPort = 65535;
  const size_t colon = text.find(':');
  Ports ports;
  const bool valid = absl::SimpleAtoi(text.substr(colon + 1), &ports.remote) && ports.remote > 0 &&
                     ports.remote <= kLastPort &&
                     (colon == std::string_view::npos ||
                      (absl::SimpleAtoi(text.substr(0, colon), &ports.local.emplace()) &&
                       ports.local >= 0 && ports.local <= kLastPort));
  if (valid) return ports;
  return absl::InvalidArgumentError(
      absl::StrCat("'", Printable(text), "' is not PORT or LOCAL:PORT, such as 6006 or 8080:6006"));
}

// With 0 the system chooses. `port` becomes the one that it listens on.
absl::StatusOr<Fd> ListenOnLoopback(int& port) {
  sockaddr_in address{.sin_family = AF_INET,
                      .sin_port = htons(static_cast<uint16_t>(port)),
                      .sin_addr = {htonl(INADDR_LOOPBACK)}};
  socklen_t size = sizeof address;
  auto* const generic = reinterpret_cast<sockaddr*>(&address);
  Fd listener(socket(AF_INET, SOCK_STREAM | SOCK_CLOEXEC, 0));
  const int on = 1;
  setsockopt(listener.get(), SOL_SOCKET, SO_REUSEADDR, &on, sizeof on);
  // Its connections inherit this.
  setsockopt(listener.get(), IPPROTO_TCP, TCP_NODELAY, &on, sizeof on);
  if (bind(listener.get(), generic, size) != 0 || listen(listener.get(), SOMAXCONN) != 0 ||
      getsockname(listener.get(), generic, &size) != 0) {
    return ErrnoError(absl::StrCat("listen on port ", port));
  }
  port = ntohs(address.sin_port);
  return listener;
}

// Carries local connections to a port of the job, each on threads of its own.
class Forwarder {
 public:
  Forwarder(const Client* client, std::string job, int rank, int port, Console* console)
      : client_(*client), job_(std::move(job)), console_(*console) {
    target_.set_rank(rank);
    target_.set_port(port);
  }

  [[noreturn]] void Serve(const Fd& listener) {
    while (true) {
      Fd connection(accept4(listener.get(), nullptr, nullptr, SOCK_CLOEXEC));
      if (connection) {
        std::thread([this, own = std::move(connection)] { Carry(own); }).detach();
      } else {
        absl::SleepFor(kConnectAgainAfter);  // There may be no descriptor to spare.
      }
    }
  }

 private:
  // Null if the job cannot be reached.
  std::unique_ptr<JobChannel> Reach() {
    for (absl::Time deadline = absl::InfiniteFuture(); MonotonicNow() < deadline;
         absl::SleepFor(kConnectAgainAfter)) {
      std::unique_ptr<JobChannel> channel = client_.NewChannel();
      const absl::Status status = channel->Open(job_, target_);
      const bool is_refused = absl::IsFailedPrecondition(status);
      if (!failing_.exchange(is_refused) && is_refused) console_.Say(status.message());
      if (status.ok()) return channel;
      // The wait for the next attempt does not count.
      deadline = absl::IsAborted(status) ? absl::InfiniteFuture()
                                         : std::min(deadline, MonotonicNow() + kTimeToListen);
    }
    return nullptr;
  }

  void Carry(const Fd& connection) {
    const std::unique_ptr<JobChannel> channel = Reach();
    if (channel == nullptr) return;
    std::thread to_job([&] {
      std::string buffer(KiB(256), '\0');
      ssize_t size = 0;
      while ((size = TEMP_FAILURE_RETRY(read(connection.get(), buffer.data(), buffer.size()))) >
             0) {
        if (!channel->Send(std::string_view(buffer.data(), size))) return;
      }
      size == 0 ? channel->CloseSending() : channel->Cancel();
    });
    for (v1::OpenChannelResponse message; channel->Receive(message);) {
      if (!WriteAll(connection.get(), message.data()).ok()) channel->Cancel();
    }
    shutdown(connection.get(), SHUT_RD);
    to_job.join();
    // A reset, so that what was cut short is not taken for whole.
    if (const linger at_once{.l_onoff = 1}; !channel->Finish().ok())
      setsockopt(connection.get(), SOL_SOCKET, SO_LINGER, &at_once, sizeof at_once);
  }

  const Client& client_;
  const std::string job_;
  Console& console_;
  v1::ChannelTarget target_;
  // The last try failed, and that has been said.
  std::atomic<bool> failing_ = false;
};

}  // namespace

absl::StatusOr<int> ExecCommand(Invocation& invocation) {
  const Arguments& arguments = invocation.arguments();
  v1::ChannelTarget target;
  target.set_rank(arguments.rank.value_or(0));
  v1::Exec& exec = *target.mutable_exec();
  exec.mutable_command()->Assign(arguments.rest.begin(), arguments.rest.end());
  if (arguments.terminal || (arguments.rest.empty() && isatty(STDIN_FILENO) == 1)) {
    ASSIGN_OR_RETURN(*exec.mutable_terminal(), SizeOfOwnTerminal());
    if (const char* type = std::getenv("TERM")) exec.set_terminal_type(EscapeStrayBytes(type));
  } else {
    exec.set_piped_input(arguments.interactive || OwnInput::IsPiped());
  }
  ASSIGN_OR_RETURN(const Client* client, ConnectToLiveJob(invocation));
  const std::unique_ptr<JobChannel> channel = client->NewChannel();
  RETURN_IF_ERROR(ExplainBreak(channel->Open(arguments.id, target), arguments.id));
  OwnInput input;
  const SessionEnd end = RunSession(*channel, exec.has_terminal(), input, invocation.console());
  if (end.detached) return 128 + SIGHUP;
  if (end.exit_status == 128 + SIGKILL) {
    invocation.console().Say(
        "the command was killed, as happens when the attempt ends or needs its memory");
  }
  if (end.exit_status && !invocation.console().reader_gone()) return *end.exit_status;
  return ExplainBreak(end.status.ok() ? absl::AbortedError("") : end.status, arguments.id);
}

absl::StatusOr<int> StackCommand(Invocation& invocation) {
  const std::string& id = invocation.arguments().id;
  ASSIGN_OR_RETURN(const Client* client, ConnectToLiveJob(invocation));
  const std::optional<int> only = invocation.arguments().rank;
  ASSIGN_OR_RETURN(const v1::Job job, client->Get(id));
  if (only || job.spec().nodes() <= 1) {
    ASSIGN_OR_RETURN(const std::string text, AskForStacks(*client, id, only.value_or(0)));
    return invocation.Print(text);
  }
  for (int rank = 0; rank < job.spec().nodes(); ++rank) {
    const absl::StatusOr<std::string> text = AskForStacks(*client, id, rank);
    // One rank may have ended, or have no Python, and the others are still of interest.
    if (!absl::IsFailedPrecondition(text.status())) RETURN_IF_ERROR(text.status());
    RETURN_IF_ERROR(
        invocation
            .Print(absl::StrCat(rank == 0 ? "" : "\n", "Node rank ", rank, ":\n",
                                text.value_or(absl::StrCat(text.status().message(), "\n"))))
            .status());
  }
  return 0;
}

absl::StatusOr<int> ForwardCommand(Invocation& invocation) {
  const Arguments& arguments = invocation.arguments();
  Console& console = invocation.console();
  ASSIGN_OR_RETURN(const Ports ports, ParsePorts(arguments.ports));
  ASSIGN_OR_RETURN(const Client* client, ConnectToLiveJob(invocation));
  // On the job's own machine, the same number would be the very port that the job wants.
  const std::optional<NetworkAddress>& server = client->endpoint().network;
  const bool is_far = server && !ParseHostPort(server->address).value_or(HostPort()).IsLoopback();
  int local = ports.local.value_or(is_far ? ports.remote : 0);
  absl::StatusOr<Fd> listener = ListenOnLoopback(local);
  if (!listener.ok() && !ports.local) listener = ListenOnLoopback(local = 0);
  RETURN_IF_ERROR(listener.status());
  console.Say(absl::StrCat("http://127.0.0.1:", local, " leads to port ", ports.remote, " of job ",
                           arguments.id, "; Ctrl-C ends that"));
  RETURN_IF_ERROR(invocation.Print(absl::StrCat("127.0.0.1:", local, "\n")).status());

  // The threads end with the process.
  std::thread([client, &arguments, &console, port = ports.remote, own = *std::move(listener)] {
    Forwarder(client, arguments.id, arguments.rank.value_or(0), port, &console).Serve(own);
  }).detach();
  ASSIGN_OR_RETURN(const v1::Job job, client->Wait(arguments.id));
  console.Say(DescribeEnding(job));
  return 0;
}

}  // namespace trainshed
