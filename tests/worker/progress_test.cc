// How far a job has got, from what it prints and reports.
#include <random>
#include <string>
#include <vector>

#include "absl/strings/str_format.h"
#include "gmock/gmock.h"
#include "nlohmann/json.hpp"
#include "worker/progress/progress_watch.h"

namespace trainshed::worker {
namespace {

class ProgressTest : public testing::Test {
 protected:
  void Print(const std::string& text, absl::Duration after = absl::Seconds(1)) {
    watch_.AddOutput(LogStream::kStderr, text);
    Pass(after);
  }

  void Pass(absl::Duration time) {
    now_ += time;
    watch_.Update(now_, [&](std::string_view line) { lines_.emplace_back(line); });
  }

  // As tqdm draws it, at a step a second.
  static std::string Bar(const std::string& label, int count, int total,
                         const std::string& numbers = "") {
    const int left = total - count;
    return absl::StrFormat("\r%s: %3d%%|██▌  | %d/%d [%02d:%02d<%02d:%02d,  1.00it/s%s]", label,
                           100 * count / total, count, total, count / 60, count % 60, left / 60,
                           left % 60, numbers);
  }

  const v1::Progress& progress() const { return watch_.progress(); }

  ProgressWatch watch_;
  absl::Time now_ = absl::UnixEpoch();
  std::vector<std::string> lines_;
};

TEST_F(ProgressTest, ABarGivesStepLossAndTimeLeft) {
  Print(Bar("train", 10, 100, ", loss=0.9"));
  EXPECT_FALSE(progress().has_time_left());
  Print(Bar("train", 20, 100, ", loss=1.5e-3, lr=0.1"), absl::Seconds(5));
  EXPECT_EQ(progress().step(), 20);
  EXPECT_EQ(progress().total_steps(), 100);
  EXPECT_EQ(progress().loss(), 1.5e-3);
  EXPECT_EQ(progress().time_left().seconds(), 40);
  EXPECT_EQ(lines_.back(), "{\"step\":20,\"loss\":0.0015,\"lr\":0.1}\n");
}

TEST_F(ProgressTest, ASlowFirstStepIsNoPartOfThePace) {
  Print(Bar("train", 0, 100));
  Print(Bar("train", 1, 100), absl::Minutes(5));
  Print(Bar("train", 2, 100));
  EXPECT_EQ(progress().time_left().seconds(), 98);
}

TEST_F(ProgressTest, TheTimeLeftTakesInLaterEpochsIfTheirNumberIsKnown) {
  Print(Bar("Epoch 2", 10, 100));
  Print(Bar("Epoch 2", 11, 100));
  EXPECT_TRUE(progress().epoch_only());
  EXPECT_EQ(progress().time_left().seconds(), 89);
  Print(Bar("Epoch 2/5", 12, 100));
  Print(Bar("Epoch 2/5", 13, 100));
  EXPECT_FALSE(progress().epoch_only());
  EXPECT_EQ(progress().time_left().seconds(), 387);
}

TEST_F(ProgressTest, TheTrainingsBarIsFollowedAmongOthers) {
  Print(Bar("Downloading", 3, 3) + "\n");
  Print(Bar("train", 50, 1000, ", loss=0.5"));
  Print("\n" + Bar("validate", 3, 20, ", loss=9"));
  EXPECT_EQ(progress().step(), 50);
  EXPECT_EQ(progress().loss(), 0.5);
  Print(Bar("train", 1000, 1000) + "\n");
  Print(Bar("Writing shards", 1, 2));
  EXPECT_EQ(progress().step(), 1000);
}

TEST_F(ProgressTest, KerasIsFollowedThroughFitButNotEvaluate) {
  Print("Epoch 2/2\n\x1b[1m 7/20\x1b[0m \x1b[32m━━━━━━━\x1b[0m 1s 5ms/step - loss: 0.7000");
  EXPECT_EQ(progress().epoch(), 2);
  EXPECT_EQ(progress().step(), 7);
  Print("\r20/20 ━━━━━━━ 1s 5ms/step - loss: 0.6000 - val_loss: 0.9000\n");
  Print("4/4 ━━━━━━━ 0s 1ms/step - loss: 5.0000\n");
  EXPECT_EQ(progress().total_steps(), 20);
  EXPECT_EQ(progress().loss(), 0.6);
}

TEST_F(ProgressTest, OtherTextSaysNothing) {
  Print("found 3/4 files, loss: 7\n12:30:01 saved to /runs/1/2\n");
  EXPECT_EQ(progress().ByteSizeLong(), 0);
}

TEST_F(ProgressTest, WhatTheJobReportsBeatsWhatItPrints) {
  watch_.AddReport(R"({"step": 3, "total_steps": 9, "loss": 0.123456})", /*own=*/true);
  Print(Bar("train", 50, 100, ", loss=0.12"));
  EXPECT_EQ(progress().step(), 3);
  EXPECT_EQ(progress().loss(), 0.123456);
  EXPECT_THAT(lines_, testing::IsEmpty());
}

TEST_F(ProgressTest, AnyOutputGivesJsonAndATimeThatCanBeShown) {
  const std::vector<std::string> samples = {
      Bar("Epoch 1/999999999", 1, 100, ", loss=nan, \"a=-inf"), "Epoch 3/10\n",
      "\r 9%|#| 1/999999999999999 [99999999999<99:99:99:99, x=1e999]",
      "1/5 ━━ 1s 5ms/step - loss: 0.7\n", "{'loss': '0.5', 'epoch': 1}\n"};
  std::mt19937_64 random(GTEST_FLAG_GET(random_seed));
  for (int round = 0; round < 20'000; ++round) {
    std::string text = samples[random() % samples.size()];
    for (uint64_t count = random() % 3; count > 0; --count) {
      text[random() % text.size()] =
          static_cast<char>(random() % 2 == 0 ? random() : '0' + random() % 10);
    }
    Print(text, absl::Milliseconds(random() % 60'000));
    ASSERT_GE(progress().time_left().seconds(), 0) << text;
    ASSERT_LE(progress().metrics_size(), 32);
  }
  EXPECT_GT(lines_.size(), 100);
  for (const std::string& line : lines_) ASSERT_TRUE(nlohmann::json::accept(line)) << line;
}

}  // namespace
}  // namespace trainshed::worker
