#include "server/machine/login_session.h"

#include <unistd.h>

#include <cstdlib>

#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "base/home.h"
#include "base/process.h"
#include "base/spawn.h"
#include "server/executor/executor.h"

namespace trainshed::server {
namespace {

// logind leaves the shared memory of system accounts alone.
constexpr uid_t kFirstOrdinaryUser = 1000;

// What the command prints. Empty if it is not installed, or fails.
std::string Ask(std::vector<std::string> command) {
  command.insert(command.begin(), {"timeout", "5"});
  return OutputOf(std::move(command)).value_or("");
}

bool Says(const std::string& answer, std::string_view property) {
  return absl::StrContains(answer, absl::StrCat(property, "=yes"));
}

// With no session named, it shows logind's own settings.
std::string AskLogind() { return Ask({"loginctl", "show-session"}); }

bool Lingers() { return Says(Ask({"loginctl", "show-user", absl::StrCat(getuid())}), "Linger"); }

bool IsInLoginSession() {
  const std::string groups = ReadProcFile(getpid(), "cgroup");
  return absl::StrContains(groups, "/session-") || std::getenv("XDG_SESSION_ID") != nullptr;
}

}  // namespace

void LeaveLoginSession(const std::vector<std::string>& arguments) {
  // A desktop's terminal is in no session, but below the user's manager, which a logout stops.
  const bool under_manager = absl::StrContains(ReadProcFile(getpid(), "cgroup"), "/user@");
  if (!IsInLoginSession() && !under_manager) return;
  if (std::getenv("TRAINSHED_LEFT_SESSION") != nullptr) return;
  if (!under_manager && !Says(AskLogind(), "KillUserProcesses")) return;
  Ask({"loginctl", "--no-ask-password", "enable-linger"});
  std::vector<std::string> command = {
      "systemd-run", "--user", "--scope", "--quiet", "--collect", "--description=Trainshed", "--"};
  std::vector<std::string> trial = command;
  trial.insert(trial.end(), {"echo", "works"});
  const absl::StatusOr<Path> program = SiblingProgram("trainshed-server");
  if (!program.ok() || Ask(std::move(trial)).empty()) return;
  command.push_back(*program);
  command.insert(command.end(), arguments.begin(), arguments.end());
  setenv("TRAINSHED_LEFT_SESSION", "1", 1);
  unsetenv("XDG_SESSION_ID");
  execvp(command[0].c_str(), NullTerminated(command).data());
}

std::vector<v1::Protection> LogoutProtections() {
  const bool in_session = IsInLoginSession();
  const bool under_manager = absl::StrContains(ReadProcFile(getpid(), "cgroup"), "/user@") ||
                             std::getenv("TRAINSHED_LEFT_SESSION") != nullptr;
  const std::string logind = AskLogind();
  const bool lingers = !logind.empty() && Lingers();
  const bool is_killed = under_manager ? !lingers : in_session && Says(logind, "KillUserProcesses");
  const bool loses_memory = Says(logind, "RemoveIPC") && !lingers && getuid() >= kFirstOrdinaryUser;
  return {
      Protect(
          "logout", !is_killed,
          !is_killed ? "a logout ends neither the server nor its jobs"
          : under_manager
              ? "the server and its jobs end with your last login; run `loginctl enable-linger`"
              : "logind kills this login's processes at its end (KillUserProcesses); run `loginctl "
                "enable-linger`, then stop the server and start it again"),
      Protect("shared memory", !loses_memory,
              loses_memory ? "logind empties your part of /dev/shm at your last logout "
                             "(RemoveIPC), which breaks "
                             "data loaders; run `loginctl enable-linger`"
                           : "a logout leaves the jobs' files in /dev/shm alone")};
}

}  // namespace trainshed::server
