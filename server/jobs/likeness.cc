#include "server/jobs/likeness.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <map>
#include <optional>
#include <vector>

#include "absl/strings/ascii.h"
#include "absl/strings/match.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_replace.h"
#include "absl/strings/str_split.h"
#include "base/code_fingerprint.h"
#include "base/digest.h"
#include "re2/re2.h"
#include "server/jobs/spec.h"

namespace trainshed::server {
namespace {

// A number whose name has one of these words steers training without sizing anything.
constexpr auto kTuningWords = std::to_array<std::string_view>(
    {"lr", "learning", "seed", "momentum", "decay", "wd", "dropout", "beta1", "beta2", "eps",
     "epsilon", "gamma", "warmup", "smoothing"});
// A sweep gives each run its own.
constexpr auto kLabels = std::to_array<std::string_view>(
    {"out", "output", "outdir", "outputdir", "logdir", "loggingdir", "savedir", "savepath",
     "checkpointdir", "rundir", "runname", "expname", "experimentname"});
// No size, count or multiplier is this small, but learning rates are.
constexpr double kLargestRate = 0.1;

constexpr LazyRE2 kFetchedFolder = {R"(^trainshed-\d+/)"};

std::optional<double> AsNumber(std::string_view text) {
  double number = 0;
  return absl::SimpleAtod(text, &number) && std::isfinite(number) ? std::optional(number)
                                                                  : std::nullopt;
}

// `name` is empty for a value that has none.
bool CostsNoMemory(std::string_view name, std::string_view value) {
  const std::string lower = absl::AsciiStrToLower(name);
  const std::optional<double> number = AsNumber(value);
  if (!number) {
    const std::string label = absl::StrReplaceAll(lower, {{"-", ""}, {"_", ""}});
    return std::ranges::find(kLabels, label) != kLabels.end();
  }
  const double size = std::abs(*number);
  if (size > 0 && (name.empty() ? size < 1 : size <= kLargestRate)) return true;
  const std::vector<std::string_view> words = absl::StrSplit(lower, absl::ByAnyChar("-_.+"));
  return std::ranges::find_first_of(words, kTuningWords) != words.end();
}

void AddCommand(const v1::JobSpec& spec, Hasher& hasher) {
  std::string_view flag;
  for (const std::string& argument : spec.command()) {
    // One argument may be a whole command line, as with `sh -c`.
    for (const std::string_view word : absl::StrSplit(argument, ' ')) {
      const bool is_flag = word.starts_with('-') && !AsNumber(word);
      const size_t equals = word.find('=');
      if (equals != std::string_view::npos) {
        const std::string_view name = word.substr(0, equals);
        hasher.AddField(CostsNoMemory(name, word.substr(equals + 1)) ? name : word);
      } else {
        hasher.AddField(!is_flag && CostsNoMemory(flag, word) ? "" : word);
      }
      flag = is_flag && equals == std::string_view::npos ? word : "";
    }
  }
}

// Only numbers count, so no trace of a secret outlives its job in a profile.
void AddSizingVariables(const v1::JobSpec& spec, Hasher& hasher) {
  constexpr size_t kLongestSize = 7;
  std::map<std::string_view, std::string_view> sizing;
  for (const v1::EnvironmentVariable& variable : spec.environment()) {
    const std::string& name = variable.name();
    const std::string& value = variable.value();
    // Most of what a shell passes on, such as a process ID, has nothing to do with the job.
    const bool meant = !variable.inherited() || absl::StrContainsIgnoreCase(name, "batch");
    if (meant && value.size() <= kLongestSize && AsNumber(value) && !CostsNoMemory(name, value)) {
      sizing[name] = value;
    }
  }
  for (const auto& [name, value] : sizing) hasher.AddField(absl::StrCat(name, "=", value));
}

}  // namespace

std::string SourcesOfUpload(const v1::Manifest& upload, const v1::JobSpec& spec) {
  const Path program = Path(spec.command(0)).lexically_normal();
  Hasher hasher;
  // Two folders are two projects, as they are for jobs that run in place.
  hasher.AddField(spec.origin());
  for (const v1::ManifestEntry& entry : upload.entries()) {
    if (!entry.has_digest() || !(IsFingerprinted(entry.path()) || program == entry.path()))
      continue;
    // Results that were fetched into the folder are not what the job runs.
    if (RE2::PartialMatch(entry.path(), *kFetchedFolder)) continue;
    hasher.AddField(entry.path());
    hasher.AddField(entry.digest());
  }
  return std::move(hasher).Finish();
}

std::string ProfileKey(std::string_view owner, const v1::JobSpec& spec, std::string_view sources) {
  Hasher hasher;
  hasher.AddField(owner);
  hasher.AddField(sources);
  hasher.AddField(spec.likeness());
  hasher.AddField(spec.workdir());
  hasher.AddField(spec.python());
  if (!spec.image().empty()) hasher.AddField(spec.image());
  if (spec.has_packages()) hasher.AddField(Redact(spec).packages().SerializeAsString());
  hasher.AddField(absl::StrCat(spec.microbatch(), " ", std::max(1, spec.gpu().count())));
  // A model that is sharded takes less of each node the more there are.
  if (spec.nodes() > 1) hasher.AddField(absl::StrCat(spec.nodes(), " nodes"));
  AddCommand(spec, hasher);
  AddSizingVariables(spec, hasher);
  return std::move(hasher).Finish();
}

}  // namespace trainshed::server
