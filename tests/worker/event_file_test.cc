// TensorBoard's event files: whole, growing, damaged and made up.
#include "worker/progress/event_file.h"

#include <sys/stat.h>

#include <bit>
#include <fstream>
#include <random>
#include <string>
#include <vector>

#include "absl/crc/crc32c.h"
#include "absl/strings/str_cat.h"
#include "gmock/gmock.h"
#include "tensorboard/event.pb.h"
#include "tests/base/scratch_folder.h"

namespace trainshed::worker {
namespace {

using testing::ElementsAre;
using testing::IsEmpty;
using testing::IsSubsetOf;

template <typename Number>
std::string BytesOf(Number number) {
  return {reinterpret_cast<const char*>(&number), sizeof number};
}

std::string Checked(const std::string& bytes) {
  const auto crc = static_cast<uint32_t>(absl::ComputeCrc32c(bytes));
  return bytes + BytesOf<uint32_t>(std::rotr(crc, 15) + 0xa282ead8U);
}

std::string Record(const std::string& event) {
  return Checked(BytesOf<uint64_t>(event.size())) + Checked(event);
}

std::string Scalar(int step, const std::string& tag, float number) {
  tensorboard::Event event;
  event.set_step(step);
  tensorboard::Value& value = *event.mutable_summary()->add_values();
  value.set_tag(tag);
  value.set_simple_value(number);
  return event.SerializeAsString();
}

std::string TensorEvent(int type, const std::string& content, const std::string& shape = "") {
  tensorboard::Event event;
  tensorboard::Value& value = *event.mutable_summary()->add_values();
  value.set_tag("t");
  value.mutable_tensor()->set_type(type);
  value.mutable_tensor()->set_content(content);
  value.mutable_tensor()->set_shape(shape);
  return event.SerializeAsString();
}

class EventFileTest : public ScratchFolderTest {
 protected:
  // Each is "STEP TAG VALUE".
  static std::vector<std::string> Drain(EventFile& file) {
    std::vector<std::string> scalars;
    const auto keep = [&](int64_t step, std::string_view tag, double value) {
      scalars.push_back(absl::StrCat(step, " ", tag, " ", value));
    };
    while (file.Poll(keep)) {
    }
    return scalars;
  }

  std::vector<std::string> ScalarsIn(const std::string& content) {
    std::ofstream(root_ / "events") << content;
    EventFile file(root_ / "events");
    return Drain(file);
  }

  std::string Damaged(std::string bytes) {
    const size_t place = random_() % bytes.size();
    switch (random_() % 4) {
      case 0:
        bytes[place] = static_cast<char>(bytes[place] ^ (1 << (random_() % 8)));
        return bytes;
      case 1:
        return bytes.erase(place, 1 + random_() % 20);
      case 2:
        return bytes.insert(place, BytesOf(random_()));
      default:
        return bytes.substr(0, place);
    }
  }

  std::mt19937_64 random_{static_cast<uint64_t>(GTEST_FLAG_GET(random_seed))};
};

TEST_F(EventFileTest, AScalarComesOnceAndOnlyWhenItsRecordIsWhole) {
  EventFile file(root_ / "events");
  EXPECT_THAT(Drain(file), IsEmpty());
  for (const int step : {1, 2}) {
    const std::string record = Record(Scalar(step, "loss", 0.5));
    for (const char byte : record) {
      EXPECT_THAT(Drain(file), IsEmpty());
      std::ofstream(file.path(), std::ios::app) << byte;
    }
    EXPECT_THAT(Drain(file), ElementsAre(absl::StrCat(step, " loss 0.5")));
  }
}

TEST_F(EventFileTest, OnlyATensorOfOneRealNumberIsAScalar) {
  constexpr int kInteger = 3;
  EXPECT_THAT(
      ScalarsIn(Record(TensorEvent(1, BytesOf(1.5F))) + Record(TensorEvent(2, BytesOf(2.5))) +
                Record(TensorEvent(kInteger, BytesOf(3))) + Record(TensorEvent(2, BytesOf(4.F))) +
                Record(TensorEvent(1, BytesOf(5.F), "\x12\x02\x08\x01"))),
      ElementsAre("0 t 1.5", "0 t 2.5"));
}

TEST_F(EventFileTest, AnImageOrADamagedEventIsPassedOver) {
  std::string damaged = Record(Scalar(1, "loss", 1));
  damaged[damaged.size() - 5] ^= 1;
  EXPECT_THAT(ScalarsIn(damaged + Record(std::string(MiB(8), 'x')) + Record(Scalar(2, "loss", 2))),
              ElementsAre("2 loss 2"));
}

TEST_F(EventFileTest, ALengthThatLiesReadsNothing) {
  for (const uint64_t length :
       {~uint64_t{0}, uint64_t{1} << 63, (uint64_t{1} << 63) - 1, uint64_t{1} << 40}) {
    EXPECT_THAT(ScalarsIn(Checked(BytesOf(length)) + Checked(Scalar(1, "loss", 1))), IsEmpty());
  }
}

TEST_F(EventFileTest, ALongFileIsReadInParts) {
  std::string content;
  for (int step = 0; step < 5000; ++step) content += Record(Scalar(step, "loss", 1));
  Write("events", content);
  EventFile file(root_ / "events");
  size_t first = 0;
  EXPECT_TRUE(file.Poll([&](int64_t, std::string_view, double) { ++first; }));
  EXPECT_LT(first, 2000);
  EXPECT_EQ(first + Drain(file).size(), 5000);
}

TEST_F(EventFileTest, APipeOfThatNameBlocksNothing) {
  ASSERT_EQ(mkfifo((root_ / "events").c_str(), 0600), 0);
  EventFile file(root_ / "events");
  EXPECT_THAT(Drain(file), IsEmpty());
}

TEST_F(EventFileTest, NoDamageToTheFileMakesUpAScalar) {
  std::string whole;
  for (int step = 0; step < 8; ++step)
    whole += Record(Scalar(step, "train/loss", static_cast<float>(step) / 4));
  const std::vector<std::string> written = ScalarsIn(whole);
  ASSERT_EQ(written.size(), 8);
  size_t kept = 0;
  for (int round = 0; round < 2000; ++round) {
    const std::vector<std::string> read = ScalarsIn(Damaged(whole));
    ASSERT_THAT(read, IsSubsetOf(written)) << round;
    kept += read.size();
  }
  EXPECT_GT(kept, 2000);
}

// With checks that hold, the damage gets as far as the parser.
TEST_F(EventFileTest, NoDamagedEventHidesTheNextOne) {
  const std::vector<std::string> events = {Scalar(7, "loss", 1), TensorEvent(1, BytesOf(1.5F)),
                                           TensorEvent(2, BytesOf(2.5))};
  for (int round = 0; round < 500; ++round) {
    std::string content;
    for (int count = 0; count < 100; ++count)
      content += Record(Damaged(events[random_() % events.size()]));
    const std::vector<std::string> read = ScalarsIn(content + Record(Scalar(9, "last", 3)));
    ASSERT_FALSE(read.empty()) << round;
    ASSERT_EQ(read.back(), "9 last 3") << round;
  }
}

}  // namespace
}  // namespace trainshed::worker
