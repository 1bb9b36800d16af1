#include "worker/reach/stacks.h"

#include <poll.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <csignal>
#include <type_traits>

#include "absl/strings/ascii.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_split.h"
#include "absl/strings/strip.h"
#include "base/home.h"
#include "base/status_macros.h"
#include "base/text.h"
#include "nlohmann/json.hpp"
#include "worker/process/signals.h"

namespace trainshed::worker {
namespace {

constexpr absl::Duration kTimeForAllStacks = absl::Seconds(20);
// A process that is not stopped may change its stack while that is being read.
constexpr int kTriesToRead = 5;
constexpr size_t kLongestCommandShown = 200;

// What py-spy prints for one process: a list of its threads.
absl::StatusOr<nlohmann::json> Spy(pid_t pid, bool with_locals, absl::Time deadline,
                                   Guests& guests) {
  ASSIGN_OR_RETURN(const Path tools, InstalledLibrary(kToolsName));
  std::vector<std::string> command = {tools / "py-spy", "dump",  "--nonblocking",
                                      "--json",         "--pid", absl::StrCat(pid)};
  if (with_locals) command.emplace_back("--locals");
  ASSIGN_OR_RETURN(const Launched spy, guests.StartOnlooker(std::move(command)));
  const std::optional<ProcessInfo> process = ReadProcess(spy.pid);
  std::string text;
  std::array<char, KiB(64)> piece{};
  for (ssize_t count = 1; count > 0; text.append(piece.data(), std::max<ssize_t>(count, 0))) {
    pollfd readable{.fd = spy.output.get(), .events = POLLIN};
    const int64_t left = absl::ToInt64Milliseconds(deadline - MonotonicNow());
    if (left <= 0 || poll(&readable, 1, static_cast<int>(left)) == 0 ||
        std::ssize(text) > MiB(64)) {
      if (process) SignalProcess(process->id, SIGKILL);
      return absl::DeadlineExceededError("py-spy took too long");
    }
    count = read(readable.fd, piece.data(), piece.size());
  }
  auto threads = nlohmann::json::parse(text, nullptr, /*allow_exceptions=*/false);
  if (threads.is_array()) return threads;
  const std::string errors = ReadAll(spy.errors).value_or("");
  return absl::UnavailableError(absl::StrCat("py-spy: ", errors.substr(0, errors.find('\n'))));
}

// py-spy writes null for what it does not know.
template <typename Value>
Value Field(const nlohmann::json& object, const char* name) {
  const auto found = object.find(name);
  const bool fits = found != object.end() &&
                    (found->is_number() ? std::is_arithmetic_v<Value>
                                        : found->type() == nlohmann::json(Value()).type());
  return fits ? found->template get<Value>() : Value();
}

using JsonList = nlohmann::json::array_t;

std::vector<PythonThread> ThreadsIn(const nlohmann::json& threads, pid_t pid,
                                    const std::string& prefix) {
  std::vector<PythonThread> found;
  for (const nlohmann::json& thread : threads) {
    PythonThread one{Printable(Field<std::string>(thread, "thread_name"))};
    for (const nlohmann::json& frame : Field<JsonList>(thread, "frames")) {
      const auto file = Field<std::string>(frame, "filename");
      one.frames.push_back({Printable(absl::StripPrefix(absl::StripPrefix(file, prefix), "./")),
                            Field<int>(frame, "line"),
                            Printable(Field<std::string>(frame, "name"))});
    }
    const bool is_main = one.name == "MainThread" || Field<int>(thread, "os_thread_id") == pid;
    found.insert(is_main ? found.begin() : found.end(), std::move(one));
  }
  return found;
}

// The value of a function's argument, which a process's variables do not show.
std::optional<int> ArgumentOf(const nlohmann::json& threads, std::string_view function,
                              std::string_view name) {
  for (const nlohmann::json& thread : threads) {
    for (const nlohmann::json& frame : Field<JsonList>(thread, "frames")) {
      if (Field<std::string>(frame, "name") != function) continue;
      for (const nlohmann::json& local : Field<JsonList>(frame, "locals")) {
        int number = 0;
        if (Field<std::string>(local, "name") == name &&
            absl::SimpleAtoi(Field<std::string>(local, "repr"), &number))
          return number;
      }
    }
  }
  return std::nullopt;
}

std::optional<int> NumberIn(std::string_view variables, std::string_view prefix) {
  for (std::string_view variable : absl::StrSplit(variables, '\0')) {
    if (int number = 0;
        absl::ConsumePrefix(&variable, prefix) && absl::SimpleAtoi(variable, &number))
      return number;
  }
  return std::nullopt;
}

// How many ranks the nodes before this one have.
int RanksBefore(std::string_view variables) {
  return NumberIn(variables, "TRAINSHED_NODE_RANK=").value_or(0) *
         NumberIn(variables, "PET_NPROC_PER_NODE=").value_or(1);
}

std::optional<int> RankIn(std::string_view variables) {
  const std::optional<int> local = NumberIn(variables, "LOCAL_RANK=");
  const std::optional<int> rank = NumberIn(variables, "RANK=");
  // Lightning gives the processes that it starts only the first.
  return rank || !local ? rank : RanksBefore(variables) + *local;
}

bool Runs(const PythonProcess& process, std::string_view file, std::string_view function) {
  return !process.threads.empty() &&
         std::ranges::any_of(process.threads.front().frames, [&](const StackFrame& frame) {
           return frame.function == function && frame.file.ends_with(file);
         });
}

}  // namespace

std::vector<PythonProcess> ReadStacks(const std::vector<ProcessInfo>& processes,
                                      const Path& workdir, Guests& guests) {
  std::error_code ignored;
  const std::string prefix = std::filesystem::weakly_canonical(workdir, ignored) / "";
  const absl::Time deadline = MonotonicNow() + kTimeForAllStacks;
  std::vector<PythonProcess> pythons;
  for (const ProcessInfo& process : processes) {
    if (!IsPython(process)) continue;
    const pid_t pid = process.id.pid;
    std::string command = ReadProcFile(pid, "cmdline");
    std::ranges::replace(command, '\0', ' ');
    const std::string variables = ReadProcFile(pid, "environ");
    PythonProcess python{pid, process.parent,
                         Printable(absl::StripAsciiWhitespace(command), kLongestCommandShown),
                         RankIn(variables)};
    absl::StatusOr<nlohmann::json> threads = absl::UnavailableError("");
    for (int tries = 0; tries < kTriesToRead && absl::IsUnavailable(threads.status()); ++tries) {
      threads = Spy(pid, /*with_locals=*/false, deadline, guests);
    }
    python.problem = Printable(threads.status().message());
    if (threads.ok()) python.threads = ThreadsIn(*threads, pid, prefix);

    const bool loads = Runs(python, "/torch/utils/data/_utils/worker.py", "_worker_loop");
    if (loads || (!python.rank && Runs(python, "/torch/multiprocessing/spawn.py", "_wrap"))) {
      const nlohmann::json detail =
          Spy(pid, /*with_locals=*/true, deadline, guests).value_or(JsonList());
      if (loads)
        python.loader_worker = ArgumentOf(detail, "_worker_loop", "worker_id").value_or(-1);
      if (const std::optional<int> local = ArgumentOf(detail, "_wrap", "i"); local && !python.rank)
        python.rank = RanksBefore(variables) + *local;
    }
    const auto parent = std::ranges::find(pythons, process.parent, &PythonProcess::pid);
    if (parent != pythons.end() && loads && !python.rank) python.rank = parent->rank;
    // Under Lightning the first process is rank 0 itself, and starts the others with its own
    // command.
    if (parent != pythons.end() && !parent->rank && python.rank == RanksBefore(variables) + 1 &&
        Runs(*parent, "/trainer/trainer.py", "_run"))
      parent->rank = RanksBefore(variables);
    pythons.push_back(std::move(python));
  }
  return pythons;
}

std::string FormatStacks(const std::vector<PythonProcess>& processes) {
  std::string text;
  for (const PythonProcess& process : processes) {
    const std::string role = RoleOf(process);
    absl::StrAppend(&text, text.empty() ? "" : "\n", "Process ", process.pid,
                    role.empty() ? "" : ", ", role, ": ", process.command, "\n");
    if (!process.problem.empty())
      absl::StrAppend(&text, "  Its stack cannot be read: ", process.problem, "\n");
    for (const PythonThread& thread : process.threads) {
      absl::StrAppend(&text, "  ", thread.name.empty() ? "A thread" : thread.name,
                      ", most recent call first:\n");
      for (const StackFrame& frame : thread.frames) {
        absl::StrAppend(&text, "    ", frame.file, ":", frame.line, " in ", frame.function, "\n");
      }
    }
  }
  return text;
}

}  // namespace trainshed::worker
