#include "server/jobs/planner.h"

#include <algorithm>
#include <csignal>

#include "absl/strings/str_format.h"
#include "gmock/gmock.h"
#include "gtest/gtest.h"
#include "server/machine/capped_child.h"

namespace trainshed::server {
namespace {

using ::testing::ElementsAre;
using ::testing::HasSubstr;

constexpr v1::DeviceKind kHost = v1::DEVICE_KIND_HOST;
constexpr v1::DeviceKind kCuda = v1::DEVICE_KIND_CUDA;
constexpr v1::DeviceKind kHip = v1::DEVICE_KIND_HIP;

class WithPlanTest : public ::testing::Test {
 protected:
  void Declare(v1::DeviceKind kind, int mebibytes) {
    v1::MemoryRequest& memory = *spec_.add_memory();
    memory.set_kind(kind);
    memory.set_minimum_bytes(MiB(mebibytes));
    memory.set_preferred_bytes(MiB(mebibytes));
  }

  // The job's requests, or why it is refused.
  std::vector<std::string> Outcome() const {
    const absl::StatusOr<v1::JobSpec> spec = WithPlan(spec_, plan_);
    if (!spec.ok()) return {std::string(spec.status().message())};
    std::vector<std::string> requests;
    for (const v1::MemoryRequest& memory : spec->memory()) {
      requests.push_back(
          absl::StrFormat("%s %d-%d%s%s", memory.kind() == kHost ? "host" : "gpu",
                          std::max(memory.minimum_bytes(), memory.awaited_bytes()) >> 20,
                          memory.preferred_bytes() >> 20, memory.planned() ? " planned" : "",
                          memory.cpu_only() ? " cpu_only" : ""));
    }
    return requests;
  }

  v1::JobSpec spec_;
  TrainerPlan plan_ = {{kHost, {MiB(500), MiB(500), MiB(600), MiB(900)}},
                       {kCuda, {MiB(700), MiB(200), MiB(800), MiB(1000)}}};
};

TEST_F(WithPlanTest, PlansEachKindThatTheJobMayGet) {
  EXPECT_THAT(Outcome(), ElementsAre("host 600-900 planned cpu_only", "gpu 800-1000 planned"));
  spec_.mutable_gpu()->set_kind(kHost);
  EXPECT_THAT(Outcome(), ElementsAre("host 600-900 planned cpu_only"));
}

TEST_F(WithPlanTest, AModelWithWholeBatchesAwaitsThemButCanDoWithLess) {
  plan_ = ReadPlan(R"({"cpu": {"least": 5000000, "minimum": 9000000, "preferred": 9000000, )"
                   R"("least_host": 5000000, "whole_batches": true}})")
              .value();
  const v1::MemoryRequest memory = WithPlan(spec_, plan_).value().memory(0);
  EXPECT_EQ(memory.minimum_bytes(), 5000000);
  EXPECT_EQ(memory.awaited_bytes(), 9000000);
  Declare(kHost, 4);
  EXPECT_THAT(Outcome(), ElementsAre(HasSubstr("cannot split, even if it recomputes")));
}

TEST_F(WithPlanTest, KeepsCapsButDropsOneWithoutAPlugIn) {
  Declare(kHost, 300);
  Declare(kCuda, 700);
  Declare(kHip, 700);
  EXPECT_THAT(Outcome(), ElementsAre("host 300-300", "gpu 700-700"));
}

TEST_F(WithPlanTest, AHostCapMustSuitTheCpuUnlessTheJobInsistsOnAGpu) {
  Declare(kHost, 100);
  EXPECT_THAT(Outcome(), ElementsAre(HasSubstr("needs 500 MiB")));
  spec_.mutable_gpu()->set_exclusive(true);
  EXPECT_THAT(Outcome(), ElementsAre(HasSubstr("needs 200 MiB")));
}

TEST_F(WithPlanTest, RefusesAGpuCapThatOneExampleExceeds) {
  Declare(kCuda, 600);
  EXPECT_THAT(Outcome(), ElementsAre(HasSubstr("--gpu-memory is 600 MiB")));
}

TEST_F(WithPlanTest, AMissingPlugInIsRefusedUnlessTheCpuWillDo) {
  spec_.mutable_gpu()->set_kind(kHip);
  EXPECT_THAT(Outcome(), ElementsAre(HasSubstr("has no HIP plug-in")));
  spec_.mutable_gpu()->set_fallback_cpu(true);
  EXPECT_THAT(Outcome(), ElementsAre("host 600-900 planned cpu_only"));
}

absl::StatusOr<std::string> RunScript(const std::string& script,
                                      absl::Duration time = absl::Minutes(2)) {
  signal(SIGCHLD, SIG_IGN);
  return RunCapped({"/bin/sh", "-c", script}, {"WORD=given"}, {MiB(32), KiB(64), time});
}

TEST(CappedChildTest, GetsOnlyItsOwnVariablesAndMayDieAsItLikes) {
  EXPECT_EQ(RunScript("echo $WORD $HOME; echo bye >&2; kill -KILL $$").value(), "given\nbye\n");
}

TEST(CappedChildTest, IsHeldToEachCap) {
  EXPECT_EQ(RunScript("while :; do echo 1234567890; done").status().message(),
            "printed more than 64 KiB");
  EXPECT_EQ(RunScript("a=a; while [ ${#a} -lt 100000000 ]; do a=$a$a; done; exec sleep 60")
                .status()
                .message(),
            "took more than 32 MiB of memory");
  EXPECT_EQ(RunScript("exec sleep 60", absl::Milliseconds(50)).status().message(),
            "took more than 50ms");
}

}  // namespace
}  // namespace trainshed::server
