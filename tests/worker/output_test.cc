// A job's output on its way to the server.
#include <fstream>

#include "gmock/gmock.h"
#include "tests/base/scratch_folder.h"
#include "worker/output/log_spool.h"
#include "worker/output/loss_watch.h"
#include "worker/output/metrics_file.h"

namespace trainshed::worker {
namespace {

using testing::ElementsAre;

TEST(CleanMetricsLineTest, QuotesNonNumbersOutsideStringsAlone) {
  EXPECT_EQ(CleanMetricsLine(R"( {"a": [NaN, -Infinity, Infinity], "NaN\"": "\\", "b": NaN})"
                             "\r"),
            R"({"a": ["NaN", "-Infinity", "Infinity"], "NaN\"": "\\", "b": "NaN"})");
}

TEST(CleanMetricsLineTest, RefusesAllButOneObject) {
  using namespace std::string_view_literals;
  for (const std::string_view line :
       {"1"sv, "[]"sv, "{"sv, "{} {}"sv, "{}\0x"sv, "{\"a\": \"\xff\"}"sv, "{\\"sv}) {
    EXPECT_EQ(CleanMetricsLine(line), std::nullopt) << line;
  }
}

using OutputTest = ScratchFolderTest;

TEST_F(OutputTest, MetricsAreFollowedThroughSplitHugeAndRewrittenLines) {
  MetricsFile file(root_ / "metrics");
  std::vector<std::string> lines;
  const auto keep = [&](std::string_view line) { lines.emplace_back(line); };
  Write("metrics", R"({"step":)");
  file.Poll(keep);
  std::ofstream(root_ / "metrics", std::ios::app)
      << "1}\n{\"" << std::string(MiB(1), 'x') << "\":1}\n";
  file.Finish(keep);
  Write("metrics", "{}");
  file.Finish(keep);
  EXPECT_THAT(lines, ElementsAre("{\"step\":1}\n", "{}\n"));
  EXPECT_EQ(file.rejected(), 1);
}

TEST_F(OutputTest, WhatTheDiskRefusesIsHeldUntilTheServerHasIt) {
  const std::unique_ptr<LogSpool> spool = LogSpool::Open("/dev/full").value();
  spool->Append(LogStream::kStdout, std::string(MiB(17), 'x'));
  EXPECT_TRUE(spool->IsBackedUp());
  EXPECT_FALSE(spool->IsOnDisk());
  spool->Close();

  Bytes payload = 0;
  for (Bytes offset = 0; offset < spool->size();) {
    const std::string data = spool->Read(offset, KiB(128), absl::InfinitePast())->data;
    const LogFrame frame = DecodeFrame(data, offset).value().value();
    payload += std::ranges::count(frame.payload, 'x');
    offset += frame.size();
    spool->Release(offset, 0);
  }
  EXPECT_EQ(payload, MiB(17));
  EXPECT_FALSE(spool->IsBackedUp());
}

TEST(LossWatchTest, WarnsOfALossThatStaysNaN) {
  for (const char* report : {"step 9 loss nan\n", "{\"step\": 9, \"train_loss\": \"NaN\"}\n",
                             "{'loss': nan, 'epoch': 1}\n", "\r 9/10 - loss: nan - val_loss: 0.3",
                             "Loss = tensor(nan)\n"}) {
    LossWatch watch;
    watch.Feed(report);
    EXPECT_EQ(watch.Warning(), "") << report;
    watch.Feed(report);
    watch.Feed(report);
    EXPECT_NE(watch.Warning(), "") << report;
    watch.Feed("step 12 loss 0.25\n");
    watch.Finish();
    EXPECT_EQ(watch.Warning(), "") << report;
  }
}

TEST(LossWatchTest, OtherNaNsAreNoLoss) {
  LossWatch watch;
  watch.Feed("loss: 0.5 grad_norm: nan\nloss nanoGPT\nskipping NaN loss\n");
  watch.Finish();
  EXPECT_EQ(watch.Warning(), "");
}

}  // namespace
}  // namespace trainshed::worker
