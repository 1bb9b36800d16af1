#include "worker/trainer/program/settings.h"

#include <getopt.h>

#include <array>
#include <cmath>
#include <cstdlib>

#include "absl/strings/numbers.h"
#include "absl/strings/str_format.h"
#include "absl/strings/str_split.h"
#include "absl/strings/strip.h"
#include "base/status_macros.h"
#include "base/text.h"
#include "base/trainer_protocol.h"
#include "worker/trainer/files/errors.h"

namespace trainshed::trainer {
namespace {

constexpr int64_t kLargestCount = 1'000'000'000;

std::string EnvironmentValue(const char* name) {
  const char* value = std::getenv(name);
  return value == nullptr ? "" : value;
}

struct Given {
  Settings settings;
  bool help = false;
};

struct Flag {
  const char* name;
  // Null for a flag that takes no value.
  const char* value_name;
  const char* help;
  absl::Status (*apply)(const char* value, Given& given);
};

template <int64_t Settings::* kField, int64_t kLeast>
absl::Status SetCount(const char* value, Given& given) {
  int64_t& count = given.settings.*kField;
  if (absl::SimpleAtoi(value, &count) && count >= kLeast && count <= kLargestCount) {
    return absl::OkStatus();
  }
  return BadInput("is not a whole number from ", kLeast, " to ", kLargestCount);
}

template <bool Settings::* kField, bool kValue>
absl::Status SetSwitch(const char* /*value*/, Given& given) {
  given.settings.*kField = kValue;
  return absl::OkStatus();
}

template <Path Settings::* kField>
absl::Status SetPath(const char* value, Given& given) {
  given.settings.*kField = value;
  return *value == '\0' ? BadInput("is not a path") : absl::OkStatus();
}

template <ArrayPaths Settings::* kData, std::vector<NamedPath> ArrayPaths::* kPart>
absl::Status AddArray(const char* value, Given& given) {
  (given.settings.*kData.*kPart).push_back(Locate(value));
  return absl::OkStatus();
}

absl::Status AddClassWeights(const char* value, Given& given) {
  for (const std::string_view entry : absl::StrSplit(value, ',')) {
    const std::pair<std::string_view, std::string_view> parts =
        absl::StrSplit(entry, absl::MaxSplits(':', 1));
    int64_t label = 0;
    float weight = 0;
    if (!absl::SimpleAtoi(parts.first, &label) || !absl::SimpleAtof(parts.second, &weight) ||
        !std::isfinite(weight)) {
      return BadInput("is not a list of CLASS:WEIGHT, such as 0:1,1:4.5");
    }
    if (!given.settings.class_weights.emplace(label, weight).second) {
      return BadInput("gives class ", label, " a second weight");
    }
  }
  return absl::OkStatus();
}

constexpr auto kFlags = std::to_array<Flag>({
    {"x", "ARRAY", "The inputs: [NAME=]FILE.npy, FILE.npz or FILE.npz:KEY, once for each",
     AddArray<&Settings::training, &ArrayPaths::inputs>},
    {"y", "ARRAY", "The targets, once for each output",
     AddArray<&Settings::training, &ArrayPaths::targets>},
    {"sample-weight", "ARRAY", "Weights of examples or steps: once, or once for each output",
     AddArray<&Settings::training, &ArrayPaths::sample_weights>},
    {"class-weight", "LIST", "Weights of classes in training, such as 0:1,1:4.5", AddClassWeights},
    {"epochs", "N", "The epoch to stop after (default 1)", SetCount<&Settings::epochs, 0>},
    {"initial-epoch", "N", "Epochs that are done already", SetCount<&Settings::initial_epoch, 0>},
    {"batch-size", "N", "Examples for each update (default 32)",
     SetCount<&Settings::batch_size, 1>},
    {"validation-split", "F", "Validate on this fraction, taken from the end",
     [](const char* value, Given& given) {
       double& split = given.settings.validation_split;
       return absl::SimpleAtod(value, &split) && split >= 0 && split < 1
                  ? absl::OkStatus()
                  : BadInput("is not a fraction from 0 to below 1, such as 0.2");
     }},
    {"validation-x", "ARRAY", "Inputs to validate on instead",
     AddArray<&Settings::validation, &ArrayPaths::inputs>},
    {"validation-y", "ARRAY", "Their targets",
     AddArray<&Settings::validation, &ArrayPaths::targets>},
    {"validation-sample-weight", "ARRAY", "Their weights",
     AddArray<&Settings::validation, &ArrayPaths::sample_weights>},
    {"keras-backend", "NAME", "The one to follow where they differ: tensorflow, jax or torch",
     [](const char* value, Given& given) {
       given.settings.keras_backend = KerasBackendNamed(value);
       return given.settings.keras_backend ? absl::OkStatus()
                                           : BadInput("is not tensorflow, jax or torch");
     }},
    {"driven", "JSON", "Take batches of these shapes from trainshed.fit, on standard input",
     [](const char* value, Given& given) {
       given.settings.driven = value;
       return absl::OkStatus();
     }},
    {"no-shuffle", nullptr, "Keep the examples in order", SetSwitch<&Settings::shuffle, false>},
    {"seed", "N", "Fixes the order and all random layers",
     [](const char* value, Given& given) {
       return absl::SimpleAtoi(value, &given.settings.seed.emplace())
                  ? absl::OkStatus()
                  : BadInput("is not a whole number from 0 up");
     }},
    {"output", "FILE", "The trained model (default: model.keras in TRAINSHED_OUTPUT_DIR)",
     SetPath<&Settings::output>},
    {"history", "FILE", "The history, as JSON (without --output: history.json there)",
     SetPath<&Settings::history>},
    {"checkpoint-steps", "N", "Save in TRAINSHED_CHECKPOINT_DIR every N steps, and not by time",
     SetCount<&Settings::checkpoint_steps, 1>},
    {"no-bar", nullptr, "Print one line for each epoch", SetSwitch<&Settings::bar, false>},
    {"quiet", nullptr, "Print no progress", SetSwitch<&Settings::quiet, true>},
    {"folder", "PATH", "Where relative paths start", SetPath<&Settings::folder>},
    {"plan", nullptr, "Check the files, and print the memory needed as JSON",
     SetSwitch<&Settings::plan_only, true>},
    {"help", nullptr, "Print this help",
     [](const char*, Given& given) {
       given.help = true;
       return absl::OkStatus();
     }},
    {"version", nullptr, "Print the version",
     [](const char*, Given& given) {
       given.settings.text = "trainshed-trainer " TRAINSHED_VERSION "\n";
       return absl::OkStatus();
     }},
});

std::string Help() {
  std::string text =
      "Trains a compiled Keras model. `trainshed fit` runs it as a job.\n\n"
      "trainshed-trainer MODEL.keras --x ARRAY --y ARRAY [OPTIONS]\n\n";
  for (const Flag& flag : kFlags) {
    const std::string form =
        absl::StrCat(flag.name, " ", absl::NullSafeStringView(flag.value_name));
    absl::StrAppendFormat(&text, "  --%-22s %s\n", form, flag.help);
  }
  return text;
}

absl::Status ReadFlags(int argc, char** argv, Given& given) {
  // Each needs a number of its own, or getopt takes an ambiguous abbreviation for the first.
  constexpr int kFirstNumber = 256;
  std::array<option, kFlags.size() + 1> table{};
  for (int i = 0; i < std::ssize(kFlags); ++i) {
    table[i] = {kFlags[i].name, kFlags[i].value_name == nullptr ? no_argument : required_argument,
                nullptr, kFirstNumber + i};
  }
  optind = 0;
  while (true) {
    const int found = getopt_long(argc, argv, ":", table.data(), nullptr);
    if (found == -1) return absl::OkStatus();
    if (found == ':') return BadInput(Printable(argv[optind - 1]), " needs a value");
    if (found < kFirstNumber) {
      const bool is_short = optopt > 0 && optopt < kFirstNumber;
      return BadInput("unknown flag ",
                      Printable(is_short ? absl::StrFormat("-%c", optopt) : argv[optind - 1]));
    }
    const Flag& flag = kFlags[found - kFirstNumber];
    if (const absl::Status status = flag.apply(optarg, given); !status.ok()) {
      return {status.code(),
              absl::StrCat("--", flag.name, ": '", Printable(optarg), "' ", status.message())};
    }
  }
}

// Unset or 0: `limit` stays as it is.
absl::Status ReadLimit(const char* name, int64_t& limit) {
  const std::string text = EnvironmentValue(name);
  int64_t number = 0;
  if (!text.empty() && (!absl::SimpleAtoi(text, &number) || number < 0)) {
    return BadInput(name, " is '", Printable(text), "', and not a whole number");
  }
  if (number > 0) limit = number;
  return absl::OkStatus();
}

absl::Status ReadEnvironment(Settings& settings) {
  if (const Path folder = EnvironmentValue("TRAINSHED_OUTPUT_DIR");
      !folder.empty() && settings.output.empty()) {
    settings.output = folder / kTrainedModelFile;
    if (settings.history.empty()) settings.history = folder / kHistoryFile;
  }
  settings.metrics = EnvironmentValue("TRAINSHED_METRICS");
  settings.checkpoint_folder = EnvironmentValue("TRAINSHED_CHECKPOINT_DIR");
  // Unlike /tmp, a folder for checkpoints is on a disk.
  settings.scratch_folder = settings.checkpoint_folder;
  if (settings.scratch_folder.empty()) settings.scratch_folder = EnvironmentValue("TMPDIR");
  if (settings.scratch_folder.empty()) settings.scratch_folder = "/tmp";
  if (const std::string device = EnvironmentValue("TRAINSHED_DEVICE"); !device.empty()) {
    settings.device = device;
  }
  RETURN_IF_ERROR(ReadLimit("TRAINSHED_HOST_BUDGET_BYTES", settings.budget.host));
  RETURN_IF_ERROR(ReadLimit("TRAINSHED_DEVICE_BUDGET_BYTES", settings.budget.device));
  return ReadLimit("TRAINSHED_MICROBATCH", settings.micro_batch_limit);
}

absl::Status CheckArrayFlags(const Settings& settings) {
  const ArrayPaths &training = settings.training, &validation = settings.validation;
  if (settings.driven.empty() && (training.inputs.empty() || training.targets.empty())) {
    return BadInput("both --x and --y are needed");
  }
  if (!settings.class_weights.empty() && !training.sample_weights.empty()) {
    return BadInput("--class-weight cannot be combined with --sample-weight");
  }
  if (validation.inputs.empty() && validation.targets.empty() &&
      validation.sample_weights.empty()) {
    return absl::OkStatus();
  }
  if (validation.inputs.size() != training.inputs.size() ||
      validation.targets.size() != training.targets.size()) {
    return BadInput(
        "validation needs a --validation-x for each --x, and a --validation-y for each --y");
  }
  if (settings.validation_split == 0) return absl::OkStatus();
  return BadInput("--validation-split cannot be combined with --validation-x");
}

}  // namespace

NamedPath Locate(std::string_view word) {
  const bool is_input = absl::ConsumePrefix(&word, kTrainerInputPrefix);
  return {absl::StrCat(is_input ? EnvironmentValue("TRAINSHED_INPUT_DIR") + "/" : "", word),
          Printable(word, 300)};
}

absl::StatusOr<Settings> ReadSettings(int argc, char** argv) {
  Given given;
  Settings& settings = given.settings;
  RETURN_IF_ERROR(ReadFlags(argc, argv, given));
  if (given.help) settings.text = Help();
  if (!settings.text.empty()) return std::move(settings);

  if (argc - optind != 1) return BadInput("name one model, as a .keras file");
  settings.model = Locate(argv[optind]);
  RETURN_IF_ERROR(CheckArrayFlags(settings));
  settings.epochs = std::max(settings.epochs, settings.initial_epoch);
  RETURN_IF_ERROR(ReadEnvironment(settings));
  return std::move(settings);
}

}  // namespace trainshed::trainer
