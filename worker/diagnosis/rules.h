// The messages that Trainshed recognises. A new rule is one row in one of the rules_*.cc tables.
#pragma once

#include <span>
#include <string_view>
#include <vector>

#include "base/cause.h"

namespace trainshed::worker {

// How much a message says about a failure, least first.
enum class Rank {
  // Harmless: no other rule applies to its line.
  kNoise,
  // Decides nothing, but lends what it captures to the summary of the rule that does.
  kDetail,
  // Healthy jobs print it too, and it decides nothing alone, but it names the cause of a vaguer
  // error that follows it. It is sought in noise, and in a traceback's frames.
  kOmen,
  // Healthy jobs print it too, so it counts only as a job's last words.
  kHint,
  // Says that something died, and not why.
  kEcho,
  // Has only the vocabulary of its cause. Unless its line reads as an error, it is a hint.
  kGuess,
  // An error that is often the result of another.
  kSymptom,
  // The last words of a process.
  kFatal,
  // Names the cause.
  kCause,
  // Names a cause that makes later messages name a wrong one.
  kRoot,
};

struct Rule {
  Cause cause;
  Rank rank;
  // RE2 syntax, sought anywhere in a line, in any case. Each top-level alternative must hold four
  // plain characters in a row outside any group: lines are screened by those.
  std::string_view pattern;
  // A sentence without its full stop. {name} is what the group (?<name>...) captured, and {message}
  // is otherwise the line from the match's clause to the end of its sentence. A part in [brackets]
  // is left out unless all that it names is known. The groups `asked`, `free` and `total` are
  // sizes, in bytes if they have no unit, `millis` is a duration, and `signal` is a signal's name,
  // number or description.
  std::string_view summary;
  // Written like the summary, in whole sentences. If empty, the usual advice for the cause.
  std::string_view advice;
};

inline constexpr std::string_view kFindTheKernel =
    "Run with --env CUDA_LAUNCH_BLOCKING=1 (on AMD, AMD_SERIALIZE_KERNEL=3) to find the operation. "
    "If it is the same one each time, suspect the code or the library rather than the hardware.";

std::span<const Rule> CollectiveRules();
std::span<const Rule> DeviceRules();
std::span<const Rule> NoiseRules();
std::span<const Rule> OperationRules();
std::span<const Rule> ProgramRules();
std::span<const Rule> ResourceRules();
std::span<const Rule> SurroundingRules();
std::span<const Rule> TrainerRules();
std::span<const Rule> VocabularyRules();

// Every table's rows. Of two equally strong rows for one line or one cause, the earlier speaks.
std::vector<const Rule*> AllRules();

}  // namespace trainshed::worker
