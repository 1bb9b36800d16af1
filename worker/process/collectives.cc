#include "worker/process/collectives.h"

#include <netinet/in.h>
#include <sys/socket.h>
#include <sys/un.h>
#include <unistd.h>

#include <algorithm>
#include <cstddef>

#include "absl/strings/match.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "re2/re2.h"

namespace trainshed::worker {
namespace {

using Environment = std::map<std::string, std::string>;

// Lightning and init_process_group read the first, and torchrun the second.
constexpr const char* kPortVariables[] = {"MASTER_PORT", "PET_MASTER_PORT"};
// accelerate passes torchrun a port of its own, and only this outranks that.
constexpr char kEndpointVariable[] = "PET_RDZV_ENDPOINT";
// Tells the port that a job was given from one that it chose, should it submit another job.
constexpr char kGivenVariable[] = "TRAINSHED_RENDEZVOUS_PORT";

// Below the launchers' own defaults, and below the ports that Linux gives to outgoing connections.
constexpr int kFirstPort = 20'000;
constexpr int kPorts = 9'000;
constexpr int kTries = 500;

std::string EndpointAt(std::string_view port) { return absl::StrCat("127.0.0.1:", port); }

void DropInheritedPort(Environment& environment) {
  const auto given = environment.extract(kGivenVariable);
  if (!given) return;
  const auto drop = [&](const char* name, const std::string& value) {
    const auto found = environment.find(name);
    if (found != environment.end() && found->second == value) environment.erase(found);
  };
  for (const char* name : kPortVariables) drop(name, given.mapped());
  drop(kEndpointVariable, EndpointAt(given.mapped()));
}

// Processes on other machines would go on looking at the launcher's default port.
bool SpansMachines(const std::string& line, const Environment& environment) {
  static const LazyRE2 kSeveral = {R"(--(?:nnodes|num[-_]machines|num_nodes)[= ](?:[2-9]|1[\d:]))"};
  const auto differs = [&](const char* name, std::initializer_list<std::string_view> alone) {
    const auto found = environment.find(name);
    return found != environment.end() && std::ranges::count(alone, found->second) == 0;
  };
  return (absl::StrContains(line, "--n") && RE2::PartialMatch(line, *kSeveral)) ||
         differs("PET_NNODES", {"1", "1:1"}) || differs("MASTER_ADDR", {"localhost", "127.0.0.1"});
}

bool IsAccelerateWithNoPort(const std::string& line) {
  return (absl::StrContains(line, "accelerate launch") ||
          absl::StrContains(line, "accelerate-launch") ||
          absl::StrContains(line, "accelerate.commands.launch")) &&
         !absl::StrContains(line, "main_process_port") &&
         !absl::StrContains(line, "main-process-port");
}

// The job must be able to bind the port itself, so the claim is a name among the abstract Unix
// sockets. Those are shared by just the processes that share ports, and end with their holder.
Fd Claim(int port) {
  sockaddr_un name{.sun_family = AF_UNIX};
  const size_t length = absl::StrCat("trainshed-port-", port).copy(name.sun_path + 1, 64);
  Fd claim(socket(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0));
  const auto size = static_cast<socklen_t>(offsetof(sockaddr_un, sun_path) + 1 + length);
  if (bind(claim.get(), reinterpret_cast<sockaddr*>(&name), size) != 0) return {};

  sockaddr_in address{.sin_family = AF_INET, .sin_port = htons(static_cast<uint16_t>(port))};
  const Fd trial(socket(AF_INET, SOCK_STREAM | SOCK_CLOEXEC, 0));
  if (bind(trial.get(), reinterpret_cast<sockaddr*>(&address), sizeof address) != 0) return {};
  return claim;
}

std::optional<int> ClaimFreePort(Fd& claim) {
  for (int tries = 0; tries < kTries; ++tries) {
    const int candidate = kFirstPort + (getpid() + tries) % kPorts;
    claim = Claim(candidate);
    if (claim) return candidate;
  }
  return std::nullopt;
}

}  // namespace

std::optional<int> ChoosePort(const Environment& environment, Fd& claim) {
  for (const char* name : kPortVariables) {
    const auto chosen = environment.find(name);
    if (int port = 0; chosen != environment.end() && absl::SimpleAtoi(chosen->second, &port))
      return port;
  }
  return ClaimFreePort(claim);
}

Fd AddRendezvousPort(const std::vector<std::string>& command, Environment& environment) {
  DropInheritedPort(environment);
  const std::string line = absl::StrJoin(command, " ");
  if (SpansMachines(line, environment)) return {};

  std::string port;
  Fd claim;
  for (const char* name : kPortVariables) {
    const auto chosen = environment.find(name);
    if (chosen == environment.end()) continue;
    // A launcher that would have ignored the variable must not fail on it.
    if (int number = 0; !absl::SimpleAtoi(chosen->second, &number)) return {};
    port = chosen->second;
  }
  if (port.empty()) {
    const std::optional<int> free = ClaimFreePort(claim);
    if (!free) return {};
    port = environment[kGivenVariable] = absl::StrCat(*free);
  }
  for (const char* name : kPortVariables) environment.try_emplace(name, port);
  if (IsAccelerateWithNoPort(line)) environment.try_emplace(kEndpointVariable, EndpointAt(port));
  return claim;
}

bool HasCollectives(const std::vector<ProcessInfo>& processes) {
  for (const ProcessInfo& process : processes) {
    const auto threads = ListFolder(absl::StrCat("/proc/", process.id.pid, "/task"));
    for (const std::string& thread : threads.value_or(std::vector<std::string>())) {
      // Such as pt_nccl_watchdg, gloo_tcp_loop and pt_tcpstore_uv.
      const std::string name = ReadProcFile(process.id.pid, absl::StrCat("task/", thread, "/comm"));
      for (const char* part : {"nccl", "gloo", "tcpstore"}) {
        if (absl::StrContainsIgnoreCase(name, part)) return true;
      }
    }
  }
  return false;
}

}  // namespace trainshed::worker
