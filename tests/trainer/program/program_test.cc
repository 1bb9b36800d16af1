#include <cmath>

#include "base/spawn.h"
#include "gmock/gmock.h"
#include "gtest/gtest.h"
#include "tests/worker/diagnosis/replay.h"
#include "worker/trainer/program/checkpoint.h"
#include "worker/trainer/program/failure.h"
#include "worker/trainer/program/progress.h"

namespace trainshed::trainer {
namespace {

using ::testing::ElementsAre;
using ::testing::HasSubstr;
using ::testing::Pair;

absl::StatusOr<Settings> Read(std::vector<std::string> words) {
  words.insert(words.begin(), {"trainer", "m.keras", "--x", "x.npy", "--y=y.npy"});
  return ReadSettings(static_cast<int>(words.size()), NullTerminated(words).data());
}

TEST(SettingsTest, KeepsEachKindOfArrayInOrder) {
  const Settings settings =
      Read({"--y=z.npy", "--x=b.npz:key", "--validation-split", ".25", "--class-weight=3:0.5,-1:0"})
          .value();
  EXPECT_EQ(settings.training.inputs.at(1).path, "b.npz:key");
  EXPECT_EQ(settings.training.targets.at(1).path, "z.npy");
  EXPECT_THAT(settings.class_weights, ElementsAre(Pair(-1, 0), Pair(3, 0.5)));
  EXPECT_EQ(settings.validation_split, 0.25);
}

TEST(SettingsTest, NamesWhatIsWrong) {
  const std::vector<std::pair<std::vector<std::string>, std::string>> cases = {
      {{"--epochs=1.5"}, "--epochs: '1.5' is not a whole number"},
      {{"--batch-size=0"}, "from 1 to"},
      {{"--validation-split=nan"}, "not a fraction"},
      {{"--validation-split=20%"}, "not a fraction"},
      {{"--validation-split=1"}, "not a fraction"},
      {{"--seed=-1"}, "from 0 up"},
      {{"--seed"}, "--seed needs a value"},
      {{"--validation=1"}, "unknown flag --validation"},
      {{"-qz"}, "unknown flag -q"},
      {{"other.keras"}, "one model"},
      {{"--class-weight=1"}, "not a list of CLASS:WEIGHT"},
      {{"--class-weight=0:inf"}, "not a list of CLASS:WEIGHT"},
      {{"--class-weight=0:1,0:2"}, "class 0 a second weight"},
      {{"--class-weight=0:1", "--sample-weight=w.npy"}, "cannot be combined"},
      {{"--validation-sample-weight=w.npy"}, "--validation-x"},
      {{"--keras-backend=numpy"}, "not tensorflow, jax or torch"},
      {{"--validation-x=v.npy"}, "--validation-y"},
  };
  for (const auto& [words, problem] : cases) {
    EXPECT_THAT(Read(words).status().message(), HasSubstr(problem));
  }
}

TEST(RunStateTest, ComesBackWithTheSameBits) {
  RunState state{.identity = "run", .seed = ~uint64_t{0}, .micro_batch = 4, .position = {2, 7}};
  state.totals = {{.gradient_scale = 1.0F / 3}, {{1, 2}, {0.1, 4}}};
  state.history = {{{{"loss", 0.1 + 0.2}, {"odd", NAN}}, 1.5}};
  const RunState back = ParseRunState(Serialize(state)).value();
  EXPECT_EQ(Serialize(back), Serialize(state));
  EXPECT_EQ(back.seed, state.seed);
  EXPECT_EQ(back.position.batch, 7);
  EXPECT_EQ(back.totals.loss.gradient_scale, 1.0F / 3);
  EXPECT_EQ(back.totals.tallies.at(1).sum, 0.1);
  EXPECT_EQ(back.history.at(0).logs.at("loss"), 0.1 + 0.2);
  EXPECT_TRUE(std::isnan(back.history.at(0).logs.at("odd")));
}

TEST(RunStateTest, ReadsTheFirstFormat) {
  const std::string zero(16, '0'), two = "0000000000000040", three = "0000000000000840";
  const std::string totals =
      zero + zero + three + two + two + three + std::string(size_t{16} * 16, '0');
  const RunState state =
      ParseRunState(R"({"format": 1, "identity": "run", "seed": 1, "earlier_steps": 0, "epoch": 1,
                        "micro_batch": 4, "batch": 2, "seconds": 0, "history": [], "totals": ")" +
                    totals + "\"}")
          .value();
  const Model model{.losses = {{}}, .metrics = {{.name = "accuracy"}}};
  EXPECT_THAT(ScoresOf(model, state.totals).logs,
              ElementsAre(Pair("accuracy", 2.0 / 3), Pair("loss", 1.5)));
}

TEST(CheckpointPaceTest, GrowsWithTheRunAndWithTheCostOfSaving) {
  const auto at = [](double seconds) { return absl::UnixEpoch() + absl::Seconds(seconds); };
  CheckpointPace pace(at(0), KiB(1));
  EXPECT_FALSE(pace.IsDue(at(0.4)));
  EXPECT_TRUE(pace.IsDue(at(0.6)));
  pace.NoteSave(at(99.99), at(100));
  EXPECT_FALSE(pace.IsDue(at(109)));
  EXPECT_TRUE(pace.IsDue(at(111)));
  pace.NoteSave(at(111), at(115));
  EXPECT_FALSE(pace.IsDue(at(200)));
  pace.NoteSave(at(90'000), at(90'001));
  EXPECT_TRUE(pace.IsDue(at(90'302)));
}

TEST(ProgressTest, ReadsLikeKeras) {
  const Logs logs = {{"loss", 0.00025}, {"accuracy", 0.5}};
  EXPECT_EQ(FormatProgress(3, 10, 30, logs, true),
            " 3/10 ━━━━━━               1:10 10s/step - accuracy: 0.5000 - loss: 2.5000e-04");
  EXPECT_EQ(FormatProgress(10, 10, 0.02, {}, false), "10/10 - 0s - 2ms/step");
}

TEST(FailureTest, TheWorkerFindsTheCauseWhateverTheMessageQuotes) {
  const std::string message = "the file 'CUDA out of memory.npy' is odd";
  const auto from = [&](absl::StatusCode code, std::string_view device) {
    return FromBackend({code, message}, device);
  };
  using enum absl::StatusCode;
  const std::vector<std::pair<absl::Status, Cause>> cases = {
      {{kNotFound, message}, Cause::kUserError},
      {{kUnimplemented, message}, Cause::kUserError},
      {{kResourceExhausted, message}, Cause::kDiskFull},
      {from(kResourceExhausted, "cpu"), Cause::kHostOom},
      {from(kResourceExhausted, "hip"), Cause::kDeviceOom},
      {from(kUnimplemented, "cuda"), Cause::kKernelUnavailable},
      {from(kFailedPrecondition, "cuda"), Cause::kDriverMismatch},
      {from(kNotFound, "cuda"), Cause::kMissingDependency},
      {from(kInternal, "cuda"), Cause::kDeviceFault},
      {from(kInternal, "cpu"), Cause::kNativeCrash},
  };
  for (const auto& [status, cause] : cases) {
    const worker::Diagnosis diagnosis =
        worker::Replay(absl::StrCat("trainshed-trainer: ", LastWords(status), "\n"));
    EXPECT_EQ(CauseName(diagnosis.cause), CauseName(cause)) << status;
    EXPECT_THAT(diagnosis.summary, HasSubstr(message));
  }
}

}  // namespace
}  // namespace trainshed::trainer
