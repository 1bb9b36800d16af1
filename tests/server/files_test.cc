// The logs and blobs that the server keeps as files.
#include <barrier>
#include <thread>

#include "absl/time/clock.h"
#include "base/log_frame.h"
#include "gmock/gmock.h"
#include "server/jobs/log_cursor.h"
#include "server/store/blob_store.h"
#include "tests/base/scratch_folder.h"

namespace trainshed::server {
namespace {

class LogTest : public ScratchFolderTest {
 protected:
  LogTest() {
    job_.set_state(v1::JOB_STATE_RUNNING);
    job_.add_attempts();
    request_.add_streams(v1::LOG_STREAM_STDOUT);
    request_.add_streams(v1::LOG_STREAM_NOTICE);
  }

  AttemptId Last() const { return {JobId{1}, job_.attempts_size()}; }
  void Append(std::string_view bytes) {
    CHECK_OK(logs_.Append({Last()}, logs_.Size({Last()}), bytes));
  }
  std::string Frame(std::string_view text) const {
    return EncodeFrame({LogStream::kStdout, text}, logs_.Size({Last()}));
  }

  void Retry() {
    job_.mutable_attempts()->rbegin()->mutable_end_time();
    job_.add_attempts();
  }

  std::string ReadAvailable(LogCursor& cursor) const {
    std::string text;
    while (const std::optional<v1::FollowJobResponse> response = cursor.Next(job_).value()) {
      for (const v1::LogChunk& chunk : response->chunks()) text += chunk.data();
    }
    return text;
  }

  const LogStore logs_{root_};
  v1::Job job_;
  v1::FollowJobRequest request_;
};

TEST_F(LogTest, DataThatIsRepeatedOrOutOfOrderIsIgnored) {
  EXPECT_EQ(logs_.Append({Last()}, 0, "abc")->size, 3);
  EXPECT_EQ(logs_.Append({Last()}, 0, "abc")->size, 3);
  EXPECT_EQ(logs_.Append({Last()}, 9, "xyz")->size, 3);
  EXPECT_EQ(logs_.Read({Last()}, 0, 100).value(), "abc");
}

TEST_F(LogTest, HalfAFrameWaitsForTheRestOrForTheAttemptsEnd) {
  LogCursor cursor(&logs_, JobId{1}, request_);
  const std::string frame = Frame("one ");
  Append(frame.substr(0, 10));
  EXPECT_EQ(ReadAvailable(cursor), "");
  Append(frame.substr(10));
  Append(Frame("torn").substr(0, 10));
  Retry();
  Append(Frame("two"));
  EXPECT_EQ(ReadAvailable(cursor), "one two");
  EXPECT_FALSE(cursor.done());
}

TEST_F(LogTest, DamageIsNamedAndLaterAttemptsStillFollow) {
  Append(Frame("one\n"));
  Append(std::string(100, '\0'));
  Retry();
  Append(Frame("two\n"));
  LogCursor cursor(&logs_, JobId{1}, request_);
  EXPECT_EQ(ReadAvailable(cursor), "one\nThe rest of this attempt's log is damaged.\ntwo\n");
}

TEST_F(LogTest, ASnapshotEndsThoughTheJobKeepsWriting) {
  request_.set_snapshot(true);
  LogCursor cursor(&logs_, JobId{1}, request_);
  int responses = 0;
  for (; !cursor.done() && responses < 10; ++responses) {
    Append(Frame("more"));
    ASSERT_TRUE(cursor.Next(job_).ok());
  }
  EXPECT_EQ(responses, 2);
}

class BlobTest : public ScratchFolderTest {
 protected:
  BlobId Put(std::string_view content, const std::string& owner = "owner") const {
    BlobId id{owner, Digest(content)};
    BlobStore::Writer writer = blobs_.StartWriting(id, 0).value();
    CHECK_OK(writer.Write(content));
    CHECK_OK(std::move(writer).Finish());
    return id;
  }

  bool Has(const BlobId& id) const { return blobs_.Open(id).ok(); }

  void Age(const BlobId& id, absl::Duration age) const {
    std::filesystem::last_write_time(
        blobs_.FileOf(id),
        std::filesystem::file_time_type::clock::now() - absl::ToChronoSeconds(age));
  }

  // Unused blobs get an hour together, and a day each.
  void Sweep() {
    const absl::Time now = absl::Now();
    CHECK_OK(blobs_.Sweep([&] { return absl::StatusOr<BlobStore::BlobSet>(in_use_); },
                          {.all = now - absl::Hours(1), .each = now - absl::Hours(24)}, released_));
  }

  const BlobStore blobs_{root_};
  BlobStore::BlobSet in_use_;
  BlobStore::Releases released_;
};

TEST_F(BlobTest, OwnersShareNothing) {
  const BlobId id = Put("content", "../one");
  EXPECT_TRUE(Has(id));
  EXPECT_FALSE(Has({"other", id.digest}));
}

TEST_F(BlobTest, ABlobHasOneWriterAtATime) {
  const BlobId id{"owner", Digest("content")};
  const absl::StatusOr<BlobStore::Writer> first = blobs_.StartWriting(id, 0);
  EXPECT_TRUE(first.ok());
  EXPECT_TRUE(absl::IsAborted(blobs_.StartWriting(id, 0).status()));
}

TEST_F(BlobTest, ASweepThatCannotTellWhatIsInUseTakesNothing) {
  const BlobId id = Put("content");
  const auto fail = []() -> absl::StatusOr<BlobStore::BlobSet> { return absl::DataLossError(""); };
  EXPECT_FALSE(
      blobs_.Sweep(fail, {absl::InfiniteFuture(), absl::InfiniteFuture()}, released_).ok());
  EXPECT_TRUE(Has(id));
}

TEST_F(BlobTest, AnUploadIsKeptUntilItPausesOrTakesADay) {
  const BlobId used = Put("used");
  const BlobId first = Put("first");
  const BlobId middle = Put("middle");
  const BlobId last = Put("last");
  const BlobId abandoned = Put("abandoned", "other");
  in_use_ = {used};
  Age(first, absl::Hours(25));
  Age(middle, absl::Hours(5));
  Age(abandoned, absl::Hours(2));
  Sweep();
  EXPECT_FALSE(Has(first));
  EXPECT_TRUE(Has(middle));
  EXPECT_TRUE(Has(last));
  EXPECT_FALSE(Has(abandoned));

  Age(last, absl::Hours(2));
  Sweep();
  EXPECT_FALSE(Has(middle));
  EXPECT_FALSE(Has(last));
  Age(used, absl::Hours(25));
  Sweep();
  EXPECT_TRUE(Has(used));
}

TEST_F(BlobTest, AReleaseWaitsForTheBlobsLastUser) {
  const BlobId unused = Put("unused");
  const BlobId shared = Put("shared");
  in_use_ = {shared};
  released_ = {{unused, absl::InfiniteFuture()}, {shared, absl::InfiniteFuture()}};
  Sweep();
  EXPECT_FALSE(Has(unused));
  EXPECT_TRUE(Has(shared));
  in_use_.clear();
  Sweep();
  EXPECT_FALSE(Has(shared));
  EXPECT_TRUE(released_.empty());
}

TEST_F(BlobTest, AskingJustAfterAReleaseKeepsTheBlob) {
  const BlobId id = Put("content");
  for (int round = 0; round < 100; ++round) {
    released_ = {{id, absl::Now()}};
    ASSERT_EQ(blobs_.FindMissing(id), std::nullopt) << round;
    Sweep();
  }
}

TEST_F(BlobTest, ABlobThatIsSaidToBeThereOutlivesASweepUnderWay) {
  constexpr int kRounds = 2000;
  const BlobId id = Put("content");
  std::barrier step(2);
  const std::jthread sweeper([&] {
    for (int round = 0; round < kRounds; ++round) {
      step.arrive_and_wait();
      Sweep();
      step.arrive_and_wait();
    }
  });
  int broken_promises = 0;
  for (int round = 0; round < kRounds; ++round) {
    CHECK_OK(WriteFile(blobs_.FileOf(id), "content"));
    Age(id, absl::Minutes(2));
    released_ = {{id, absl::Now() - absl::Minutes(1)}};
    step.arrive_and_wait();
    // The question comes at another point of the sweep each time.
    for (int look = 0; look < round % 50; ++look) (void)Has(id);
    const bool promised = !blobs_.FindMissing(id);
    step.arrive_and_wait();
    broken_promises += promised && !Has(id) ? 1 : 0;
  }
  EXPECT_EQ(broken_promises, 0);
}

}  // namespace
}  // namespace trainshed::server
