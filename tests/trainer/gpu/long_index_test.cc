// Kernels on elements past 2^32. Each is called for one index, in memory that is otherwise never
// touched, so this takes a few pages.
#include <sys/mman.h>

#include <cstdint>

#include "base/units.h"
#include "gtest/gtest.h"
#include "worker/trainer/gpu/kernels/list.h"

namespace trainshed::trainer::gpu {
namespace {

constexpr int64_t kRows = 5'000'000, kColumns = 1000, kLast = kRows * kColumns - 1;

class LongIndexTest : public ::testing::Test {
 protected:
  void SetUp() override {
    if (mapping_ == MAP_FAILED) GTEST_SKIP() << "this host does not overcommit memory";
  }
  ~LongIndexTest() override { munmap(mapping_, kBytes); }

  static constexpr Bytes kBytes = 4 * (kLast + 1);
  void* const mapping_ = mmap(nullptr, kBytes, PROT_READ | PROT_WRITE,
                              MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  float* const large_ = static_cast<float*>(mapping_);
  float row_[kColumns] = {};
};

TEST_F(LongIndexTest, ElementsAndRows) {
  row_[kColumns - 1] = 3;
  ActivateKernel{
      .columns = kColumns, .stride = kColumns, .x = large_, .bias = row_, .y = large_}(kLast);
  const Strided all{large_, {kColumns * 1000, kColumns, 1}};
  BlendKernel{.middle = 1000, .last = kColumns, .out = all, .a = all, .scale = 2}(kLast);
  EXPECT_EQ(large_[kLast], 6);
  EXPECT_EQ((PlainTerm{.x = large_, .row_stride = kColumns}.Column(kColumns - 1)(kRows - 1)), 6);
}

TEST_F(LongIndexTest, EmbeddingTables) {
  const int32_t index = kRows - 1;
  const StepInputs step{.step_size = 1};
  const LossTotals totals{.gradient_scale = 1};
  row_[kColumns - 1] = -4;
  UpdateKernel{.columns = kColumns,
               .step = &step,
               .totals = &totals,
               .indices = &index,
               .gradients = row_,
               .weights = large_}(kColumns - 1);
  EXPECT_EQ(large_[kLast], 4);
  const LookupKey key = LookupKey{kRows - 1} << 32;
  ScatterKernel{.rows = {&key, row_, 1, kColumns}, .out = large_}(kColumns - 1);
  EXPECT_EQ(large_[kLast], 0);
  large_[kLast] = 7;
  GatherKernel{.columns = kColumns, .table = large_, .indices = &index, .out = row_}(kColumns - 1);
  EXPECT_EQ(row_[kColumns - 1], 7);
}

TEST_F(LongIndexTest, Images) {
  const Window window{.height = 100, .width = 10, .out_height = 100, .out_width = 10};
  const Tile last{.pixels = {kLast, kLast + 1}, .taps = {0, 1}};
  row_[0] = 5;
  FoldKernel{.first = kLast, .window = window, .tile = last, .patches = row_, .dx = large_}(0);
  EXPECT_EQ(large_[kLast], 5);
  UnfoldKernel{.window = window, .tile = last, .x = large_, .patches = &row_[1]}(0);
  EXPECT_EQ(row_[1], 5);
}

TEST_F(LongIndexTest, DepthwiseImages) {
  const Depthwise shape{.window = {.channels = kColumns}, .filters = kColumns, .multiplier = 1};
  row_[kColumns - 1] = 3;
  large_[kLast] = 2;
  DepthwiseKernel{.shape = shape, .x = large_, .kernel = row_, .y = large_}(kLast);
  DepthwiseInputGradientKernel{.shape = shape, .kernel = row_, .dy = large_, .dx = large_}(kLast);
  EXPECT_EQ(large_[kLast], 18);
}

}  // namespace
}  // namespace trainshed::trainer::gpu
