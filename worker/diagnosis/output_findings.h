// What is remembered of a job's output. Its size is bounded, however much the job prints. All of
// its text is printable and free of secrets.
#pragma once

#include <cstdint>
#include <functional>
#include <map>
#include <optional>
#include <string>
#include <vector>

#include "absl/time/time.h"
#include "worker/diagnosis/rules.h"

namespace trainshed::worker {

// A job that reports this many training steps after a message has survived it. Fewer can come from
// the ranks that a failure has not reached yet.
inline constexpr int kStepsToOutlive = 10;

// A point in the output, counted over both streams.
struct Position {
  int64_t line = 0;
  // Lines that report a training step. Only the first kStepsToOutlive after a finding count.
  int64_t steps = 0;
  // When the worker read it.
  absl::Time time;
};

// What a rule's groups captured, by name.
using Facts = std::map<std::string, std::string, std::less<>>;

// The latest line that a rule matched.
struct RuleMatch {
  const Rule* rule = nullptr;
  std::string text;
  Facts facts;
  Position position;
  // Where the rule began to match, not counting matches that the job outlived.
  int64_t first_line = 0;
  // The line reads as a warning, says that the job goes on, or is a guess at what is no error.
  bool handled = false;
};

struct PythonException {
  // The exception's class without its module, such as "KeyError".
  std::string type;
  // "KeyError: 'label'".
  std::string text;
  // The deepest frame in the user's own code, as "train.py:12". May be empty.
  std::string location;
  Position position;
  // The last line of `text`, which takes in a later line if the first says nothing.
  int64_t last_line = 0;
  // Where the first traceback of its chain starts.
  int64_t chain_start = 0;
  // The next exception was raised from this one, or while handling it.
  bool chained = false;
  // The rank that its lines are labelled with.
  std::optional<int> rank;
};

// The stacks of one process, as faulthandler prints them after a fatal signal.
struct StackDump {
  std::string location;
  Position position;
  // The process is one that multiprocessing started.
  bool helper = false;
};

// A process that its launcher has not ended itself.
struct RankDeath {
  int rank = 0;
  // The number counts only the ranks of this node.
  bool is_local = false;
  bool by_signal = false;
};

struct LauncherReport {
  std::vector<RankDeath> deaths;
  // As under Lightning, where the first rank starts the others.
  bool command_is_a_rank = false;
};

struct OutputFindings {
  // In the order of AllRules().
  std::vector<RuleMatch> matches;
  // The latest few of each, oldest first.
  std::vector<PythonException> exceptions;
  std::vector<StackDump> dumps;
  LauncherReport ranks;
  // The last line that has words and is not noise, from stderr unless stdout went on well past it.
  std::string last_words;
  // Where the last such line of either stream is.
  int64_t last_words_line = 0;
  Position end;
};

}  // namespace trainshed::worker
