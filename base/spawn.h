// Starts programs that are independent of this one.
#pragma once

#include <sys/types.h>
#include <unistd.h>

#include <optional>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "base/account.h"

namespace trainshed {

// This process's variables, each as NAME=VALUE.
std::vector<std::string> OwnEnvironment();

// The list that `exec` takes. It points into `words`.
std::vector<char*> NullTerminated(std::vector<std::string>& words);

// The descriptors that become a child's standard streams.
struct StandardStreams {
  static constexpr int kNowhere = -1;

  int input = kNowhere;
  int output = STDOUT_FILENO;
  int errors = STDERR_FILENO;
};

// Starts `command`, which is looked for on PATH unless it has a slash. The child has a session of
// its own and every signal at its default, so neither our Ctrl-C nor our signal settings reach it.
absl::StatusOr<pid_t> Spawn(std::vector<std::string> command, const StandardStreams& streams,
                            std::vector<std::string> environment = OwnEnvironment());

// Starts the program at the path `command[0]` in a session of its own, as `account` if there is
// one. `output` takes its errors too. Returns once the program has been loaded.
absl::StatusOr<pid_t> SpawnAs(std::vector<std::string> command,
                              std::vector<std::string> environment, int output,
                              const std::optional<Account>& account);

// Runs `command` to its end, and returns what it printed. Its errors and its status are ignored.
absl::StatusOr<std::string> OutputOf(std::vector<std::string> command);

}  // namespace trainshed
