#include <algorithm>
#include <map>
#include <numeric>

#include "gmock/gmock.h"
#include "tests/trainer/program/samples.h"
#include "worker/trainer/data/batch_stream.h"
#include "worker/trainer/data/shuffle.h"

namespace trainshed::trainer {
namespace {

using ::testing::ElementsAre;
using ::testing::HasSubstr;

std::vector<int64_t> OrderOf(int64_t count, uint64_t seed, int64_t round) {
  const Shuffle shuffle(count, seed, round);
  std::vector<int64_t> order(count);
  for (int64_t i = 0; i < count; ++i) order[i] = shuffle[i];
  return order;
}

TEST(ShuffleTest, HoldsEveryNumberOnce) {
  for (const int64_t count : {1, 2, 3, 63, 64, 65, 1000, 4097}) {
    std::vector<int64_t> order = OrderOf(count, 5, 0);
    std::ranges::sort(order);
    for (int64_t i = 0; i < count; ++i) ASSERT_EQ(order[i], i) << count;
  }
}

TEST(ShuffleTest, EveryOrderIsAsLikely) {
  std::map<std::vector<int64_t>, int> seen;
  for (int round = 0; round < 24 * 200; ++round) ++seen[OrderOf(4, 1, round)];
  ASSERT_EQ(seen.size(), 24);
  double chi_square = 0;
  for (const auto& [order, times] : seen) chi_square += (times - 200.0) * (times - 200.0) / 200;
  // Passed with a chance of 0.999, at 23 degrees of freedom.
  EXPECT_LT(chi_square, 49.7);
}

class DataTest : public SampleFilesTest {
 protected:
  ArrayFile Array(const std::string& content) {
    const std::string name = absl::StrCat(++files_, ".npy");
    Write(name, content);
    return ArrayFile::Open(PathOf(name), name, "x").value();
  }

  ExampleReader Reader(const std::string& content, const Meaning& meaning = {}) {
    return ExampleReader::Open(Array(content), meaning, root_).value();
  }

  // Each example is filled with its own number.
  ExampleReader Numbered(int64_t examples, int64_t width) {
    std::vector<float> numbers;
    for (int i = 0; i < examples; ++i) numbers.insert(numbers.end(), width, static_cast<float>(i));
    return Reader(Npy("<f4", {examples, width}, BytesOf(numbers)));
  }

  // The examples of `schedule` from `start` on, as a stream gives them in micro-batches of 3.
  std::vector<int64_t> Stream(const Schedule& schedule, Position start, int64_t width) {
    const int64_t examples = schedule.training.examples + schedule.validation.examples;
    Readers readers;
    readers.training = {Numbered(examples, width), Numbered(examples, 1)};
    std::vector<float> x(6 * width);
    std::vector<float> y(6);
    const auto at = [](float& number) { return reinterpret_cast<std::byte*>(&number); };
    BatchStream stream(std::move(readers), schedule, start, 3,
                       {{{at(x[0]), at(y[0])}, {at(x[3 * width]), at(y[3])}}});
    EXPECT_EQ(stream.reads_into_slots(), width > 1);
    std::vector<int64_t> seen;
    const int64_t steps = schedule.training.count();
    for (; start.epoch < schedule.epochs; start = {start.epoch + 1, 0}) {
      for (int64_t batch = start.batch; batch < steps + schedule.validation.count(); ++batch) {
        int64_t left = batch < steps ? schedule.training.SizeOf(batch)
                                     : schedule.validation.SizeOf(batch - steps);
        for (; left > 0; left -= 3) {
          const int64_t first = 3 * stream.next_slot();
          CHECK_OK(stream.Take());
          for (int64_t row = first; row < first + std::min<int64_t>(left, 3); ++row) {
            EXPECT_EQ(x[(row + 1) * width - 1], y[row]);
            seen.push_back(static_cast<int64_t>(y[row]));
          }
          stream.Release();
        }
      }
    }
    return seen;
  }

  int files_ = 0;
};

TEST_F(DataTest, FortranOrderIsUndoneAcrossTilesAndPieces) {
  for (const auto& [count, rows, columns] :
       std::vector<std::tuple<int, int, int>>{{700, 20, 30}, {3, 150, 1000}, {150'000, 1, 2}}) {
    std::vector<int32_t> stored;
    for (int column = 0; column < columns; ++column) {
      for (int row = 0; row < rows; ++row) {
        for (int i = 0; i < count; ++i) stored.push_back((i * rows + row) * columns + column);
      }
    }
    std::vector<float> read(stored.size());
    ASSERT_TRUE(Reader(Npy("<i4", {count, rows, columns}, BytesOf(stored), true))
                    .Read(0, count, reinterpret_cast<std::byte*>(read.data()))
                    .ok());
    std::vector<float> expected(stored.size());
    std::iota(expected.begin(), expected.end(), 0);
    EXPECT_TRUE(read == expected) << count;
  }
}

TEST_F(DataTest, IndicesAreExactAndInRange) {
  const Meaning rows{.index_limit = 20'000'000};
  std::vector<int32_t> read(2);
  auto* into = reinterpret_cast<std::byte*>(read.data());
  ASSERT_TRUE(
      Reader(Npy("<i8", {2}, BytesOf<int64_t>({0, 16'777'217})), rows).Read(0, 2, into).ok());
  EXPECT_THAT(read, ElementsAre(0, 16'777'217));

  const Meaning labels{.index_limit = 10, .labels = true};
  for (const double bad : {10.0, -1.0, 1e300, double{NAN}}) {
    const std::string file = Npy("<f8", {3, 1}, BytesOf<double>({9, 0, bad}));
    EXPECT_THAT(Reader(file, labels).Read(1, 2, into).message(), HasSubstr("example 2 of"));
    EXPECT_THAT(CheckIndices(Array(file), labels, MiB(1)).message(),
                HasSubstr("out of range for a model with 10 classes (0 to 9)"));
  }
}

TEST_F(DataTest, EachEpochHasEveryExampleOnceAndValidatesInOrder) {
  for (const auto& [training, width] : {std::pair(1003, 1), {23, 20'000}}) {
    const Schedule schedule{{0, training, 8}, {training, 10, 8}, /*epochs=*/2};
    const std::vector<int64_t> seen = Stream(schedule, {}, width);
    std::vector<int64_t> in_order(training + 10);
    std::iota(in_order.begin(), in_order.end(), 0);
    std::vector<int64_t> first(seen.begin(), seen.begin() + training + 10);
    std::vector<int64_t> second(seen.begin() + training + 10, seen.end());
    EXPECT_NE(first, in_order);
    EXPECT_NE(first, second);
    for (std::vector<int64_t>* epoch : {&first, &second}) {
      std::sort(epoch->begin(), epoch->begin() + training);
      EXPECT_EQ(*epoch, in_order);
    }
    EXPECT_EQ(Stream(schedule, {0, 2}, width), std::vector(seen.begin() + 16, seen.end()));
    EXPECT_EQ(Stream({{0, training, 8}, {training, 10, 8}, 1, /*shuffle=*/false}, {}, width),
              in_order);
  }
}

TEST_F(DataTest, AnErrorArrivesInItsTurn) {
  Readers readers;
  readers.training = {Reader(Npy("|u1", {4}, "\1\1\7\1"), {.index_limit = 2})};
  std::array<std::byte, 8> slots{};
  BatchStream stream(std::move(readers), {.training = {0, 4, 1}, .shuffle = false}, {}, 1,
                     {{{slots.data()}, {&slots[4]}}});
  for (int step = 0; step < 2; ++step) {
    ASSERT_TRUE(stream.Take().ok());
    stream.Release();
  }
  EXPECT_THAT(stream.Take().message(), HasSubstr("has the index 7"));
}

}  // namespace
}  // namespace trainshed::trainer
