// The formats, without NumPy or Keras: the end-to-end tests have files that those wrote.
#include <sys/stat.h>

#include <cmath>
#include <numeric>

#include "gmock/gmock.h"
#include "tests/trainer/program/samples.h"
#include "worker/trainer/files/array_file.h"
#include "worker/trainer/files/keras_file.h"

namespace trainshed::trainer {
namespace {

using ::testing::ElementsAre;
using ::testing::HasSubstr;

TEST(ElementsTest, EveryHalfFloatKeepsItsValue) {
  for (int bits = 0; bits < 1 << 16; ++bits) {
    const int exponent = (bits >> 10) & 31;
    const int fraction = bits & 1023;
    const double size = exponent == 31  ? INFINITY
                        : exponent == 0 ? std::ldexp(fraction, -24)
                                        : std::ldexp(1024 + fraction, exponent - 25);
    const std::string stored = {static_cast<char>(bits >> 8), static_cast<char>(bits)};
    float value = 0;
    Convert({.size = 2, .big_endian = true}, stored, std::span(&value, 1));
    if (exponent == 31 && fraction != 0) {
      ASSERT_TRUE(std::isnan(value)) << bits;
    } else {
      ASSERT_EQ(value, bits >> 15 == 0 ? size : -size) << bits;
    }
  }
}

TEST(NpyHeaderTest, ReadsWhatOtherWritersVary) {
  const auto header =
      ParseNpyHeader(NpyWithHeader(R"({"shape":(2L,3L),"fortran_order":True,"descr":">u2"})"));
  ASSERT_TRUE(header.ok()) << header.status();
  EXPECT_THAT(header->shape, ElementsAre(2, 3));
  EXPECT_TRUE(header->fortran_order);
  EXPECT_EQ(header->type, (ElementType{ElementType::Kind::kUnsigned, 2, true}));
  EXPECT_EQ(header->data_size, 12);
}

TEST(NpyHeaderTest, NamesWhatIsWrong) {
  const std::vector<std::pair<std::string, std::string>> cases = {
      {"", "is empty"},
      {"\x80\x04\x95", "pickle"},
      {"1,2,3\n4,5,6\n", "not a .npy"},
      {Npy("|O", {2}, ""), "pickled Python objects"},
      {Npy("<c8", {2}, ""), "complex"},
      {Npy("<U3", {2}, ""), "text"},
      {Npy("<f3", {2}, ""), "'<f3'"},
      {Npy("<i-2147483648", {2}, ""), "dtype"},
      {Npy("<f4", {2}, "").substr(0, 30), "cut short"},
      {Npy("<f4", {int64_t{1} << 40, int64_t{1} << 40}, ""), "possible shape"},
      {Npy("<f4", {0, int64_t{1} << 40, int64_t{1} << 40}, ""), "possible shape"},
      {NpyWithHeader("{'descr': '<f4', 'fortran_order': False, 'shape': (-1,)}"), "possible shape"},
      {NpyWithHeader("{'descr': [('a', '<f4')], 'shape': (1,)}"), "named fields"},
      {NpyWithHeader("{'descr': '<f4', 'shape': (1,)}"), "fortran_order"},
      {NpyWithHeader("__import__('os').system('true')"), "dictionary"},
      {NpyWithHeader(std::string(20'000, ' ')), "too long"},
  };
  for (const auto& [file, problem] : cases) {
    EXPECT_THAT(ParseNpyHeader(file).status().message(), HasSubstr(problem));
  }
}

using ArrayFileTest = SampleFilesTest;

TEST_F(ArrayFileTest, ChoosesAnArrayOfAnArchive) {
  WriteArchive("two.npz", {{"x.npy", Npy("|u1", {1}, "x")}, {"b.npy", Npy("|u1", {2}, "bb")}});
  WriteArchive("one.npz", {{"arr_0.npy", Npy("|u1", {3}, "abc")}});
  const auto open = [&](const std::string& name, std::string_view usual) {
    return ArrayFile::Open(PathOf(name), name, usual);
  };
  EXPECT_EQ(open("two.npz", "x")->examples(), 1);
  EXPECT_EQ(open("two.npz:b", "x")->examples(), 2);
  EXPECT_EQ(open("one.npz", "x")->name(), "one.npz:arr_0");
  EXPECT_THAT(open("two.npz", "y").status().message(), HasSubstr("several arrays (x, b)"));
  EXPECT_EQ(open("two.npz:c", "x").status().message(), "two.npz has no array 'c'; it has x, b");

  std::string data(3, '\0');
  ASSERT_TRUE(open("one.npz", "x")->ByExample(root_)->Read(0, data).ok());
  EXPECT_EQ(data, "abc");
}

TEST_F(ArrayFileTest, FindsAChangedByteInAnArchive) {
  WriteArchive("a.npz", {{"x.npy", Npy("|u1", {100'000}, std::string(100'000, 'a'))}});
  std::string bytes = ReadFile(root_ / "a.npz").value();
  bytes[90'000] = 'b';
  Write("a.npz", bytes);
  EXPECT_THAT(ArrayFile::Open(PathOf("a.npz"), "a.npz", "x")->ByExample(root_).status().message(),
              HasSubstr("x.npy in a.npz is damaged"));
}

TEST_F(ArrayFileTest, RefusesWhatHasNoExamplesToRead) {
  Write("short.npy", Npy("<f4", {4, 2}, "1234"));
  Write("none.npy", Npy("<f4", {0, 2}, ""));
  Write("scalar.npy", Npy("<f4", {}, "1234"));
  ASSERT_EQ(mkfifo(PathOf("pipe.npy").c_str(), 0600), 0);
  const auto problem = [&](const std::string& name) {
    return std::string(ArrayFile::Open(PathOf(name), name, "x").status().message());
  };
  EXPECT_EQ(problem("short.npy"),
            "short.npy is cut short: the shape (4, 2) takes 32 bytes, and it has 4");
  EXPECT_THAT(problem("none.npy"), HasSubstr("no examples"));
  EXPECT_THAT(problem("scalar.npy"), HasSubstr("no examples"));
  EXPECT_THAT(problem("pipe.npy"), HasSubstr("not a regular file"));
}

using KerasFileTest = SampleFilesTest;

TEST_F(KerasFileTest, SavesVariablesLargerThanAPieceWithTheSameBytesEachTime) {
  WriteModel("in.keras");
  KerasFile model = KerasFile::Open(root_ / "in.keras", "in.keras").value();
  ASSERT_TRUE(model.OpenWeights(root_, false).ok());
  EXPECT_EQ(model.ReadCounters(/*scheduled=*/false).value(), std::nullopt);
  const std::vector<SavedVariable> variables = {{"layers/dense/vars/0", {3, 2}},
                                                {"optimizer/vars/2", {300, 500}}};
  const auto count_up = [](size_t, int64_t first, std::span<float> values) {
    std::iota(values.begin(), values.end(), first);
    return absl::OkStatus();
  };
  for (const char* name : {"a.keras", "b.keras"}) {
    ASSERT_TRUE(model.Save(root_ / name, {7, 0.5}, variables, count_up, "note").ok());
  }
  EXPECT_TRUE(ReadFile(root_ / "a.keras").value() == ReadFile(root_ / "b.keras").value());

  KerasFile saved = KerasFile::Open(root_ / "a.keras", "a.keras").value();
  ASSERT_TRUE(saved.OpenWeights(root_, false).ok());
  EXPECT_EQ(saved.config(), model.config());
  EXPECT_EQ(saved.ReadNote().value(), "note");
  EXPECT_EQ(saved.ReadCounters(/*scheduled=*/false).value()->iterations, 7);
  EXPECT_EQ(saved.CountOptimizerSlots(/*scheduled=*/false), 1);
  int64_t right = 0;
  const auto check = [&](size_t, int64_t first, std::span<const float> values) {
    for (const float value : values) right += value == static_cast<float>(first++) ? 1 : 0;
    return absl::OkStatus();
  };
  ASSERT_TRUE(saved.Read(variables, check).ok());
  EXPECT_EQ(right, 6 + 300 * 500);
}

TEST_F(KerasFileTest, AFailedSaveLeavesTheOldFileAndNothingElse) {
  WriteModel("in.keras");
  Write("out.keras", "old");
  const KerasFile model = KerasFile::Open(root_ / "in.keras", "in.keras").value();
  const auto fail = [](size_t, int64_t, std::span<float>) { return absl::InternalError("lost"); };
  const std::vector<SavedVariable> variables = {{"vars/0", {1}}};
  EXPECT_EQ(model.Save(root_ / "out.keras", {}, variables, fail, "").message(), "lost");
  EXPECT_EQ(ReadFile(root_ / "out.keras").value(), "old");
  EXPECT_THAT(ListFolder(root_).value(), ElementsAre("in.keras", "out.keras"));
}

TEST_F(KerasFileTest, NamesWeightsThatDoNotMatch) {
  WriteModel("in.keras");
  KerasFile model = KerasFile::Open(root_ / "in.keras", "in.keras").value();
  ASSERT_TRUE(model.OpenWeights(root_, true).ok());
  using Variables = std::vector<SavedVariable>;
  EXPECT_THAT(model.Check(Variables{{"layers/dense/vars/0", {2, 3}}}).message(),
              HasSubstr("layers/dense/vars/0 has the shape (3, 2) and not (2, 3)"));
  EXPECT_THAT(model.Check(Variables{{"layers/dense/vars/1", {2}}}).message(), HasSubstr("missing"));
  EXPECT_THAT(model.CheckNoOthers({}).message(), HasSubstr("no layer has layers/dense/vars/0"));
}

}  // namespace
}  // namespace trainshed::trainer
