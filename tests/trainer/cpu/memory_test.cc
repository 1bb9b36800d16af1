#include <gtest/gtest.h>
#include <unistd.h>

#include <fstream>

#include "worker/trainer/cpu/cpu_backend.h"

namespace trainshed::trainer {
namespace {

Bytes AnonymousBytes() {
  int64_t mapped = 0, resident = 0, shared = 0;
  std::ifstream("/proc/self/statm") >> mapped >> resident >> shared;
  return (resident - shared) * getpagesize();
}

// Many different shapes, so that oneDNN's code outweighs all else.
std::vector<Op> ManyOps(Offset a, Offset b, Offset c) {
  std::vector<Op> ops;
  for (int size = 20; size < 60; ++size) {
    ops.emplace_back(Gemm{
        a, b, c, kNone, 33, size, 70, 70, size, size, false, false, false, {}, /*bfloat16=*/true});
    ops.emplace_back(Convolution{a, b, c, kNone, 4, {8, 8, 5, 6, 6, 3, 3}, size});
  }
  return ops;
}

TEST(MemoryTest, StaysWithinItsEstimateAndDoesNotGrow) {
#if defined(__SANITIZE_ADDRESS__) || defined(__SANITIZE_THREAD__)
  GTEST_SKIP() << "a sanitizer adds memory of its own";
#endif
  const Bytes before = AnonymousBytes();
  const std::unique_ptr<Backend> backend = MakeCpuBackend(2, /*prefer_library=*/true);
  std::vector<Op> ops = ManyOps(0, MiB(1), MiB(2));
  Bytes arena = 0;
  for (Op& op : ops) {
    op.workspace = MiB(3);
    op.workspace_bytes = backend->costs().WorkspaceBytes(op);
    arena = std::max(arena, op.workspace + op.workspace_bytes);
  }
  const Bytes planned =
      backend->costs().FootprintOf(arena, kAlignment).host + backend->costs().CodeBytes(ops);
  ASSERT_TRUE(backend->Allocate(arena, kAlignment).ok());
  const absl::StatusOr<int> program = backend->Prepare(ops);
  ASSERT_TRUE(program.ok());
  ASSERT_TRUE(backend->Run(*program, 0).ok());
  const Bytes after_one_step = AnonymousBytes();
  for (int step = 0; step < 200; ++step) ASSERT_TRUE(backend->Run(*program, 0).ok());
  // The second thread may not have touched its stack and heap in the first step.
  EXPECT_LE(AnonymousBytes(), after_one_step + MiB(1));
  EXPECT_LE(AnonymousBytes() - before, planned);
}

// A job may get fewer CPUs than the server had when it planned.
TEST(MemoryTest, FewerThreadsNeedNoMoreWorkspace) {
  for (const int64_t size : {60, 300, 700, 3000}) {
    const Op op(Gemm{0, 0, 0, kNone, size, 500, 900, 900, 500, 500});
    Bytes with_fewer = 0;
    for (int threads = 1; threads <= 64; ++threads) {
      const Bytes needed = MakeCpuBackend(threads)->costs().WorkspaceBytes(op);
      EXPECT_GE(needed, with_fewer) << size << " rows on " << threads << " threads";
      with_fewer = needed;
    }
  }
}

TEST(MemoryTest, RefusesAWorkspaceThatIsTooSmall) {
  const std::unique_ptr<Backend> backend = MakeCpuBackend(1);
  ASSERT_TRUE(backend->Allocate(MiB(3), kAlignment).ok());
  EXPECT_EQ(backend->Prepare(ManyOps(0, MiB(1), MiB(2))).status().code(),
            absl::StatusCode::kInternal);
}

}  // namespace
}  // namespace trainshed::trainer
