#include <algorithm>
#include <string>
#include <vector>

#include "absl/strings/str_cat.h"
#include "base/rpc/time.h"
#include "gmock/gmock.h"
#include "gtest/gtest.h"
#include "server/store/memory_history.h"
#include "server/web/job_tally.h"
#include "server/web/log_window.h"
#include "server/web/passes.h"
#include "tests/base/scratch_folder.h"

namespace trainshed::server::web {
namespace {

using ::testing::ElementsAre;

constexpr absl::Time kStart = absl::FromUnixSeconds(1000);
constexpr WorkerId kWorker = {{JobId{1}, 1}};

TEST(PassesTest, APassIsGoodUntilItIsTakenOrTooOld) {
  Passes passes(absl::Minutes(5));
  const std::string first = passes.Issue({.name = "ann"}, kStart);
  const std::string second = passes.Issue({.name = "ann"}, kStart);
  EXPECT_FALSE(passes.Find("", kStart));
  EXPECT_EQ(passes.Take(first, kStart + absl::Minutes(4)).value().name, "ann");
  EXPECT_FALSE(passes.Take(first, kStart));
  EXPECT_TRUE(passes.Find(second, kStart));
  EXPECT_FALSE(passes.Find(second, kStart + absl::Minutes(5)));
  EXPECT_FALSE(passes.Take(second, kStart + absl::Minutes(5)));
}

TEST(PassesTest, AUserWithTooManyLosesOnlyTheirOwnOldest) {
  Passes passes(absl::Hours(1));
  const std::string others = passes.Issue({.name = "bob"}, kStart);
  std::vector<std::string> own(Passes::kMaxPerUser + 1);
  for (int index = 0; index < std::ssize(own); ++index) {
    own[index] = passes.Issue({.name = "ann"}, kStart + absl::Seconds(index + 1));
  }
  EXPECT_TRUE(passes.Find(others, kStart));
  EXPECT_FALSE(passes.Find(own[0], kStart));
  EXPECT_TRUE(passes.Find(own[1], kStart));
}

JobRecord Queued(int id, const std::string& owner, absl::Time submitted, int priority = 0) {
  JobRecord record;
  record.set_id(id);
  record.mutable_job()->set_owner(owner);
  record.mutable_job()->set_state(v1::JOB_STATE_QUEUED);
  record.mutable_job()->mutable_spec()->set_priority(priority);
  *record.mutable_job()->mutable_submit_time() = ToProto(submitted);
  return record;
}

JobRecord Started(JobRecord record, absl::Time time) {
  record.mutable_live();
  *record.mutable_job()->add_attempts()->mutable_start_time() = ToProto(time);
  return record;
}

JobRecord Failed(JobRecord record) {
  record.clear_live();
  record.mutable_job()->mutable_attempts()->rbegin()->set_cause(v1::CAUSE_HANG);
  record.mutable_job()->set_state(v1::JOB_STATE_FAILED);
  return record;
}

TEST(JobTallyTest, CountsEachEventOnceAndNoneFromBeforeItsStart) {
  JobTally tally(kStart);
  const JobRecord adopted = Started(Queued(1, "ann", kStart - absl::Hours(1)), kStart);
  const JobRecord fresh = Queued(2, "ann", kStart);
  const JobRecord running = Started(fresh, kStart + absl::Seconds(3));
  for (const JobRecord& record : {adopted, fresh, running, running, Failed(adopted)}) {
    tally.Observe(record);
  }
  JobTally::Totals totals = tally.totals();
  EXPECT_EQ(totals.submitted, 1);
  EXPECT_EQ(totals.attempts_started, 1);
  EXPECT_EQ(totals.waits.sum_seconds, 3);
  EXPECT_EQ(totals.attempts_ended[v1::CAUSE_HANG], 1);
  EXPECT_EQ(totals.jobs_ended[v1::JOB_STATE_FAILED], 1);
  EXPECT_THAT(tally.ListLive("ann", 10).running, ElementsAre(JobId{2}));
}

TEST(JobTallyTest, ListsTheHeadOfOneOwnersQueue) {
  JobTally tally(kStart);
  tally.Observe(Queued(1, "ann", kStart));
  tally.Observe(Queued(2, "bob", kStart, /*priority=*/9));
  tally.Observe(Queued(3, "ann", kStart));
  tally.Observe(Queued(4, "ann", kStart, /*priority=*/1));
  EXPECT_THAT(tally.ListLive("ann", 2).queued, ElementsAre(JobId{4}, JobId{1}));
  EXPECT_EQ(tally.ListLive("ann", 2).queued_count, 3);
  EXPECT_EQ(tally.ListLive(std::nullopt, 0).queued_count, 4);
}

class MemoryHistoryTest : public ScratchFolderTest {
 protected:
  MemoryHistoryTest() { SetBudget(100); }

  void SetBudget(Bytes budget) {
    v1::AttendResponse orders;
    orders.set_host_budget_bytes(budget);
    recorder_.SetBudgets(orders);
  }

  void Report(absl::Duration age, Bytes used, Bytes peak) {
    v1::AttendRequest usage;
    usage.set_host_bytes(used);
    usage.set_peak_host_bytes(peak);
    recorder_.Add(usage, kStart + age);
  }

  std::string Lines() const { return ReadMemoryHistory(file_, 0).value(); }

  const Path file_ = MemoryHistoryFile({root_}, kWorker);
  bool has_room_ = true;
  MemoryRecorder recorder_{file_, [this](Bytes) { return has_room_; }};
};

TEST_F(MemoryHistoryTest, KeepsASpikeBetweenReportsAndAChangedBudget) {
  Report(absl::Seconds(0), 10, 10);
  Report(absl::Seconds(1), 20, 90);
  SetBudget(200);
  Report(absl::Seconds(2), 30, 90);
  EXPECT_EQ(Lines(), "[1000000,10,100]\n[1001000,90,100]\n[1002000,30,200]\n");
}

TEST_F(MemoryHistoryTest, AShortAttemptAndAFullDiskWriteNothing) {
  Report(absl::Seconds(0), 10, 10);
  Report(absl::Milliseconds(900), 10, 10);
  recorder_.Finish();
  EXPECT_FALSE(Exists(file_));
  has_room_ = false;
  Report(absl::Seconds(2), 10, 10);
  EXPECT_FALSE(Exists(file_));
}

TEST_F(MemoryHistoryTest, ADayTakesFewLines) {
  for (int second = 0; second < 86'400; ++second) Report(absl::Seconds(second), 10, 10);
  EXPECT_THAT(std::ranges::count(Lines(), '\n'),
              testing::AllOf(testing::Gt(500), testing::Lt(4000)));
}

class LogWindowTest : public ScratchFolderTest {
 protected:
  void Append(LogStream stream, const std::string& payload) {
    const Bytes size = logs_.Size(kWorker);
    CHECK_OK(logs_.Append(kWorker, size, EncodeFrame({stream, payload}, size)));
  }

  static std::string TextOf(const LogWindow& window) {
    std::string text;
    for (const LogWindow::Chunk& chunk : window.chunks) text += chunk.data;
    return text;
  }

  const LogStore logs_{root_};
};

TEST_F(LogWindowTest, WindowsInEitherDirectionHoldEveryByteOnce) {
  std::string text;
  std::string metrics;
  for (int index = 0; index < 40; ++index) {
    // The filler looks like the first byte of a header.
    const std::string payload = absl::StrCat(index, std::string(index * 7919 % 65'000, '\1'));
    const bool is_metric = index % 5 == 0;
    Append(is_metric ? LogStream::kMetrics : LogStream::kStdout, payload);
    (is_metric ? metrics : text) += payload;
  }
  std::string forward;
  for (Bytes at = 0; at < logs_.Size(kWorker);) {
    const LogWindow window = ReadLogFrom(logs_, kWorker, at, LogPart::kText).value();
    ASSERT_GT(window.end, at);
    forward += TextOf(window);
    at = window.end;
  }
  std::string backward;
  for (Bytes at = GiB(1); at > 0;) {
    const LogWindow window = ReadLogUpTo(logs_, kWorker, at).value();
    ASSERT_LT(window.start, at);
    backward.insert(0, TextOf(window));
    at = window.start;
  }
  EXPECT_TRUE(forward == text);
  EXPECT_TRUE(backward == text);
  EXPECT_TRUE(TextOf(ReadLogFrom(logs_, kWorker, 0, LogPart::kMetrics).value()) == metrics);
}

TEST_F(LogWindowTest, WaitsForAFrameThatIsHalfThere) {
  Append(LogStream::kStdout, "whole");
  const Bytes size = logs_.Size(kWorker);
  const std::string frame = EncodeFrame({LogStream::kStdout, "half"}, size);
  CHECK_OK(logs_.Append(kWorker, size, frame.substr(0, 10)));
  const LogWindow window = ReadLogUpTo(logs_, kWorker, GiB(1)).value();
  EXPECT_EQ(TextOf(window), "whole");
  EXPECT_EQ(window.end, size);
}

}  // namespace
}  // namespace trainshed::server::web
