// Feeds each of our parsers changed copies of sound input. It may accept or refuse them, but must
// keep its promises either way; the sanitizers watch the rest. Each --gtest_random_seed gives other
// changes, and TRAINSHED_FUZZ_SCALE multiplies their number.
#include <array>
#include <cstdlib>
#include <random>

#include "absl/strings/numbers.h"
#include "nlohmann/json.hpp"
#include "tests/trainer/program/samples.h"
#include "worker/trainer/cpu/cpu_backend.h"
#include "worker/trainer/data/example_reader.h"
#include "worker/trainer/engine/plan.h"
#include "worker/trainer/files/keras_file.h"
#include "worker/trainer/model/keras_config.h"
#include "worker/trainer/program/run_state.h"

namespace trainshed::trainer {
namespace {

using Json = nlohmann::json;

class FuzzTest : public SampleFilesTest {
 protected:
  static int Rounds(int usual) {
    int scale = 0;
    const char* text = std::getenv("TRAINSHED_FUZZ_SCALE");
    return usual * (text != nullptr && absl::SimpleAtoi(text, &scale) ? scale : 1);
  }

  size_t Below(size_t limit) { return random_() % limit; }

  template <typename Choices>
  const auto& OneOf(const Choices& choices) {
    return choices[Below(choices.size())];
  }

  std::string ChangeBytes(std::string bytes) {
    static constexpr auto kWords = std::to_array<std::string_view>(
        {"0", "1", "9", "-", ",", "(", ")", "'", "[", "{", "}", " ", "True", "\xff\xff\xff\xff",
         "4294967296", "9223372036854775807", "|b1", ">f2", "<f16"});
    for (size_t changes = 1 + Below(3); changes > 0 && !bytes.empty(); --changes) {
      const size_t at = Below(bytes.size());
      const std::string_view word = OneOf(kWords);
      if (const size_t kind = Below(10); kind < 3) {
        bytes[at] = static_cast<char>(Below(2) == 0 ? bytes[at] ^ (1 << Below(8)) : Below(256));
      } else if (kind < 7) {
        bytes.replace(at, word.size(), word);
      } else if (kind == 7) {
        bytes.insert(at, word);
      } else {
        bytes.erase(at, kind == 8 ? 1 + Below(4) : std::string::npos);
      }
    }
    return bytes;
  }

  // Few changes of bytes would get past the syntax.
  std::string ChangeValues(Json json) {
    static const Json values = Json::parse(R"([null, true, false, 0, 1, 2, 3, -1, -2, 7, 0.5, 1e39,
        65536, 2147483647, 4294967297, 9223372036854775807, 18446744073709551615, "", "same",
        "causal", "softmax", "Dense", "Sequential", [], {}, [0], [null], [1, 1], [0, 0], [-1, -1],
        [100000, 100000], [null, null, 3], [2147483647, 2147483647, 2147483647], [[[]]]])");
    for (size_t changes = 1 + Below(2); changes > 0; --changes) {
      std::vector<Json*> all = {&json};
      for (size_t i = 0; i < all.size(); ++i) {
        if (!all[i]->is_structured()) continue;
        for (Json& child : *all[i]) all.push_back(&child);
      }
      Json& victim = *OneOf(all);
      if (const size_t kind = Below(5); kind == 0 && victim.is_structured() && !victim.empty()) {
        victim.erase(std::next(victim.begin(), static_cast<int>(Below(victim.size()))));
      } else {
        victim = Json(kind == 1 ? *OneOf(all) : OneOf(values));
      }
    }
    return json.dump();
  }

  // Whether it was accepted.
  bool Judge(const absl::Status& status) {
    ++(status.ok() ? accepted_ : refused_);
    if (status.ok()) return true;
    EXPECT_TRUE(absl::IsInvalidArgument(status) || absl::IsUnimplemented(status)) << status;
    EXPECT_FALSE(status.message().empty());
    return false;
  }

  // Otherwise the changes are too weak or too strong to test much.
  void TearDown() override {
    EXPECT_GT(accepted_, 0);
    EXPECT_GT(refused_, accepted_ / 10);
  }

  // Writing over the last one would have the file system flush it.
  void WriteAnew(const char* name, std::string_view content) const {
    std::filesystem::remove(root_ / name);
    Write(name, content);
  }

  // Every element of the array, if it can be read.
  std::optional<std::vector<float>> ReadArray(const std::string& content) {
    WriteAnew("array", content);
    const absl::StatusOr<ArrayFile> array = ArrayFile::Open(PathOf("array"), "array", "x");
    absl::StatusOr<ExampleReader> reader =
        array.ok() ? ExampleReader::Open(*array, {}, root_) : array.status();
    if (!Judge(reader.status())) return std::nullopt;
    std::vector<float> numbers(array->examples() * array->example_elements());
    EXPECT_TRUE(
        reader->Read(0, array->examples(), reinterpret_cast<std::byte*>(numbers.data())).ok());
    CheckIndices(*array, {.index_limit = 100}, MiB(1)).IgnoreError();
    return numbers;
  }

  std::mt19937_64 random_{static_cast<uint64_t>(GTEST_FLAG_GET(random_seed))};
  int accepted_ = 0;
  int refused_ = 0;
};

TEST_F(FuzzTest, NpyHeaders) {
  const std::array seeds = {Npy("<f4", {3, 4}, "    "), Npy(">i8", {5}, "    ", true)};
  for (int round = Rounds(20'000); round > 0; --round) {
    const std::string bytes = ChangeBytes(OneOf(seeds));
    // With no room to spare, so that a read past the end is seen.
    const std::vector<char> exact(bytes.begin(), bytes.end());
    const absl::StatusOr<NpyHeader> header = ParseNpyHeader({exact.data(), exact.size()});
    if (!Judge(header.status())) continue;
    ASSERT_LE(header->data_offset, std::ssize(bytes));
    ASSERT_TRUE(IsReadable(header->type));
    ASSERT_EQ(header->data_size, ArraySize(header->shape, header->type));
  }
}

TEST_F(FuzzTest, NpyFiles) {
  const std::string data(96, '\1');
  const std::array seeds = {Npy("<f4", {3, 4}, data), Npy(">u2", {2, 3, 4}, data, true)};
  for (int round = Rounds(2000); round > 0; --round) ReadArray(ChangeBytes(OneOf(seeds)));
}

TEST_F(FuzzTest, AnArchiveGivesItsTrueNumbersOrNone) {
  WriteArchive("seed", {{"x.npy", Npy("|u1", {3}, "\1\2\3")}, {"y.npy", ""}});
  const std::string seed = ReadFile(root_ / "seed").value();
  for (int round = Rounds(2000); round > 0; --round) {
    if (const auto numbers = ReadArray(ChangeBytes(seed))) {
      ASSERT_EQ(*numbers, (std::vector<float>{1, 2, 3}));
    }
  }
}

TEST_F(FuzzTest, AModelFileGivesItsTrueContentOrNone) {
  WriteModel("seed");
  const std::string seed = ReadFile(root_ / "seed").value();
  const size_t index = seed.find("PK\1\2");
  for (int round = Rounds(1000); round > 0; --round) {
    WriteAnew("model", Below(2) == 0 ? ChangeBytes(seed)
                                     : seed.substr(0, index) + ChangeBytes(seed.substr(index)));
    absl::StatusOr<KerasFile> file = KerasFile::Open(root_ / "model", "model");
    if (!Judge(file.ok() ? file->OpenWeights(root_, /*quick=*/false) : file.status())) continue;
    ASSERT_EQ(file->config(), "{ }");
    ASSERT_TRUE(file->Check(std::array{SavedVariable{"layers/dense/vars/0", {3, 2}}}).ok());
  }
}

TEST_F(FuzzTest, CheckpointNotes) {
  const std::string seed = Serialize({.micro_batch = 2, .history = {{{{"loss", 0.5}}, 1}}});
  for (int round = Rounds(1000); round > 0; --round) {
    const absl::StatusOr<RunState> state =
        ParseRunState(Below(2) == 0 ? ChangeBytes(seed) : ChangeValues(Json::parse(seed)));
    if (!Judge(state.status())) continue;
    ASSERT_GT(state->micro_batch, 0);
    ASSERT_GE(std::min(state->position.epoch, state->position.batch), 0);
    ASSERT_TRUE(ParseRunState(Serialize(*state)).ok());
  }
}

TEST_F(FuzzTest, AModelThatIsAcceptedCanBePlanned) {
  const std::unique_ptr<Backend> backend = MakeCpuBackend(2);
  for (const char* name :
       {"attention.json", "operations.json", "pictures.json", "sequences.json"}) {
    const std::string seed = ReadFile(Path(CONFIGS_FOLDER) / name).value();
    ASSERT_EQ(ReadKerasConfig(seed).status(), absl::OkStatus());
    const Json parsed = Json::parse(seed);
    for (int round = Rounds(300); round > 0; --round) {
      const std::string text = Below(8) == 0 ? ChangeBytes(seed) : ChangeValues(parsed);
      SCOPED_TRACE(text);
      const absl::StatusOr<Model> model = ReadKerasConfig(text);
      if (!Judge(model.status())) continue;
      const absl::StatusOr<Plan> plan =
          PlanMicroBatch(*model, WorkloadOf(8, 20, 3), backend->costs(), round % 2 == 0 ? 8 : 3);
      if (!Judge(plan.status())) continue;
      Bytes variables = 0;
      for (const Variable& variable : model->variables) {
        variables += ArraySize(variable.shape, kFloat32Element).value();
      }
      ASSERT_GE(plan->footprint.host, variables);
    }
  }
}

}  // namespace
}  // namespace trainshed::trainer
