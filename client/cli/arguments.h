// Reads the command line.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "client/cli/fit_flags.h"
#include "client/cli/job_flags.h"
#include "trainshed/v1/job.pb.h"
#include "trainshed/v1/user_service.pb.h"

namespace trainshed {

enum class Command {
  // Print `Arguments::text`: help, or the version.
  kPrint,
  kRun,
  kSubmit,
  kSweep,
  kFit,
  kList,
  kStatus,
  kLogs,
  kWait,
  kCancel,
  kSuspend,
  kContinue,
  kUpdate,
  kRerun,
  kResume,
  kRemove,
  kFetch,
  kLs,
  kExec,
  kAttach,
  kForward,
  kStack,
  kDevices,
  kDoctor,
  kServerStart,
  kServerStop,
  kServerDrain,
  kServerStatus,
  kLogin,
  kLogout,
  kUserAdd,
  kUserRevoke,
  kUserList,
  kDashboard,
  kCompletion,
  // Complete the line in `Arguments::text`, for the scripts that `completion` prints.
  kComplete,
};

struct Arguments {
  Command command = Command::kPrint;
  std::string text;
  std::optional<std::string> server;

  std::vector<JobFlagValue> job_flags;
  // Untouched: the job's command for `run`, `exec` and the like, or the server's flags.
  std::vector<std::string> rest;

  // For `fit`.
  std::string model;
  std::vector<FitFlagValue> fit_flags;

  // For the commands that take one job, and for those that take several.
  std::string id;
  std::vector<std::string> ids;
  std::string folder;
  // 0: all.
  int attempt = 0;
  std::optional<int> rank;
  bool all = false;
  bool json = false;
  bool force = false;
  bool follow = false;
  bool metrics = false;
  bool no_open = false;
  bool same_code = false;
  bool checkpoints = false;
  bool overwrite = false;
  bool diff = false;
  // -i and -t.
  bool interactive = false;
  bool terminal = false;
  std::optional<int64_t> tail;
  // Paths or patterns of files.
  std::vector<std::string> only;
  std::string ports;

  // For `list`.
  std::vector<v1::JobState> states;
  std::string name;
  std::string sort;
  std::optional<std::string> group;

  // For `sweep`.
  std::vector<std::string> grid;
  std::vector<std::string> points_files;
  int max_parallel = 0;

  // For `login`.
  std::string address;
  std::string code;
  std::string ca_file;

  // For the `user` commands.
  std::string user;
  v1::AddUserRequest user_settings;
  std::string token_id;

  std::string shell;
};

// A flag, or a word that is known by its position.
struct ValueSyntax {
  std::string name;
  // What the help calls its value. Empty for a flag that takes none.
  std::string value_name;
  std::string help;
  bool repeats = false;
};

struct CommandSyntax {
  std::string name;
  std::string help;
  // Unset for one that only groups others.
  std::optional<Command> command;
  std::vector<ValueSyntax> flags;
  std::vector<ValueSyntax> positionals;
  std::vector<CommandSyntax> commands;
};

// All that ParseArguments accepts, from the program down.
CommandSyntax DescribeGrammar();

// `words` leaves out the program's name.
absl::StatusOr<Arguments> ParseArguments(std::vector<std::string> words);

}  // namespace trainshed
