// The host build of each plug-in against the CPU backend, and the self-check that is made of that.
#include "worker/trainer/gpu/check/parity.h"

#include <set>
#include <string>
#include <variant>

#include "gmock/gmock.h"
#include "tests/trainer/gpu/host/runtime.h"
#include "tests/trainer/gpu/host_build.h"
#include "worker/trainer/cpu/cpu_backend.h"
#include "worker/trainer/gpu/check/self_check.h"
#include "worker/trainer/gpu/gpu_backend.h"
#include "worker/trainer/gpu/launch/lower.h"

namespace trainshed::trainer::gpu {
namespace {

using ::testing::HasSubstr;

class ParityTest : public HostBuildTest {
 protected:
  static absl::Status Check(Vendor vendor, const Limits& limits, Thoroughness thoroughness) {
    return CheckParity(*MakeBackend(vendor, limits), *MakeCpuBackend(1), thoroughness).status();
  }
};

TEST_F(ParityTest, EveryOperationMatchesOnCuda) {
  EXPECT_EQ(Check(Vendor::kCuda, {}, {.rounds = 96}), absl::OkStatus());
}

TEST_F(ParityTest, EveryOperationMatchesOnHip) {
  EXPECT_EQ(Check(Vendor::kHip, {}, {.first_round = 96, .rounds = 32}), absl::OkStatus());
}

TEST_F(ParityTest, SmallTilesAndGridsChangeNothing) {
  EXPECT_EQ(Check(Vendor::kCuda, {.tile_floats = 2048, .blocks = 3, .narrowest_rounded = 1},
                  {.rounds = 48}),
            absl::OkStatus());
  EXPECT_EQ(Check(Vendor::kCuda, {.tile_floats = 40, .blocks = 1}, {.rounds = 8}),
            absl::OkStatus());
}

TEST_F(ParityTest, AGpuWithoutBfloat16MatchesInThePlannedWorkspace) {
  Inject("Generation:7");
  EXPECT_EQ(Check(Vendor::kCuda, {}, {}), absl::OkStatus());
}

TEST_F(ParityTest, LargeOperandsMatch) {
  EXPECT_EQ(Check(Vendor::kCuda, {}, {.rounds = 8, .size = 8}), absl::OkStatus());
}

template <class... Kernels>
size_t CountOf(KernelList<Kernels...> /*list*/) {
  return sizeof...(Kernels);
}

TEST(SelfCheckCoverageTest, UsesEveryOperationAndKernel) {
  std::set<std::string> operations;
  std::vector<Step> all;
  std::vector<std::byte> memory(MiB(16));
  for (int round = 0; round < Thoroughness{}.rounds; ++round) {
    for (const Recipe& recipe : Recipes()) {
      Trial trial(round, Thoroughness{}.size);
      recipe.make(trial);
      for (const Op& op : trial.ops()) {
        operations.insert(op.name());
        Steps steps({}, {memory.data(), memory.data()}, 0, &all);
        op.Visit([&](const auto& operation) { Lower(operation, steps); });
      }
    }
  }
  std::set<uint32_t> kernels;
  for (const Step& step : all) {
    if (const auto* launch = std::get_if<KernelStep>(&step)) kernels.insert(launch->kernel);
  }
  EXPECT_EQ(kernels.size(), CountOf(AllKernels{}));
#define NAME_OF(Name) #Name,
  EXPECT_EQ(operations, (std::set<std::string>{TRAINSHED_FOR_EACH_OP(NAME_OF)}));
}

class SelfCheckTest : public HostBuildTest {
 protected:
  static absl::Status Start(Vendor vendor = Vendor::kCuda) {
    return MakeBackend(vendor, {}, CheckOnFirstUse)->Allocate(kAlignment, kAlignment);
  }

  static bool StartRunsKernels(Vendor vendor = Vendor::kCuda) {
    const int64_t before = host_gpu::CountSoFar().kernels_run;
    EXPECT_EQ(Start(vendor), absl::OkStatus());
    return host_gpu::CountSoFar().kernels_run > before;
  }
};

TEST_F(SelfCheckTest, RunsOnceForEachDriverAndPlugin) {
  EXPECT_TRUE(StartRunsKernels());
  EXPECT_FALSE(StartRunsKernels());
  EXPECT_TRUE(StartRunsKernels(Vendor::kHip));
  Inject("DriverVersion:13010");
  EXPECT_TRUE(StartRunsKernels());
}

TEST_F(SelfCheckTest, RunsEachTimeWithoutACacheFolder) {
  Write("trainshed", "A file where the folder would be.");
  EXPECT_TRUE(StartRunsKernels());
  EXPECT_TRUE(StartRunsKernels());
}

TEST_F(SelfCheckTest, WrongAnswersAreRefusedAndNotRemembered) {
  Inject("Arithmetic:1");
  for (int attempt = 0; attempt < 2; ++attempt) {
    const absl::Status status = Start();
    EXPECT_TRUE(absl::IsUnimplemented(status)) << status;
    EXPECT_THAT(status.message(), HasSubstr("failed its self-check against the CPU: in round 0"));
    EXPECT_THAT(status.message(), HasSubstr("matrix products"));
  }
}

TEST_F(SelfCheckTest, ALibraryThatRefusesBfloat16LeavesTheGpuInFloat32) {
  Inject("BlasMixedGemm:15");
  const std::unique_ptr<Backend> checked = MakeBackend(Vendor::kCuda, {}, CheckOnFirstUse);
  ASSERT_EQ(checked->Allocate(kAlignment, kAlignment), absl::OkStatus());
  EXPECT_FALSE(checked->HasBfloat16());

  const int64_t before = host_gpu::CountSoFar().kernels_run;
  const std::unique_ptr<Backend> later = MakeBackend(Vendor::kCuda, {}, CheckOnFirstUse);
  ASSERT_EQ(later->Allocate(kAlignment, kAlignment), absl::OkStatus());
  EXPECT_FALSE(later->HasBfloat16());
  EXPECT_EQ(host_gpu::CountSoFar().kernels_run, before);
}

TEST_F(SelfCheckTest, AFullGpuIsNotBlamed) {
  Inject("Malloc:2");
  EXPECT_TRUE(absl::IsResourceExhausted(Start()));
}

}  // namespace
}  // namespace trainshed::trainer::gpu
