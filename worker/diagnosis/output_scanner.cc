#include "worker/diagnosis/output_scanner.h"

#include <algorithm>
#include <optional>

#include "absl/strings/ascii.h"
#include "absl/strings/match.h"
#include "absl/time/clock.h"
#include "re2/re2.h"
#include "worker/diagnosis/line_splitter.h"
#include "worker/diagnosis/pattern_set.h"
#include "worker/diagnosis/python_reader.h"
#include "worker/diagnosis/quoter.h"
#include "worker/diagnosis/rank_reader.h"
#include "worker/diagnosis/rules.h"

namespace trainshed::worker {
namespace {

// How far stdout may run on before its last line is preferred to that of stderr.
constexpr int64_t kStdoutLead = 5;
// How much of a long line is quoted before the match in it.
constexpr size_t kQuotedLead = 120;
constexpr size_t kLongestClause = 60;

constexpr LazyRE2 kTrainingStep = {
    R"((?i)loss["']?[=: ]+\d|(?:^|[^a-z_])(?:epoch|iter|iteration|batch)\W{1,3}\d)"
    R"(|^\W*step\W{1,3}\d|\d ?(?:it/s|s/it|[mu]?s/step))",
    RE2::Latin1};
constexpr LazyRE2 kWarning = {
    R"((?i)warning\s*(?:[^\w\s.,]|$)|(?-i:WARNING\b)|\[warn\]|^warn(?:ing)?\b)", RE2::Latin1};
constexpr LazyRE2 kDying = {R"((?:^|: )F\d{0,4} [^\]]*:\d+\] |\bwhat\(\): )", RE2::Latin1};
constexpr LazyRE2 kComplaint = {R"((?i)error|fail|fatal|abort|exception|assert|nccl warn)",
                                RE2::Latin1};
constexpr LazyRE2 kGoesOn = {R"((?i)retrying|will retry|trying again|skipping)"
                             R"(|fall(?:ing|s)? ?back|recover(?:ed|ing)|ignoring|continuing)"
                             R"(|(?:reducing|halving|lowering) (?:the )?batch)",
                             RE2::Latin1};

bool ReadsAsError(std::string_view line) {
  return RE2::PartialMatch(line, *kComplaint) || RE2::PartialMatch(line, *kDying);
}

bool ReadsAsHandled(std::string_view line) {
  if (RE2::PartialMatch(line, *kDying)) return false;
  // Several processes may write to one line.
  const bool warns = RE2::PartialMatch(line, *kWarning) && !absl::StrContains(line, "ERROR:");
  return warns || RE2::PartialMatch(line, *kGoesOn);
}

// Where the clause that holds `position` starts, or `position` if that is far back.
size_t ClauseStart(std::string_view line, size_t position) {
  for (size_t start = position; position - start < kLongestClause; --start) {
    if (start == 0 || line[start - 1] == ']') return start;
    // A failed check compares its values as "(74 vs. 0)".
    if (start >= 2 && line[start - 1] == ' ' && absl::StrContains(":.;!", line[start - 2]) &&
        !line.substr(0, start).ends_with(" vs. ")) {
      return start;
    }
  }
  return position;
}

// The rules' patterns, then those that wake a PythonReader and a RankReader.
std::vector<std::string_view> Patterns(const std::vector<const Rule*>& rules) {
  std::vector<std::string_view> patterns;
  patterns.reserve(rules.size() + 2);
  for (const Rule* rule : rules) patterns.push_back(rule->pattern);
  patterns.push_back(PythonReader::kOpening);
  patterns.push_back(RankReader::kLines);
  return patterns;
}

}  // namespace

class OutputScanner::State {
 public:
  State(std::string workdir, std::vector<std::pair<std::string, std::string>>&& secrets)
      : quoter_(std::move(workdir), secrets) {}

  void Feed(LogStream which, std::string_view bytes) {
    Stream& stream = which == LogStream::kStdout ? stdout_ : stderr_;
    now_.time = absl::Now();
    stream.splitter.Feed(bytes, [&](const Line& line) { Scan(line, stream); });
  }

  OutputFindings Finish() {
    OutputFindings findings;
    for (Stream* stream : {&stdout_, &stderr_}) {
      stream->splitter.EndLine([&](const Line& line) { Scan(line, *stream); });
      std::move(stream->python).MoveTo(findings);
    }
    for (size_t index = 0; index < sightings_.size(); ++index) {
      if (sightings_[index].position.line != 0) findings.matches.push_back(Describe(index));
    }
    const bool from_stderr = stderr_.last_words_line != 0 &&
                             stderr_.last_words_line + kStdoutLead >= stdout_.last_words_line;
    const Line last = (from_stderr ? stderr_ : stdout_).last_words.get();
    findings.last_words = quoter_.Quote(last, last.text);
    findings.last_words_line = std::max(stdout_.last_words_line, stderr_.last_words_line);
    findings.end = now_;
    findings.ranks = ranks_.findings();
    return findings;
  }

 private:
  struct Stream {
    PythonReader python;
    LineSplitter splitter;
    StoredLine last_words;
    int64_t last_words_line = 0;
  };

  // A RuleMatch whose line is still raw: quoting is left until the end, when it is done once.
  struct Sighting {
    StoredLine line;
    Position position;
    int64_t first_line = 0;
    bool handled = false;
  };

  void Scan(const Line& line, Stream& stream) {
    if (!patterns_) {
      rules_ = AllRules();
      sightings_.resize(rules_.size());
      patterns_.emplace(Patterns(rules_));
    }
    ++now_.line;
    std::span<const size_t> matches = patterns_->Match(line.text);
    if (!matches.empty() && matches.back() == rules_.size() + 1) {
      ranks_.Read(line.text);
      matches = matches.first(matches.size() - 1);
    }
    const bool opens_python = !matches.empty() && matches.back() == rules_.size();
    if (opens_python) matches = matches.first(matches.size() - 1);

    auto kind = PythonReader::LineKind::kOther;
    if (opens_python || stream.python.busy(now_)) kind = stream.python.Read(line, now_);
    if (kind != PythonReader::LineKind::kOther) count_steps_until_ = now_.steps + kStepsToOutlive;
    const auto is_noise = [&](size_t index) { return rules_[index]->rank == Rank::kNoise; };
    if (kind == PythonReader::LineKind::kCode || std::ranges::any_of(matches, is_noise)) {
      for (const size_t index : matches) {
        if (rules_[index]->rank == Rank::kOmen) Record(line, /*handled=*/false, sightings_[index]);
      }
      return;
    }

    if (!matches.empty()) {
      const bool raised = kind == PythonReader::LineKind::kException;
      const bool handled = !raised && ReadsAsHandled(line.text);
      for (const size_t index : matches) {
        const bool idle_talk =
            !raised && rules_[index]->rank == Rank::kGuess && !ReadsAsError(line.text);
        Record(line, handled || idle_talk, sightings_[index]);
      }
    } else if (kind == PythonReader::LineKind::kOther && now_.steps < count_steps_until_ &&
               RE2::PartialMatch(line.text, *kTrainingStep)) {
      ++now_.steps;
    }
    if (!line.continues_another() && std::ranges::any_of(line.text, absl::ascii_isalpha)) {
      stream.last_words.Assign(line);
      stream.last_words_line = now_.line;
    }
  }

  void Record(const Line& line, bool handled, Sighting& sighting) {
    const bool is_live =
        sighting.position.line != 0 && now_.steps - sighting.position.steps < kStepsToOutlive;
    if (is_live && handled && !sighting.handled) return;
    if (!is_live || sighting.handled) sighting.first_line = now_.line;
    sighting.line.Assign(line);
    sighting.position = now_;
    sighting.handled = handled;
    count_steps_until_ = now_.steps + kStepsToOutlive;
  }

  RuleMatch Describe(size_t index) {
    const Sighting& sighting = sightings_[index];
    const Line line = sighting.line.get();
    const RE2& pattern = patterns_->Compiled(index);
    std::vector<std::string_view> groups(1 + pattern.NumberOfCapturingGroups());
    pattern.Match(line.text, 0, line.text.size(), RE2::UNANCHORED, groups.data(),
                  static_cast<int>(groups.size()));
    const size_t start = groups[0].data() - line.text.data();

    RuleMatch match = {.rule = rules_[index],
                       .position = sighting.position,
                       .first_line = sighting.first_line,
                       .handled = sighting.handled};
    const size_t quoted_from = start <= 2 * kQuotedLead ? 0 : start - kQuotedLead;
    match.text = quoter_.Quote(line, line.text.substr(quoted_from));
    for (const auto& [group, name] : pattern.CapturingGroupNames()) {
      if (!groups[group].empty()) match.facts[name] = quoter_.Quote(line, groups[group]);
    }
    match.facts.try_emplace("message",
                            quoter_.Quote(line, line.text.substr(ClauseStart(line.text, start))));
    return match;
  }

  const Quoter quoter_;
  Stream stdout_{PythonReader(&quoter_)};
  Stream stderr_{PythonReader(&quoter_)};
  RankReader ranks_;
  // These three are filled at the first line, and share their indices.
  std::vector<const Rule*> rules_;
  std::vector<Sighting> sightings_;
  std::optional<PatternSet> patterns_;
  Position now_;
  // Recognising a step costs more than all the rest, so it is done only just after a finding.
  int64_t count_steps_until_ = 0;
};

OutputScanner::OutputScanner(std::string workdir,
                             std::vector<std::pair<std::string, std::string>> secrets)
    : state_(std::make_unique<State>(std::move(workdir), std::move(secrets))) {}
OutputScanner::OutputScanner(OutputScanner&&) noexcept = default;
OutputScanner& OutputScanner::operator=(OutputScanner&&) noexcept = default;
OutputScanner::~OutputScanner() = default;

void OutputScanner::Feed(LogStream stream, std::string_view bytes) {
  if (stream == LogStream::kStdout || stream == LogStream::kStderr) state_->Feed(stream, bytes);
}

OutputFindings OutputScanner::Finish() && { return state_->Finish(); }

}  // namespace trainshed::worker
