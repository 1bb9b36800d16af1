// Products in bfloat16 on the host build: that they round, where, and in how much workspace.
#include "worker/trainer/gpu/kernels/bfloat16.h"

#include <bit>
#include <cmath>
#include <cstdint>
#include <limits>
#include <memory>
#include <span>
#include <utility>
#include <vector>

#include "gmock/gmock.h"
#include "tests/trainer/gpu/host_build.h"
#include "worker/trainer/gpu/gpu_backend.h"

namespace trainshed::trainer::gpu {
namespace {

using ::testing::Each;

TEST(ToBfloat16Test, RoundsToTheNearestWithTiesToEven) {
  const auto round = [](uint32_t bits) { return ToBfloat16(std::bit_cast<float>(bits)); };
  EXPECT_EQ(round(0x3f807fff), 0x3f80);
  EXPECT_EQ(round(0x3f808000), 0x3f80);
  EXPECT_EQ(round(0x3f808001), 0x3f81);
  EXPECT_EQ(round(0xbf818000), 0xbf82);
  EXPECT_EQ(ToBfloat16(std::numeric_limits<float>::infinity()), 0x7f80);
  for (const uint32_t nan : {0x7f800001u, 0xffffffffu}) {
    EXPECT_TRUE(std::isnan(std::bit_cast<float>(uint32_t{round(nan)} << 16)));
  }
}

class Bfloat16Test : public HostBuildTest {
 protected:
  // It rounds to 1, and its square is exact in float32.
  static constexpr float kValue = 1 + 0x1p-9f, kSquare = kValue * kValue;
  static constexpr Offset kResult = MiB(2), kWorkspace = MiB(3);

  // Runs an operation whose inputs are at 0, and returns the `count` floats that it makes of them.
  std::vector<float> Run(Op op, int count, Vendor vendor = Vendor::kCuda, Limits limits = {}) {
    const std::unique_ptr<Backend> backend = MakeBackend(vendor, limits);
    op.workspace = kWorkspace;
    op.workspace_bytes = backend->costs().WorkspaceBytes(op);
    EXPECT_EQ(backend->Allocate(kWorkspace + op.workspace_bytes, kAlignment), absl::OkStatus());
    has_bfloat16_ = backend->HasBfloat16();
    std::vector<float> values(kResult / sizeof(float), kValue);
    EXPECT_EQ(backend->Write(0, std::as_bytes(std::span(values))), absl::OkStatus());
    EXPECT_EQ(backend->Run(backend->Prepare({&op, 1}).value(), 0), absl::OkStatus());
    values.resize(count);
    EXPECT_EQ(backend->Read(kResult, std::as_writable_bytes(std::span(values))), absl::OkStatus());
    return values;
  }

  static Op Product(int64_t m, int64_t n, int64_t k, bool bfloat16 = true) {
    return Op(Gemm{.a = 0,
                   .b = 0,
                   .c = kResult,
                   .m = m,
                   .n = n,
                   .k = k,
                   .lda = k,
                   .ldb = n,
                   .ldc = n,
                   .bfloat16 = bfloat16});
  }

  bool has_bfloat16_ = false;
};

TEST_F(Bfloat16Test, OperandsAreRoundedAndSumsAreNot) {
  for (const Vendor vendor : {Vendor::kCuda, Vendor::kHip}) {
    EXPECT_THAT(Run(Product(65, 67, 301), 65 * 67, vendor), Each(301));
    EXPECT_TRUE(has_bfloat16_);
  }
  EXPECT_THAT(Run(Product(65, 67, 301), 65 * 67, Vendor::kCuda, {.tile_floats = 900}), Each(301));
}

TEST_F(Bfloat16Test, OnlyFlaggedAndWideProductsAreRounded) {
  EXPECT_THAT(Run(Product(64, 64, 2, /*bfloat16=*/false), 64 * 64), Each(2 * kSquare));
  EXPECT_THAT(Run(Product(63, 64, 2), 63 * 64), Each(2 * kSquare));
}

TEST_F(Bfloat16Test, AnOlderGpuStaysInFloat32AndSaysSo) {
  Inject("Generation:7");
  EXPECT_THAT(Run(Product(64, 64, 2), 64 * 64), Each(2 * kSquare));
  EXPECT_FALSE(has_bfloat16_);
  Inject("Generation:10");
  EXPECT_THAT(Run(Product(64, 64, 2), 64 * 64, Vendor::kHip), Each(2 * kSquare));
  EXPECT_FALSE(has_bfloat16_);
}

// The first two have sums that are long enough to be split.
TEST_F(Bfloat16Test, EveryPassOfAConvolutionIsRounded) {
  Window window{.height = 65, .channels = 1101, .out_height = 64, .window_h = 2};
  window.width = window.out_width = 2;
  EXPECT_THAT(Run(Op(Convolution{.x = 0,
                                 .kernel = 0,
                                 .y = kResult,
                                 .images = 1,
                                 .window = window,
                                 .filters = 65,
                                 .bfloat16 = true}),
                  128 * 65),
              Each(2202));

  window = {.width = 2, .channels = 33, .window_w = 2};
  ConvolutionBackward op{.x = 0,
                         .kernel = 0,
                         .dy = 0,
                         .dkernel = kResult,
                         .images = 2203,
                         .window = window,
                         .filters = 65,
                         .bfloat16 = true};
  EXPECT_THAT(Run(Op(op), 66 * 65), Each(2203));
  std::swap(op.dx, op.dkernel);
  EXPECT_THAT(Run(Op(op), 2203 * 66), Each(65));
}

TEST_F(Bfloat16Test, NoShapeNeedsMuchWorkspace) {
  const std::unique_ptr<Backend> backend = MakeBackend(Vendor::kCuda);
  for (const Op& op :
       {Product(5'000'000, 64, 300), Product(64, 64, 9'000'000), Product(30'000, 30'000, 30'000)}) {
    EXPECT_LE(backend->costs().WorkspaceBytes(op), MiB(37));
  }
  for (const int groups : {1, 32, 1024}) {
    const Window window{.height = 56,
                        .width = 56,
                        .channels = 1024,
                        .out_height = 56,
                        .out_width = 56,
                        .window_h = 3,
                        .window_w = 3};
    const Op op(ConvolutionBackward{.x = 0,
                                    .kernel = 0,
                                    .dy = 0,
                                    .dx = 0,
                                    .dkernel = 0,
                                    .images = 256,
                                    .window = window,
                                    .filters = 2048,
                                    .groups = groups,
                                    .bfloat16 = true});
    EXPECT_LE(backend->costs().WorkspaceBytes(op), MiB(69)) << groups;
  }
}

}  // namespace
}  // namespace trainshed::trainer::gpu
