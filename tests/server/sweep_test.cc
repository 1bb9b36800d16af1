#include <set>

#include "gmock/gmock.h"
#include "server/sweep/placeholders.h"
#include "server/sweep/points.h"
#include "server/sweep/points_file.h"

namespace trainshed::server {
namespace {

using testing::ElementsAre;
using testing::HasSubstr;
using Words = std::vector<std::string>;

TEST(PointsFileTest, HoweverItWasSavedItHasTheSameRows) {
  for (const std::string_view content : {
           "lr,layers\n0.1,\"64,64\"\n0.01,8\n",
           "\xef\xbb\xbflr,layers\r\n0.1,\"64,64\"\r\n0.01,8",
           "lr;layers\n0.1;64,64\n;\n\n0.01;8\n",
           "sep=;\r\nlr;layers\r\n0.1;64,64\r\n0.01;8\r\n",
           "lr\tlayers\r0.1\t64,64\r0.01\t8\r",
           "\n \"lr\" , layers ,\n 0.1 , \"64,64\" ,\n,,\n0.01,8,\n\n",
           ",lr,layers\n0,0.1,\"64,64\"\n1,0.01,8\n",
           "lr,layers\n0.1,\"64,64\"\n\xef\xbb\xbflr,layers\n0.01,8\n",
           "\xef\xbb\xbf{\"lr\":0.1,\"layers\":\"64,64\"}\r\n\r\n{\"layers\":8,\"lr\":0.01}",
           R"([{"lr": 0.1, "layers": "64,64"}, {"lr": 1e-2, "layers": 8}])",
       }) {
    SCOPED_TRACE(content);
    const absl::StatusOr<PointTable> table = ReadPointsFile(content);
    ASSERT_TRUE(table.ok()) << table.status();
    EXPECT_THAT(table->names, ElementsAre("lr", "layers"));
    EXPECT_THAT(table->rows, ElementsAre(Words{"0.1", "64,64"}, Words{"0.01", "8"}));
  }
}

TEST(PointsFileTest, WhatIsAmbiguousOrBrokenIsNamedWithItsLine) {
  const std::vector<std::pair<std::string, std::string>> cases = {
      {"a,b\n1,2\n\n3\n", "line 4 has 1 value"},
      {"a,b\n1,2,3\n", "quote a value that holds a ','"},
      {"My runs\na,b\n1,2\n", "the header that ends in 'My runs' has 1"},
      {"// Runs\n{\"a\":1,\"b\":2}\n", "line 1 is not a JSON object"},
      {"a,b\n1,\"2\n3,4\n", "line 2 has a quote that is never closed"},
      {"a;b\n0,1;2\n", "line 2 has 0,1, which may be a number with a decimal comma"},
      {"a,b;c\n1,2;3\n", "both commas and semicolons"},
      {"a\ncaf\xe9\n", "line 2 is not UTF-8"},
      {std::string("a\0\n\0", 4), "UTF-16"},
      {"{\"a\":1}\n{\"b\":1}\n", "line 2 lacks 'a'"},
      {"{\"a\":1}\n{\"a\":1,\"b\":1}\n", "line 2 has 'b'"},
      {"{\"a\":1}\n{\"a\":\n", "line 2 is not a JSON object"},
      {std::string(100'000, '['), "is not a JSON object"},
      {"a,b\n\n", "no rows"},
      {"\r\n", "empty"}};
  for (const auto& [content, complaint] : cases) {
    EXPECT_THAT(ReadPointsFile(content).status().message(), HasSubstr(complaint));
  }
}

TEST(GridTest, CommasInQuotesAndBracketsAreParts) {
  EXPECT_THAT(*SplitValues(R"(1, [2,3] ,"a,""b""",f(x,y),)"),
              ElementsAre("1", "[2,3]", R"(a,"b")", "f(x,y)"));
  EXPECT_THAT(SplitValues("1,,2").status().message(), HasSubstr("a value is missing"));
  EXPECT_THAT(SplitValues("[1,2").status().message(), HasSubstr("never closed"));
}

absl::StatusOr<Points> GridOf(const Words& axes) {
  v1::Sweep sweep;
  sweep.mutable_typed_grid()->Assign(axes.begin(), axes.end());
  return Points::Read(sweep);
}

TEST(GridTest, EachPointComesOnceAndTheFirstFiveAreFromAcrossTheGrid) {
  const std::vector<v1::SweepRun> runs = *GridOf({"a=1,2,3,4,5", "b=1,2,3,4,5,6"})->Expand();
  std::set<std::string> points;
  std::set<std::string> first_values;
  for (const v1::SweepRun& run : runs) {
    points.insert(run.parameters(0).value() + run.parameters(1).value());
    if (points.size() > kTrialRuns) continue;
    for (const v1::Parameter& each : run.parameters())
      first_values.insert(each.name() + each.value());
  }
  EXPECT_EQ(runs.size(), 30);
  EXPECT_EQ(points.size(), 30);
  EXPECT_EQ(first_values.size(), 10);
}

TEST(GridTest, AHugeGridIsCountedWithoutBeingExpanded) {
  Words axes;
  while (axes.size() < 90) axes.push_back("p" + std::to_string(axes.size()) + "=1,2,3");
  EXPECT_EQ(GridOf(axes)->count(), std::numeric_limits<int64_t>::max());
  EXPECT_THAT(GridOf({"a=1", "a=2"}).status().message(), HasSubstr("given twice"));
}

// The command of the only run, or else the complaint.
Words Filled(const Words& command, const Words& axes) {
  const Points points = *GridOf(axes);
  const std::vector<v1::SweepRun> runs = *points.Expand();
  v1::JobSpec spec;
  spec.mutable_command()->Assign(command.begin(), command.end());
  const absl::Status status = CheckPlaceholders(spec, points.grid_names(), runs);
  if (!status.ok()) return {std::string(status.message())};
  FillRun(runs.front(), spec);
  return {spec.command().begin(), spec.command().end()};
}

TEST(PlaceholderTest, AValueIsTextAndOtherBracesStay) {
  EXPECT_THAT(Filled({"run", "--a={a}", "{b}{b}", "{{a}}", "${a}", R"({"k": {b}})"},
                     {"a=\"{b} $(x); y\"", "b=2"}),
              ElementsAre("run", "--a={b} $(x); y", "22", "{a}", "${a}", R"({"k": 2})"));
}

TEST(PlaceholderTest, SlipsAreRefused) {
  EXPECT_THAT(Filled({"run", "{a}", "--lr={lrr}"}, {"a=1"}), ElementsAre(HasSubstr("has {lrr}")));
  EXPECT_THAT(Filled({"run", "{a}"}, {"a=1", "b=1,2"}), ElementsAre(HasSubstr("uses {b}")));
  EXPECT_THAT(Filled({"bash", "-lc", "echo {a}"}, {"a=x;y"}), ElementsAre(HasSubstr("as code")));
  EXPECT_THAT(Filled({"sh", "-c", "echo \"$1\"", "sh", "{a}"}, {"a=x;y"}).back(), "x;y");
}

}  // namespace
}  // namespace trainshed::server
