#include "worker/diagnosis/wording.h"

#include <array>
#include <csignal>
#include <utility>

#include "absl/strings/match.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_replace.h"
#include "absl/strings/strip.h"
#include "base/text.h"
#include "re2/re2.h"
#include "worker/diagnosis/quoter.h"

namespace trainshed::worker {
namespace {

// Empty if it is not known.
std::string Show(const Facts& facts, std::string_view name) {
  if (name == "asked" || name == "free" || name == "total") {
    const std::optional<Bytes> size = SizeFact(facts, name);
    return size ? FormatSize(*size) : "";
  }
  if (name == "signal") {
    const std::optional<int> signal = SignalFact(facts);
    return signal ? SignalName(*signal) : "";
  }
  const auto fact = facts.find(name);
  if (fact == facts.end()) return "";
  if (int64_t millis = 0; name == "millis" && absl::SimpleAtoi(fact->second, &millis)) {
    return trainshed::FormatDuration(absl::Milliseconds(millis));
  }
  std::string_view text = FirstSentence(absl::StripPrefix(fact->second, ": "));
  // A message inside JSON loses its closing quote with its later sentences.
  if (text.starts_with('"') && text.rfind('"') == 0) text.remove_prefix(1);
  return std::string(text);
}

}  // namespace

std::string Expand(std::string_view form, const Facts& facts) {
  std::string text;
  size_t part_start = 0;
  bool part_known = true;
  for (size_t at = 0; at < form.size(); ++at) {
    if (form[at] == '[') {
      part_start = text.size();
      part_known = true;
    } else if (form[at] == ']') {
      if (!part_known) text.resize(part_start);
    } else if (form[at] == '{') {
      const std::string_view name = form.substr(at + 1, form.find('}', at) - at - 1);
      const std::string value = Show(facts, name);
      part_known &= !value.empty();
      text += value.empty() ? "?" : value;
      at += name.size() + 1;
    } else {
      text += form[at];
    }
  }
  return text;
}

std::optional<Bytes> SizeFact(const Facts& facts, std::string_view name) {
  const auto fact = facts.find(name);
  if (fact == facts.end()) return std::nullopt;
  const std::string text = absl::StrReplaceAll(fact->second, {{",", ""}});
  if (const absl::StatusOr<Bytes> size = ParseSize(text); size.ok()) return *size;
  Bytes bytes = 0;
  if (absl::SimpleAtoi(text, &bytes)) return bytes;
  return std::nullopt;
}

std::optional<int> SignalFact(const Facts& facts) {
  static constexpr auto kDescriptions = std::to_array<std::pair<std::string_view, int>>({
      {"fault", SIGSEGV},
      {"Bus error", SIGBUS},
      {"Illegal", SIGILL},
      {"Floating", SIGFPE},
      {"Aborted", SIGABRT},
      {"Killed", SIGKILL},
      {"Terminated", SIGTERM},
  });
  const auto fact = facts.find("signal");
  if (fact == facts.end()) return std::nullopt;
  if (int number = 0; absl::SimpleAtoi(fact->second, &number)) return number;
  for (const auto& [description, signal] : kDescriptions) {
    if (absl::StrContainsIgnoreCase(fact->second, description) ||
        fact->second == SignalName(signal)) {
      return signal;
    }
  }
  return std::nullopt;
}

std::string_view UsualAdvice(Cause cause) {
  switch (cause) {
    case Cause::kNone:
      return "";
    case Cause::kHostOom:
      return "Use smaller batches or fewer loader workers, or read the data in pieces. A script "
             "that reads TRAINSHED_MICROBATCH can be shrunk for you with --microbatch.";
    case Cause::kDeviceOom:
      return "Use smaller batches or mixed precision, and check what else holds the GPU. A script "
             "that reads TRAINSHED_MICROBATCH can be shrunk for you with --microbatch.";
    case Cause::kNativeCrash:
      return "Nothing points to a lack of memory, so a smaller batch is unlikely to help. If it "
             "recurs, replace that operation or try another version of the library behind it.";
    case Cause::kHang:
      return "Look for a deadlock or a read that never returns. If the job is rightly this quiet, "
             "print its progress or raise --hang-timeout.";
    case Cause::kCollectiveFailure:
      return "Check that every rank is alive and makes the same collective calls in the same "
             "order. With --env NCCL_DEBUG=INFO, NCCL says more.";
    case Cause::kKilled:
      return "Find what sent the signal: a person, a script or an OOM daemon. With checkpoints in "
             "--checkpoint-dir, a retry loses little.";
    case Cause::kDeviceFault:
      return "If it recurs in different places, check the GPU and the kernel's log.";
    case Cause::kKernelUnavailable:
      return "Change that operation's shape or data type, try another version of the framework, "
             "or run the job on the CPU: --fallback-cpu does so after this error.";
    case Cause::kDevicePlacement:
      return "Move the model, its inputs and any restored optimizer state to the same device.";
    case Cause::kDriverMismatch:
      return "Upgrade the driver, or install a build of the framework that suits it. With "
             "--fallback-cpu the job runs on the CPU meanwhile.";
    case Cause::kUserError:
      return "Fix the program or its input: running it again would fail in the same way.";
    case Cause::kMissingDependency:
      return "Install what is missing where the job runs.";
    case Cause::kDiskFull:
      return "Free some space, keep fewer checkpoints, or write to another disk.";
    case Cause::kShmExhausted:
      return "Enlarge /dev/shm (in Docker, --shm-size), or use fewer loader workers.";
    case Cause::kTimeout:
      return "Go on from its checkpoints with `trainshed resume ID`, and a larger --timeout if "
             "need be.";
    case Cause::kWorkerLost:
      return "Look in the server's log for what ended the worker.";
    case Cause::kCancelled:
      return "Go on from its checkpoints with `trainshed resume ID`, or start again with "
             "`trainshed rerun ID`.";
    case Cause::kPreempted:
      return "";
    case Cause::kTransientIo:
      return "Such errors usually pass. If this one does not, check the server or disk that it "
             "names, or download the data before the job starts.";
  }
  return "";
}

std::string WithoutParticulars(std::string_view text) {
  // A digit or two at the end of a word are part of a name, as in conv1.
  static constexpr LazyRE2 kParticular = {
      R"(\btmp\w+|\b[0-9a-f-]{8,}\b|\b\d[\w.+-]*(?: [KMGT]?i?B\b)?|\w*\d\w*\d\w*\d\w*)"};
  std::string general(text);
  RE2::GlobalReplace(&general, *kParticular, "#");
  return general;
}

}  // namespace trainshed::worker
