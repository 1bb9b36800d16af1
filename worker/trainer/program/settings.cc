#include "worker/trainer/program/settings.h"

#include <getopt.h>

#include <array>
#include <cstdlib>

#include "absl/strings/numbers.h"
#include "absl/strings/str_format.h"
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

NamedPath Locate(std::string_view word) {
  const bool is_input = absl::ConsumePrefix(&word, kTrainerInputPrefix);
  return {absl::StrCat(is_input ? EnvironmentValue("TRAINSHED_INPUT_DIR") + "/" : "", word),
          Printable(word, 300)};
}

struct Given {
  Settings settings;
  std::optional<NamedPath> targets;
  std::optional<NamedPath> validation_targets;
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

template <ArrayPaths Settings::* kField>
absl::Status AddInput(const char* value, Given& given) {
  (given.settings.*kField).push_back(Locate(value));
  return absl::OkStatus();
}

template <std::optional<NamedPath> Given::* kField>
absl::Status SetTargets(const char* value, Given& given) {
  if (given.*kField) {
    return absl::UnimplementedError("is a second array of targets, and the trainer takes one");
  }
  given.*kField = Locate(value);
  return absl::OkStatus();
}

constexpr auto kFlags = std::to_array<Flag>({
    {"x", "ARRAY", "The inputs: FILE.npy, FILE.npz or FILE.npz:KEY, once for each",
     AddInput<&Settings::training>},
    {"y", "ARRAY", "The targets", SetTargets<&Given::targets>},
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
    {"validation-x", "ARRAY", "Inputs to validate on instead", AddInput<&Settings::validation>},
    {"validation-y", "ARRAY", "Their targets", SetTargets<&Given::validation_targets>},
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
    absl::StrAppendFormat(&text, "  --%-22s%s\n", form, flag.help);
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

}  // namespace

absl::StatusOr<Settings> ReadSettings(int argc, char** argv) {
  Given given;
  Settings& settings = given.settings;
  RETURN_IF_ERROR(ReadFlags(argc, argv, given));
  if (given.help) settings.text = Help();
  if (!settings.text.empty()) return std::move(settings);

  if (argc - optind != 1) return BadInput("name one model, as a .keras file");
  settings.model = Locate(argv[optind]);
  if (settings.training.empty() || !given.targets) return BadInput("both --x and --y are needed");
  settings.training.push_back(*given.targets);
  if (!settings.validation.empty() || given.validation_targets) {
    if (!given.validation_targets || settings.validation.size() + 1 != settings.training.size()) {
      return BadInput("validation needs a --validation-x for each --x, and a --validation-y");
    }
    if (settings.validation_split > 0) {
      return BadInput("--validation-split cannot be combined with --validation-x");
    }
    settings.validation.push_back(*given.validation_targets);
  }
  settings.epochs = std::max(settings.epochs, settings.initial_epoch);
  RETURN_IF_ERROR(ReadEnvironment(settings));
  return std::move(settings);
}

}  // namespace trainshed::trainer
