#include "client/cli/fit_flags.h"

#include <unistd.h>

#include <algorithm>
#include <array>

#include "absl/strings/str_cat.h"
#include "base/array_names.h"
#include "base/status_macros.h"
#include "base/text.h"
#include "base/trainer_protocol.h"

namespace trainshed {
namespace {

using enum FitFlag::Kind;

constexpr size_t kLongestModelName = 40;

constexpr auto kFitFlags = std::to_array<FitFlag>({
    {"--x", "ARRAY", "The inputs: [NAME=]FILE.npy, FILE.npz or FILE.npz:KEY (once for each)",
     kArray},
    {"--y", "ARRAY", "The targets (once for each output)", kArray},
    {"--sample-weight", "ARRAY", "Weights of examples or steps (once, or once for each output)",
     kArray},
    {"--class-weight", "LIST", "Weights of classes in training, such as 0:1,1:4.5"},
    {"--epochs", "N", "The epoch to stop after (default 1)"},
    {"--initial-epoch", "N", "Epochs that are done already"},
    {"--batch-size", "N", "Examples for each update (default 32)"},
    {"--validation-split", "F", "Validate on this fraction, taken from the end"},
    {"--validation-x", "ARRAY", "Inputs to validate on instead", kArray},
    {"--validation-y", "ARRAY", "Their targets", kArray},
    {"--validation-sample-weight", "ARRAY", "Their weights", kArray},
    {"--keras-backend", "NAME", "The one to follow where they differ: tensorflow, jax or torch"},
    {"--no-shuffle", "", "Keep the examples in order"},
    {"--seed", "N", "Fixes the order and all random layers"},
    {"--output", "FILE", "Where to save the trained model (default: among the job's results)",
     kResult},
    {"--history", "FILE", "Where to save each epoch's loss and metrics, as JSON", kResult},
    {"--checkpoint-steps", "N", "Save a checkpoint every N steps (default: by time)"},
    {"--no-bar", "", "Print one line for each epoch"},
    {"--quiet", "", "Print no progress"},
});

bool IsMounted(const Path& path, const v1::JobSpec& spec) {
  const std::string with_end = path.lexically_normal().native() + "/";
  return std::ranges::any_of(spec.mounts(), [&](const v1::Mount& mount) {
    return with_end.starts_with(mount.name() + "/");
  });
}

// How the job names the file that the user calls `word`.
std::string PlaceInput(const std::string& word, FitRequest& request) {
  const auto [file, key] = SplitArrayPath(word);
  if (!request.job.upload || IsMounted(file, request.job.spec)) return word;
  std::string name = file.filename().native();
  for (int twin = 2; request.inputs.try_emplace(name, file).first->second != file; ++twin) {
    name = absl::StrCat(twin, "-", file.filename().native());
  }
  return absl::StrCat(kTrainerInputPrefix, name, key ? ":" + *key : "");
}

std::string PlaceArray(const std::string& word, FitRequest& request) {
  const auto [name, path] = SplitArrayName(word);
  return absl::StrCat(name ? *name + "=" : "", PlaceInput(path, request));
}

// So that a slip is found now, and not after hours of training.
absl::Status CheckDestination(const Path& path) {
  std::error_code missing;
  if (!path.has_filename() || std::filesystem::is_directory(path, missing)) {
    return absl::InvalidArgumentError(
        absl::StrCat("cannot write '", Printable(path.native()), "': it is not a file"));
  }
  return access((path.parent_path() / ".").c_str(), W_OK) == 0 ? absl::OkStatus()
                                                               : ErrnoError("write", path);
}

}  // namespace

std::span<const FitFlag> FitFlags() { return kFitFlags; }

absl::StatusOr<FitRequest> MakeFitRequest(const std::string& model,
                                          const std::vector<FitFlagValue>& fit_flags,
                                          const std::vector<JobFlagValue>& job_flags,
                                          TerminalSize terminal, Reach reach) {
  FitRequest request;
  ASSIGN_OR_RETURN(request.job,
                   MakeJobRequest(job_flags, {std::string(kTrainerProgram)}, terminal, reach));
  v1::JobSpec& spec = request.job.spec;
  spec.set_built_in(true);
  // None of the folder's code runs.
  if (spec.name().empty()) {
    spec.set_name("fit " + Printable(Path(model).filename().native(), kLongestModelName));
  }
  for (const auto& [flag, value] : fit_flags) {
    const bool is_model = flag->name == "--output";
    if (is_model) request.output = value;
    if (flag->kind == kResult && request.job.upload) {
      RETURN_IF_ERROR(CheckDestination(value));
      request.results[std::string(is_model ? kTrainedModelFile : kHistoryFile)] = value;
    } else if (flag->value_name.empty()) {
      spec.add_command(flag->name);
    } else {
      spec.add_command(
          absl::StrCat(flag->name, "=", flag->kind == kArray ? PlaceArray(value, request) : value));
    }
  }
  spec.add_command("--");
  spec.add_command(PlaceInput(model, request));
  return request;
}

}  // namespace trainshed
