#include "worker/diagnosis/python_reader.h"

#include <algorithm>
#include <initializer_list>
#include <iterator>
#include <utility>

#include "absl/strings/ascii.h"
#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/strip.h"
#include "re2/re2.h"
#include "worker/diagnosis/rank_reader.h"

namespace trainshed::worker {
namespace {

constexpr size_t kMostKept = 32;
constexpr size_t kMostSpeakers = 64;
// How many lines of other output may come between two lines of a traceback.
constexpr int64_t kPatience = 50;

// What torchrun, mpirun, Ray, srun and Python's exception groups put before each line.
constexpr LazyRE2 kLabel = {
    R"(((?:\[[^\]]{1,40}\](?:<std\w+>)?: ?|\([^)]{0,60}pid=[^)]{1,40}\) | ?\d{1,4}: | +\)"
    R"(| ){1,3}))",
    RE2::Latin1};
constexpr LazyRE2 kFrame = {R"re(File "([^"]+)", line (\d+))re", RE2::Latin1};
constexpr LazyRE2 kErrorName = {R"(^(?:\w+\.)*(\w*(?:Error|Exception))(?::|$))", RE2::Latin1};
// Straight after a frame, any class's name will do.
constexpr LazyRE2 kClassName = {R"(^(?:[\w<>]+\.)*(_?[A-Z]+[a-z]\w*|error|timeout)(?:: |:?$))",
                                RE2::Latin1};
// TensorFlow's preamble to what went wrong in a graph.
constexpr LazyRE2 kPreamble = {
    R"(^(?:Detected at node|Node: |\d+ root error|[=-]{3}|<stack trace))", RE2::Latin1};

bool ContainsAny(std::string_view text, std::initializer_list<std::string_view> parts) {
  return std::ranges::any_of(parts, [&](auto part) { return absl::StrContains(text, part); });
}

template <typename Entry>
Entry* FindAtLine(std::vector<Entry>& entries, int64_t line) {
  const auto found =
      std::ranges::find(entries, line, [](const Entry& entry) { return entry.position.line; });
  return found == entries.end() ? nullptr : &*found;
}

template <typename Entry>
void Keep(std::vector<Entry>& entries, Entry entry) {
  if (entries.size() == kMostKept) entries.erase(entries.begin());
  entries.push_back(std::move(entry));
}

template <typename Entry>
void MergeInto(std::vector<Entry>& all, std::vector<Entry> more) {
  std::ranges::move(more, std::back_inserter(all));
  std::ranges::sort(all, {}, [](const Entry& entry) { return entry.position.line; });
}

}  // namespace

bool IsUsersFile(std::string_view file) {
  if (file.starts_with('<')) return file == "<string>" || file == "<stdin>";
  const bool launcher = absl::StrContains(file, "/bin/") && !file.ends_with(".py");
  return !launcher && !file.ends_with(".pyx") && !file.ends_with(".pxi") &&
         !ContainsAny(file, {"site-packages", "dist-packages", "/lib/python", "/lib64/python",
                             "__autograph_generated", "/torchinductor_"});
}

PythonReader::LineKind PythonReader::Read(const Line& line, Position now) {
  if (line.continues_another() && !absl::StrContains(line.text, "most recent call ")) {
    return LineKind::kOther;
  }
  std::string_view text = line.text;
  std::string_view label;
  RE2::Consume(&text, *kLabel, &label);
  const size_t margin = text.find_first_not_of(" \t");
  if (margin == std::string_view::npos) return LineKind::kOther;
  const auto indent = static_cast<int>(margin);
  text = absl::StripAsciiWhitespace(text);
  Speaker& speaker = SpeakerFor(label);

  LineKind kind = LineKind::kCode;
  std::string_view file;
  std::string_view number;
  if (text.starts_with("File \"") && RE2::PartialMatch(text, *kFrame, &file, &number)) {
    // A syntax error has a frame and no heading.
    if (speaker.section == Section::kOutside) {
      speaker.section = Section::kBareFrames;
      speaker.start = now.line;
      speaker.location.clear();
    }
    ReadFrame(line, file, number, speaker);
    speaker.frame_indent = speaker.section == Section::kDump ? -1 : indent;
  } else if (speaker.frame_indent >= 0 && indent > speaker.frame_indent) {
    // The frame's source.
  } else if (ReadHeading(text, now, speaker)) {
    // A crash's message may stand on the same line.
    kind = LineKind::kOther;
  } else if (ReadException(line, text, now, speaker)) {
    kind = LineKind::kException;
  } else {
    if (speaker.wants_detail) ReadDetail(line, text, now, speaker);
    if (speaker.section == Section::kBareFrames) speaker.section = Section::kOutside;
    if (!text.starts_with("[Previous line repeated")) speaker.frame_indent = -1;
    return LineKind::kOther;
  }
  busy_until_ = now.line + kPatience;
  return kind;
}

void PythonReader::MoveTo(OutputFindings& findings) && {
  MergeInto(findings.exceptions, std::move(exceptions_));
  MergeInto(findings.dumps, std::move(dumps_));
}

PythonReader::Speaker& PythonReader::SpeakerFor(std::string_view label) {
  if (const auto found = speakers_.find(label); found != speakers_.end()) return found->second;
  if (speakers_.size() == kMostSpeakers) {
    // Time stamps pass for labels too, so make room by forgetting the quietest.
    speakers_.erase(std::ranges::min_element(speakers_, {},
                                             [](const auto& entry) { return entry.second.start; }));
  }
  return speakers_[std::string(label)];
}

bool PythonReader::ReadHeading(std::string_view text, Position now, Speaker& speaker) {
  if (absl::StrContains(text, "Traceback (most recent call last)")) {
    speaker.section = Section::kTraceback;
    speaker.start = now.line;
    speaker.location.clear();
    speaker.wants_detail = false;
  } else if (absl::StrContains(text, "(most recent call first)") &&
             ContainsAny(text, {"hread 0x", "Stack ("})) {
    // A dump holds each thread of a process; a gap or a second current thread means a new process.
    const bool current = !absl::StrContains(text, "Thread 0x");
    if (speaker.section != Section::kDump || !busy(now) || (current && speaker.current_thread)) {
      Keep(dumps_, {.position = now});
      speaker.dump_line = now.line;
      speaker.current_thread = false;
    }
    speaker.section = Section::kDump;
    speaker.start = now.line;
    // Without a current thread, the main one says most, and it comes last.
    const StackDump* dump = FindAtLine(dumps_, speaker.dump_line);
    if (!speaker.current_thread || dump == nullptr || dump->location.empty()) {
      speaker.location.clear();
    }
    speaker.current_thread |= current;
  } else if (text.starts_with("Fatal Python error")) {
    speaker.section = Section::kOutside;
  } else if (ContainsAny(text, {"handling of the above exception", "above exception was the"})) {
    if (PythonException* previous = FindAtLine(exceptions_, speaker.exception_line)) {
      previous->chained = true;
      speaker.chain_start = previous->chain_start;
    }
    speaker.wants_detail = false;
  } else if (text.starts_with("Exception ignored")) {
    speaker.ignored = true;
  } else {
    return false;
  }
  speaker.frame_indent = -1;
  return true;
}

void PythonReader::ReadFrame(const Line& line, std::string_view file, std::string_view number,
                             Speaker& speaker) {
  StackDump* dump =
      speaker.section == Section::kDump ? FindAtLine(dumps_, speaker.dump_line) : nullptr;
  if (dump != nullptr && file.ends_with("/multiprocessing/process.py") &&
      line.text.ends_with("_bootstrap")) {
    dump->helper = true;
  }
  if (!IsUsersFile(file)) return;
  // A dump lists the deepest frame first. Generated code is called <string> too, so it gives way.
  const bool vague = speaker.location.empty() || speaker.location.starts_with('<');
  if (!vague && (dump != nullptr || file.starts_with('<'))) return;
  if (dump != nullptr && file.starts_with('<') && !speaker.location.empty()) return;
  speaker.location = absl::StrCat(absl::StripPrefix(quoter_->Quote(line, file), "./"), ":",
                                  quoter_->Quote(line, number));
  if (dump != nullptr) dump->location = speaker.location;
}

bool PythonReader::ReadException(const Line& line, std::string_view text, Position now,
                                 Speaker& speaker) {
  const bool after_frame = speaker.section == Section::kTraceback && speaker.frame_indent >= 0;
  std::string_view type;
  if (!RE2::PartialMatch(text, after_frame ? *kClassName : *kErrorName, &type)) return false;
  // Programs in any language print "Error: ...".
  if (type == "Error" && !after_frame) return false;
  const bool has_frames =
      speaker.section == Section::kTraceback || speaker.section == Section::kBareFrames;
  speaker.section = Section::kOutside;
  speaker.frame_indent = -1;
  if (std::exchange(speaker.ignored, false)) return true;

  text.remove_prefix(type.data() - text.data());
  const int64_t chain_start = std::exchange(speaker.chain_start, 0);
  Keep(exceptions_, {.type = quoter_->Quote(line, type),
                     .text = quoter_->Quote(line, text),
                     .location = has_frames ? speaker.location : "",
                     .position = now,
                     .last_line = now.line,
                     .chain_start = chain_start != 0 ? chain_start
                                    : has_frames     ? speaker.start
                                                     : now.line,
                     .rank = RankInLabel(line.text)});
  speaker.exception_line = now.line;
  speaker.wants_detail =
      text.ends_with(':') || absl::StrContains(text, "Exception encountered when calling");
  return true;
}

void PythonReader::ReadDetail(const Line& line, std::string_view text, Position now,
                              Speaker& speaker) {
  if (RE2::PartialMatch(text, *kPreamble)) return;
  speaker.wants_detail = false;
  if (PythonException* exception = FindAtLine(exceptions_, speaker.exception_line)) {
    exception->text =
        absl::StrCat(FirstSentence(exception->text), ": ", quoter_->Quote(line, text));
    exception->last_line = now.line;
  }
}

}  // namespace trainshed::worker
