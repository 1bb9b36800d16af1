#include "server/jobs/likeness.h"

#include "absl/strings/str_split.h"
#include "gtest/gtest.h"

namespace trainshed::server {
namespace {

v1::JobSpec Running(std::string_view arguments) {
  v1::JobSpec spec;
  spec.add_command("train");
  for (const std::string_view word : absl::StrSplit(arguments, '|')) spec.add_command(word);
  return spec;
}

v1::JobSpec With(const char* name, const char* value, bool inherited = false) {
  v1::JobSpec spec = Running("");
  v1::EnvironmentVariable& variable = *spec.add_environment();
  variable.set_name(name);
  variable.set_value(value);
  variable.set_inherited(inherited);
  return spec;
}

bool Alike(const v1::JobSpec& a, const v1::JobSpec& b) {
  return ProfileKey("owner", a, "code") == ProfileKey("owner", b, "code");
}

using Pairs = std::vector<std::pair<const char*, const char*>>;

TEST(LikenessTest, ValuesThatCostNoMemoryMakeNoDifference) {
  for (const auto& [a, b] :
       Pairs{{"--lr|0.1", "--lr|3e-4"},
             {"--lr|1", "--lr|0.5"},
             {"--learning_rate=2", "--learning_rate=1e-5"},
             {"optim.lr=0.3", "optim.lr=0.01"},
             {"--seed|1|--batch|8", "--seed|-2|--batch|8"},
             {"--eta|0.01", "--eta|0.001"},
             {"0.5", "0.01"},
             {"-c|run --lr 0.2 --output-dir a", "-c|run --lr 0.3 --output-dir b"}}) {
    EXPECT_TRUE(Alike(Running(a), Running(b))) << a << " and " << b;
  }
  EXPECT_TRUE(Alike(With("LR", "0.2"), With("LR", "0.3")));
  EXPECT_TRUE(Alike(With("SHLVL", "1", true), With("SHLVL", "2", true)));
  EXPECT_TRUE(Alike(With("TOKEN", "12345678901"), With("TOKEN", "other")));
}

TEST(LikenessTest, AnythingThatMaySizeTheJobMakesANewOne) {
  for (const auto& [a, b] : Pairs{{"--batch-size|32", "--batch-size|64"},
                                  {"--lr|0.1|32", "--lr|0.1|64"},
                                  {"--lr=0.1|32", "--lr=0.1|64"},
                                  {"--width|0.5", "--width|0.75"},
                                  {"--model-name|small", "--model-name|large"},
                                  {"--output-dim|10", "--output-dim|1000"},
                                  {"--out|10", "--out|1000"},
                                  {"--lr|--amp", "--lr|--float64"}}) {
    EXPECT_FALSE(Alike(Running(a), Running(b))) << a << " and " << b;
  }
  EXPECT_FALSE(Alike(With("LAYERS", "2"), With("LAYERS", "24")));
  EXPECT_FALSE(Alike(With("BATCH_SIZE", "2", true), With("BATCH_SIZE", "24", true)));
  EXPECT_NE(ProfileKey("one", Running(""), ""), ProfileKey("another", Running(""), ""));
  EXPECT_NE(ProfileKey("one", Running(""), "code"), ProfileKey("one", Running(""), "other code"));
}

}  // namespace
}  // namespace trainshed::server
