#include "worker/gpu/parker.h"

#include <fcntl.h>
#include <linux/capability.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <csignal>
#include <utility>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_split.h"
#include "base/home.h"
#include "base/park_protocol.h"
#include "base/spawn.h"
#include "base/status_macros.h"
#include "base/text.h"
#include "worker/process/launch.h"

namespace trainshed::worker {
namespace {

absl::StatusOr<Launched> LaunchParkHelper(std::vector<std::string> arguments) {
  ASSIGN_OR_RETURN(const Path program, SiblingProgram(park::kProgram));
  Invocation invocation{.command = std::move(arguments)};
  invocation.command.insert(invocation.command.begin(), program);
  // The server's, and not the job's, which could make it load anything.
  for (const std::string& variable : OwnEnvironment()) {
    invocation.environment.insert(
        std::pair<std::string, std::string>(absl::StrSplit(variable, absl::MaxSplits('=', 1))));
  }
  // A worker that acts as the job's account can still be root, as the server's trial was. In a
  // container root may not trace other users' processes, and only the job's account can.
  std::optional<Account> account;
  if (getuid() != geteuid()) {
    account = (Capabilities() & 1U << CAP_SYS_PTRACE) != 0
                  ? Account{.name = "root"}
                  : Account{.uid = geteuid(), .gid = getegid(), .groups = OwnGroups()};
  }
  return Launch(invocation, {.workdir = "/", .account = account});
}

}  // namespace

void Parker::Move(int gpu_processes) {
  if (parked_) return Restore();
  std::vector<std::string> arguments = {park::kPark,
                                        absl::StrCat(absl::ToInt64Milliseconds(timeout_ / 2)),
                                        absl::StrCat(gpu_processes)};
  members_.clear();
  for (const ProcessInfo& process : tree_->Refresh()) {
    members_.push_back(process.id);
    arguments.push_back(absl::StrCat(process.id.pid));
  }
  Start(/*parks=*/true, std::move(arguments));
}

void Parker::Restore() {
  std::vector<std::string> arguments = {park::kRestore};
  for (const ProcessInfo& process : tree_->Refresh()) {
    if (std::ranges::count(members_, process.id) > 0) {
      arguments.push_back(absl::StrCat(process.id.pid));
    }
  }
  if (arguments.size() == 1) {
    parked_ = false;
    return;
  }
  Start(/*parks=*/false, std::move(arguments));
}

void Parker::Start(bool parks, std::vector<std::string> arguments) {
  absl::StatusOr<Launched> launched = LaunchParkHelper(std::move(arguments));
  // A child that has not been waited for can always be read.
  const std::optional<ProcessInfo> process =
      launched.ok() ? ReadProcess(launched->pid) : std::nullopt;
  if (!process) {
    if (parks) members_.clear();
    return Settle(parks, absl::StrCat("its helper did not start: ", launched.status().message()));
  }
  tree_->AddOnlooker(process->id);
  fcntl(launched->output.get(), F_SETFL, O_NONBLOCK);
  helper_ = Helper{process->id, std::move(launched->output), MonotonicNow() + timeout_, parks};
}

bool Parker::OnEnded(pid_t pid) {
  if (!helper_ || helper_->id.pid != pid) return false;
  Conclude("its helper died");
  return true;
}

void Parker::CheckDeadline() {
  if (!helper_ || MonotonicNow() < helper_->deadline) return;
  // It may be stuck in the driver for good, so its end is not waited for.
  SignalProcess(helper_->id, SIGKILL);
  Conclude("the driver did not answer in " + trainshed::FormatDuration(timeout_));
}

void Parker::Abandon() {
  if (helper_) SignalProcess(helper_->id, SIGKILL);
  helper_.reset();
}

void Parker::Conclude(const std::string& silence) {
  const Helper helper = std::exchange(helper_, std::nullopt).value();
  std::array<char, 16384> buffer{};
  const ssize_t size = read(helper.output.get(), buffer.data(), buffer.size());
  const std::string_view output(buffer.data(), std::max<ssize_t>(size, 0));
  if (helper.parks) {
    const std::vector<std::string> named = absl::StrSplit(output.substr(0, output.find('\n')), ' ');
    std::erase_if(members_, [&](const ProcessId& member) {
      return std::ranges::count(named, absl::StrCat(member.pid)) == 0;
    });
  }
  const std::string_view outcome = park::LastLine(output);
  Settle(helper.parks, outcome == park::kDone ? ""
                       : outcome.empty()      ? silence
                                              : Printable(outcome));
}

void Parker::Settle(bool parks, const std::string& error) {
  if (error.empty()) {
    parked_ = parks;
  } else if (parks) {
    failure_ = absl::StrCat("parking it failed (", error, ")");
    Restore();
  } else {
    loss_ = absl::StrCat(failure_, failure_.empty() ? "" : ", and ",
                         "its GPU memory could not be restored (", error, ")");
    failure_.clear();
  }
}

}  // namespace trainshed::worker
