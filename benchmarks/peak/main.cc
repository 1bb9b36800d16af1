// Prints the most floating-point operations a second that this process's CPUs can do, in float32
// and then in bfloat16. The loops touch only registers, so no real matrix product can be faster.
// A rate is 0 where the CPUs lack the instructions.

#include <immintrin.h>
#include <sched.h>

#include <algorithm>
#include <chrono>
#include <cstdint>
#include <iostream>
#include <thread>
#include <vector>

namespace {

constexpr int64_t kRounds = 2'000'000;
// Independent sums: enough to fill two pipelines with a latency of six cycles, and few enough for
// the 16 registers of AVX2.
constexpr int kSums = 14;
// Many short trials, so that one of them has the machine to itself.
constexpr int kTrials = 60;

// The instructions are written out, since a compiler would merge the equal sums or drop them.
#define TRAINSHED_REPEAT(Vector, instruction)                            \
  const Vector factor{};                                                 \
  Vector sums[kSums]{};                                                  \
  for (int64_t round = 0; round < kRounds; ++round) {                    \
    _Pragma("GCC unroll 16") for (auto& sum : sums) {                    \
      asm volatile(instruction " %1, %1, %0" : "+v"(sum) : "v"(factor)); \
    }                                                                    \
  }

[[gnu::target("avx2,fma")]] void Avx2() { TRAINSHED_REPEAT(__m256, "vfmadd231ps") }
[[gnu::target("avx512f")]] void Avx512() { TRAINSHED_REPEAT(__m512, "vfmadd231ps") }
[[gnu::target("avx512f,avx512bf16")]] void Bfloat16() { TRAINSHED_REPEAT(__m512, "vdpbf16ps") }

// Runs `loop` on every CPU at once. One of its instructions does `multiply_adds`.
double Rate(void (*loop)(), int multiply_adds) {
  cpu_set_t cpus;
  if (sched_getaffinity(0, sizeof(cpus), &cpus) != 0) return 0;
  const int count = CPU_COUNT(&cpus);
  double best = 0;
  for (int trial = 0; trial < kTrials; ++trial) {
    std::vector<std::jthread> threads(count);
    const auto start = std::chrono::steady_clock::now();
    for (std::jthread& thread : threads) thread = std::jthread(loop);
    threads.clear();
    const std::chrono::duration<double> time = std::chrono::steady_clock::now() - start;
    best = std::max(best, 2.0 * multiply_adds * kSums * kRounds * count / time.count());
  }
  return best;
}

}  // namespace

int main() {
  double float32 = 0;
  if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma")) float32 = Rate(Avx2, 8);
  if (__builtin_cpu_supports("avx512f")) float32 = std::max(float32, Rate(Avx512, 16));
  const double bfloat16 = __builtin_cpu_supports("avx512bf16") ? Rate(Bfloat16, 32) : 0;
  std::cout << float32 << ' ' << bfloat16 << '\n';
}
