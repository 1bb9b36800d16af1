#include "worker/diagnosis/diagnosis.h"

#include <algorithm>
#include <csignal>
#include <set>
#include <string_view>
#include <utility>

#include "absl/strings/str_cat.h"
#include "base/digest.h"
#include "base/text.h"
#include "worker/diagnosis/gpu_memory.h"
#include "worker/diagnosis/quoter.h"
#include "worker/diagnosis/rank_reader.h"
#include "worker/diagnosis/ranking.h"
#include "worker/diagnosis/verdict.h"
#include "worker/diagnosis/wording.h"

namespace trainshed::worker {
namespace {

constexpr size_t kMostEvidence = 8;
// A hint counts if no more lines than this follow it, and a warning if none does.
constexpr int64_t kLinesAfterLastWords = 2;
// How long a job may go on after a huge allocation, and still have been killed for it.
constexpr int64_t kLinesBeforeKill = 20;
// A disk or /dev/shm with less room than this counts as full.
constexpr Bytes kNearlyNothing = MiB(1);
constexpr int kExitCannotExecute = 126;
constexpr int kExitNotFound = 127;
// A shell exits with this plus the number of the signal that ended its command.
constexpr int kExitSignalBase = 128;

std::optional<int> EndingSignal(const Ending& ending) {
  if (ending.signal) return ending.signal;
  const int signal = ending.exit_code.value_or(0) - kExitSignalBase;
  return signal >= 1 && signal <= SIGSYS ? std::optional(signal) : std::nullopt;
}

bool IsFull(std::optional<Bytes> free) { return free && *free < kNearlyNothing; }

// One failed attempt, and the steps of judging it.
class Inquiry {
 public:
  // Borrows both.
  Inquiry(const Ending& ending, const OutputFindings& output)
      : ending_(ending),
        output_(output),
        signal_(EndingSignal(ending)),
        ranking_(RankFindings(output, signal_)) {}

  Verdict Judge() const {
    if (std::optional<Verdict> verdict = FromIntervention()) return *std::move(verdict);
    if (std::optional<Verdict> verdict = FromFreeSpace()) return *std::move(verdict);
    Verdict verdict = FromOutput();
    if (!verdict.rank) verdict.rank = RankThatDied(verdict.cause);
    return verdict;
  }

  // Whether the output by itself shows that the job was failing.
  bool ShowsFailure() const {
    return ranking_.exception_wins ? !ranking_.exception->location.empty()
                                   : BestRank() >= Rank::kSymptom;
  }

  std::vector<std::string> Evidence(Cause cause) const {
    std::vector<std::string> evidence;
    const auto add = [&](std::string text) {
      if (!text.empty() && evidence.size() < kMostEvidence &&
          std::ranges::find(evidence, text) == evidence.end()) {
        evidence.push_back(std::move(text));
      }
    };
    const bool stopped = FromIntervention().has_value();
    if (stopped) add(Measurements());
    if (cause == Cause::kHang) {
      for (const StackDump& dump : output_.dumps) {
        if (!dump.location.empty()) add(absl::StrCat("a Python process was at ", dump.location));
      }
    }
    if (ranking_.exception_wins) add(ranking_.exception->text);
    std::set<int64_t> quoted_lines;
    for (const RuleMatch* match : ranking_.matches) {
      if (match->rule->rank == Rank::kOmen && match->rule->cause != cause) continue;
      // After a stop, echoes only report the worker's own signals.
      const bool ours = stopped && match->rule->rank == Rank::kEcho;
      const bool is_new = quoted_lines.insert(match->position.line).second;
      // Room is left for the exception and the measurements.
      if (!ours && is_new && evidence.size() + 2 < kMostEvidence) add(match->text);
    }
    if (ranking_.exception != nullptr) add(ranking_.exception->text);
    const bool quotes_nothing = evidence.size() == (stopped ? 1 : 0);
    if (quotes_nothing && output_.dumps.empty() && !output_.last_words.empty()) {
      add(absl::StrCat("last output: ", output_.last_words));
    }
    add(Measurements());
    return evidence;
  }

 private:
  Verdict FromOutput() const {
    if (ranking_.exception_wins) return FromException(*ranking_.exception);
    if (const RuleMatch* match = DecidingMatch()) {
      const RuleMatch* omen = OmenBehind(ranking_, *match);
      return FromMatch(omen != nullptr ? *omen : *match);
    }
    // A program that does not check an allocation crashes, and one that does may say nothing known.
    if (ending_.gpu && (!signal_ || IsCrashSignal(*signal_))) {
      if (std::optional<Verdict> verdict = FromLastRefusal(*ending_.gpu))
        return *std::move(verdict);
    }
    return signal_ ? FromSignal(*signal_) : FromExitCode();
  }

  // torchrun calls the first that it noticed the root cause, and that may be one which only lost
  // contact. One that a signal has ended did not.
  std::optional<int> RankThatDied(Cause cause) const {
    const int first = ending_.first_rank.value_or(0);
    if (output_.ranks.command_is_a_rank && signal_ && IsCrashSignal(*signal_)) return first;
    const std::vector<RankDeath>& deaths = output_.ranks.deaths;
    auto death = std::ranges::find_if(deaths, &RankDeath::by_signal);
    if (death == deaths.end() && deaths.size() == 1 && cause != Cause::kCollectiveFailure) {
      death = deaths.begin();
    }
    if (death == deaths.end()) return std::nullopt;
    return death->rank + (death->is_local ? first : 0);
  }

  Rank BestRank() const {
    return ranking_.matches.empty() ? Rank::kNoise : RankOf(*ranking_.matches.front());
  }

  // Whether `signal` ended the job, or, as its output says, one of its processes.
  bool Struck(int signal) const {
    return signal_ == signal || std::ranges::any_of(ranking_.matches, [&](const RuleMatch* match) {
             return SignalFact(match->facts) == signal;
           });
  }

  std::string Measurements() const {
    std::string text = ending_.signal ? absl::StrCat("ended by ", SignalName(*ending_.signal))
                                      : absl::StrCat("exit status ", ending_.exit_code.value_or(0));
    if (ending_.host_budget > 0) {
      absl::StrAppend(&text, "; host memory peaked at ", FormatSize(ending_.peak_host), " of ",
                      FormatSize(ending_.host_budget));
    }
    if (ending_.gpu) absl::StrAppend(&text, "; ", DescribeGpu(*ending_.gpu));
    if (IsFull(ending_.free_disk)) {
      absl::StrAppend(&text, "; ", FormatSize(*ending_.free_disk), " free on disk");
    }
    if (IsFull(ending_.free_shm)) {
      absl::StrAppend(&text, "; ", FormatSize(*ending_.free_shm), " free in /dev/shm");
    }
    return text;
  }

  // What a process prints of its own stack says more, such as a cell's name. But among several it
  // may be that of one which only waits.
  std::string HungLocation() const {
    std::string dumped = DumpedLocation(output_);
    const Stuck& stuck = ending_.stuck;
    const bool trusts_dump = stuck.location.empty() || (stuck.who.empty() && !dumped.empty());
    return trusts_dump ? dumped : stuck.location;
  }

  std::optional<Verdict> FromIntervention() const {
    switch (ending_.intervention) {
      case Intervention::kNone:
        return std::nullopt;
      case Intervention::kOverBudget:
      case Intervention::kCgroupOom:
        return OverBudget();
      case Intervention::kOverGpuCap:
        return OverGpuCap(ending_.gpu.value());
      case Intervention::kSystemOom:
        return MachineOutOfMemory();
      case Intervention::kHang:
        return Hung();
      case Intervention::kTimeout:
        return Verdict{Cause::kTimeout, absl::StrCat("The job reached its time limit of ",
                                                     trainshed::FormatDuration(ending_.limit))};
      case Intervention::kStopOrder:
        return Verdict{Cause::kCancelled, "The job was stopped on request"};
    }
    return std::nullopt;
  }

  Verdict Hung() const {
    const Stuck& stuck = ending_.stuck;
    // On one of several nodes, the process that stands out may only be waiting for another node.
    const bool names_it = !stuck.who.empty() && (!ending_.first_rank || stuck.loads_batches);
    return {.cause = Cause::kHang,
            .summary = absl::StrCat("The job hung, with no output, metric or checkpoint for ",
                                    trainshed::FormatDuration(ending_.limit),
                                    names_it ? absl::StrCat(": ", stuck.who, " is stuck") : ""),
            .location = HungLocation()};
  }

  Verdict OverBudget() const {
    Verdict verdict = {.cause = Cause::kHostOom, .identity = "budget"};
    verdict.summary =
        absl::StrCat("The job outgrew its ", ending_.hard_cap ? "cap" : "budget", " of ",
                     FormatSize(ending_.host_budget), " of host memory, and was stopped ",
                     ending_.intervention == Intervention::kCgroupOom ? "by the kernel " : "",
                     "at a measured peak of ", FormatSize(ending_.peak_host));
    if (ending_.hard_cap) {
      verdict.advice = absl::StrCat("Raise --memory, or leave it out so that the budget can grow. ",
                                    UsualAdvice(Cause::kHostOom));
    }
    return verdict;
  }

  // The kernel's victim may have been another program, so the job must show a SIGKILL of its own.
  std::optional<Verdict> MachineOutOfMemory() const {
    const bool lost_a_process = !signal_ && !ranking_.exception_wins && BestRank() >= Rank::kHint &&
                                ranking_.matches.front()->rule->cause == Cause::kKilled;
    if (!Struck(SIGKILL) && !lost_a_process) return std::nullopt;
    return Verdict{
        .cause = Cause::kHostOom,
        .summary = absl::StrCat("The machine ran out of memory and the kernel killed the job, "
                                "which had peaked at ",
                                FormatSize(ending_.peak_host), " against a budget of ",
                                FormatSize(ending_.host_budget)),
        .advice =
            "Stop the other programs that hold the machine's memory, or make the job smaller.",
        .identity = "machine"};
  }

  // A full disk or /dev/shm explains a failure for which the output names no cause.
  std::optional<Verdict> FromFreeSpace() const {
    if (ranking_.exception_is_plain || BestRank() >= Rank::kCause) return std::nullopt;
    // SIGBUS is what a write to a mapped file gets when there is no room for the page.
    const bool bus_error = Struck(SIGBUS);
    const bool vague = !signal_ && BestRank() < Rank::kFatal && ending_.exit_code != kExitNotFound;
    const bool lost_a_process = vague && !ranking_.exception_wins && BestRank() >= Rank::kEcho;
    const auto out_of_room = [&](Cause cause, std::string_view where, Bytes free) {
      return Verdict{cause,
                     absl::StrCat("The job ", bus_error ? "got SIGBUS" : "failed", " with only ",
                                  FormatSize(free), " free ", where),
                     LocationNear(output_, output_.end.line)};
    };
    if (ending_.free_shm && IsFull(ending_.free_shm) && (bus_error || lost_a_process)) {
      return out_of_room(Cause::kShmExhausted, "in /dev/shm", *ending_.free_shm);
    }
    if (ending_.free_disk && IsFull(ending_.free_disk) && (bus_error || vague)) {
      return out_of_room(Cause::kDiskFull, "on its disk", *ending_.free_disk);
    }
    return std::nullopt;
  }

  // Null if the exit status says more than any match.
  const RuleMatch* DecidingMatch() const {
    const bool aborted_or_exited = !signal_ || signal_ == SIGABRT;
    if (BestRank() >= (aborted_or_exited ? Rank::kGuess : Rank::kFatal)) {
      return ranking_.matches.front();
    }
    // A weaker one must agree with the exit status.
    for (const RuleMatch* match : ranking_.matches) {
      const Rank rank = RankOf(*match);
      const Cause cause = match->rule->cause;
      const int64_t lines_after = output_.last_words_line - match->position.line;
      const bool last_words = lines_after <= (match->handled ? 0 : kLinesAfterLastWords);
      if (rank < Rank::kHint) break;
      if (signal_ == SIGKILL) {
        if (cause == Cause::kHostOom && !match->handled && lines_after <= kLinesBeforeKill)
          return match;
      } else if (signal_) {
        if (signal_ == SIGABRT && cause == Cause::kNativeCrash && rank >= Rank::kEcho) return match;
      } else if (ending_.exit_code == kExitNotFound) {
        if (cause == Cause::kMissingDependency) return match;
      } else if (rank >= Rank::kEcho || last_words) {
        return match;
      }
    }
    return nullptr;
  }

  Verdict FromMatch(const RuleMatch& match) const {
    Facts facts = match.facts;
    // What stands on the same line comes first, as merging keeps what is there.
    for (const bool same_line : {true, false}) {
      for (const RuleMatch* other : ranking_.matches) {
        const bool lends = other->rule->rank == Rank::kDetail ||
                           (other->rule->cause == match.rule->cause && !other->handled &&
                            other->rule->rank != Rank::kOmen);
        if (lends && same_line == (other->position.line == match.position.line)) {
          facts.insert(other->facts.begin(), other->facts.end());
        }
      }
    }
    Verdict verdict = {.cause = match.rule->cause,
                       .summary = Expand(match.rule->summary, facts),
                       .advice = Expand(match.rule->advice, facts),
                       .time = match.position.time};
    if (verdict.cause != Cause::kCollectiveFailure) verdict.rank = RankInLabel(match.text);
    // Where a kill from outside lands is chance.
    if (verdict.cause != Cause::kKilled) {
      verdict.location = LocationNear(output_, match.position.line);
    }
    if (verdict.cause == Cause::kDeviceOom) ExplainDeviceOom(facts, ending_.gpu, verdict);
    if (verdict.cause == Cause::kNativeCrash && SignalFact(facts) == SIGILL) {
      verdict.advice = FromSignal(SIGILL).advice;
    }
    return verdict;
  }

  Verdict FromException(const PythonException& exception) const {
    // A pool raises its worker's exception again, and the first traceback is the one that went
    // deep.
    std::string location = exception.location;
    for (const PythonException& other : output_.exceptions) {
      const bool in_chain = other.chain_start == exception.chain_start;
      if (in_chain && !other.location.empty() &&
          (other.text == exception.text || location.empty())) {
        location = other.location;
        break;
      }
    }
    if (location.empty()) location = LocationNear(output_, exception.position.line);
    // Several ranks may raise the same.
    const PythonException& first =
        *std::ranges::find(output_.exceptions, exception.text, &PythonException::text);
    const PythonException& raised = first.rank ? first : exception;
    return {.cause = Cause::kUserError,
            .summary = absl::StrCat("The job raised ", FirstSentence(exception.text)),
            .location = location,
            .rank = raised.rank,
            .time = raised.position.time};
  }

  Verdict FromSignal(int signal) const {
    if (signal == SIGXFSZ) {
      return {.cause = Cause::kDiskFull,
              .summary = "The job wrote past its limit on a file's size, and got SIGXFSZ",
              .advice = "Raise the limit (ulimit -f), or write smaller files."};
    }
    if (!IsCrashSignal(signal)) {
      return {Cause::kKilled, absl::StrCat("The job was killed by ", SignalName(signal),
                                           ", which Trainshed did not send")};
    }
    return {Cause::kNativeCrash,
            absl::StrCat("The job crashed in native code with ", SignalName(signal)),
            DumpedLocation(output_),
            signal == SIGILL ? "A library was probably built for instructions that this CPU lacks, "
                               "such as AVX: install a build for this CPU."
                             : ""};
  }

  Verdict FromExitCode() const {
    const int code = ending_.exit_code.value_or(0);
    Verdict verdict = {Cause::kUserError, absl::StrCat("The job exited with status ", code)};
    if (code == kExitNotFound) {
      verdict.cause = Cause::kMissingDependency;
      verdict.summary += " (a command was not found)";
    } else if (code == kExitCannotExecute) {
      verdict.summary += " (a command could not be run)";
    }
    if (output_.last_words.empty()) {
      verdict.summary += " and printed no reason";
    } else {
      absl::StrAppend(&verdict.summary, " after printing \"", FirstSentence(output_.last_words),
                      "\"");
    }
    // A signature ignores numbers, and this one matters.
    verdict.identity = absl::StrCat("status", code, " ", WithoutParticulars(verdict.summary));
    return verdict;
  }

  const Ending& ending_;
  const OutputFindings& output_;
  const std::optional<int> signal_;
  const Ranking ranking_;
};

// A pipe to `tee`, or a script that goes on after a failed command, hides the status.
std::string FinalTraceback(const OutputFindings& output) {
  if (output.exceptions.empty()) return "";
  const PythonException& last = output.exceptions.back();
  const bool has_traceback = last.chain_start < last.position.line;
  if (!has_traceback || output.last_words_line - last.last_line > kLinesAfterLastWords) return "";
  return absl::StrCat(
      "It exited with 0, but its output ends in a traceback: ", FirstSentence(last.text),
      last.location.empty() ? "" : ", at ", last.location, ".");
}

std::string Signature(const Verdict& verdict) {
  Hasher hasher;
  hasher.AddField(verdict.identity.value_or(WithoutParticulars(verdict.summary)));
  hasher.AddField(verdict.location);
  return absl::StrCat(CauseName(verdict.cause), ":", std::move(hasher).Finish().substr(0, 16));
}

}  // namespace

Diagnosis Diagnose(const Ending& ending, const OutputFindings& output) {
  // A job that handles the worker's SIGTERM may exit with 0 and still not have finished.
  const bool left_alone =
      ending.intervention == Intervention::kNone || ending.intervention == Intervention::kSystemOom;
  if (ending.exit_code == 0 && left_alone) {
    return {.summary = "The job succeeded.", .warning = FinalTraceback(output)};
  }

  const Inquiry inquiry(ending, output);
  const Verdict verdict = inquiry.Judge();
  const std::string rank =
      verdict.rank && !ending.first_rank ? absl::StrCat(", in rank ", *verdict.rank) : "";
  return {
      .cause = verdict.cause,
      .summary = absl::StrCat(verdict.summary, rank, verdict.location.empty() ? "" : ", at ",
                              verdict.location, "."),
      .advice = verdict.advice.empty() ? std::string(UsualAdvice(verdict.cause)) : verdict.advice,
      .evidence = inquiry.Evidence(verdict.cause),
      .signature = Signature(verdict),
      .needed_gpu = verdict.needed_gpu.value_or(ending.gpu ? RecentlyRefused(*ending.gpu) : 0),
      .rank = verdict.rank,
      .time = verdict.time};
}

std::optional<Diagnosis> DiagnoseCutShort(Ending ending, const OutputFindings& output,
                                          absl::Time since) {
  ending.intervention = Intervention::kNone;
  ending.signal.reset();
  ending.exit_code = 1;
  if (!Inquiry(ending, output).ShowsFailure()) return std::nullopt;
  Diagnosis diagnosis = Diagnose(ending, output);
  if (diagnosis.time <= since) return std::nullopt;
  // The last piece of evidence has that exit status, which is made up.
  diagnosis.evidence.back() = "it was stopped before it had exited, as another rank had ended";
  return diagnosis;
}

}  // namespace trainshed::worker
