#include "tests/trainer/cpu/rig.h"

#include <gtest/gtest.h>

#include <algorithm>
#include <bit>
#include <cmath>
#include <cstring>

#include "absl/log/check.h"
#include "worker/trainer/cpu/cpu_backend.h"
#include "worker/trainer/cpu/split.h"

namespace trainshed::trainer {
namespace {

constexpr uint32_t kNan = 0x7fc12345;
constexpr int64_t kFenceWords = kAlignment / 4;

int64_t WithFence(int64_t words) { return cpu::RoundUp(words + kFenceWords, kFenceWords); }

}  // namespace

Offset Rig::Add(const std::vector<uint32_t>& words) {
  const int64_t start = std::ssize(arena_);
  arena_.resize(start + WithFence(std::ssize(words)), kNan);
  std::ranges::copy(words, arena_.begin() + start);
  tensors_.push_back({4 * start, std::ssize(words)});
  return 4 * start;
}

Offset Rig::Floats(const Values& values) {
  std::vector<uint32_t> words;
  for (const double value : values) {
    words.push_back(std::bit_cast<uint32_t>(static_cast<float>(value)));
  }
  return Add(words);
}

Offset Rig::Integers(const std::vector<int32_t>& values) {
  return Add({values.begin(), values.end()});
}

Offset Rig::Random(int64_t count, double low, double high) {
  Values values(count);
  for (double& value : values) value = low + (high - low) * std::ldexp(random(), -32);
  return Floats(values);
}

Offset Rig::Factors(int64_t count, bool bfloat16) {
  if (!bfloat16) return Random(count);
  Values values(count);
  for (double& value : values) value = static_cast<double>(random() % 257) / 128 - 1;
  return Floats(values);
}

Offset Rig::Mask(int64_t count) {
  Values values(count);
  for (double& value : values) value = random() % 3 != 0;
  return Floats(values);
}

Offset Rig::Output(int64_t count) { return Add(std::vector<uint32_t>(count, kNan)); }

std::vector<uint32_t> Rig::RunOn(int threads, std::vector<Op> ops) const {
  const std::unique_ptr<Backend> backend = MakeCpuBackend(threads, prefer_library);
  Bytes most = 0;
  for (Op& op : ops) {
    op.workspace = 4 * std::ssize(arena_);
    op.workspace_bytes = backend->costs().WorkspaceBytes(op);
    most = std::max(most, op.workspace_bytes);
  }
  std::vector<uint32_t> memory = arena_;
  memory.resize(arena_.size() + WithFence(most / 4), kNan);
  CHECK_OK(backend->Allocate(4 * std::ssize(memory), sizeof step));
  CHECK_OK(backend->Write(0, std::as_bytes(std::span(memory))));
  std::memcpy(backend->Slot(0), &step, sizeof step);
  CHECK_OK(backend->Upload(0));
  const absl::StatusOr<int> program = backend->Prepare(ops);
  CHECK_OK(program);
  CHECK_OK(backend->Run(*program, 0));
  CHECK_OK(backend->Read(0, std::as_writable_bytes(std::span(memory))));
  EXPECT_EQ(std::count(memory.end() - kFenceWords, memory.end(), kNan), kFenceWords)
      << "the workspace was overrun";
  memory.resize(arena_.size());
  return memory;
}

void Rig::Run(std::vector<Op> ops, Offset unread) {
  const std::vector<uint32_t> alone = RunOn(1, ops);
  arena_ = RunOn(3, std::move(ops));
  for (const auto [at, count] : tensors_) {
    const auto start = arena_.begin() + at / 4;
    EXPECT_TRUE(at == unread || std::equal(start, start + count, alone.begin() + at / 4))
        << "the tensor at " << at << " depends on the number of threads";
    EXPECT_EQ(std::count(start + count, start + count + kFenceWords, kNan), kFenceWords)
        << "the tensor at " << at << " was overrun";
  }
}

std::vector<int32_t> Rig::ReadIntegers(Offset tensor) const {
  if (tensor == kNone) return {};
  const auto start = arena_.begin() + tensor / 4;
  return {start, start + std::ranges::find(tensors_, tensor, &Tensor::at)->count};
}

Values Rig::Read(Offset tensor) const {
  Values values;
  for (const int32_t word : ReadIntegers(tensor)) values.push_back(std::bit_cast<float>(word));
  return values;
}

void Rig::ExpectNear(Offset tensor, const Values& expected, double tolerance) const {
  const Values actual = Read(tensor);
  ASSERT_EQ(actual.size(), expected.size());
  double scale = 1;
  for (const double value : expected) scale = std::max(scale, std::abs(value));
  for (size_t i = 0; i < actual.size(); ++i) {
    if (std::abs(actual[i] - expected[i]) <= tolerance * scale) continue;
    FAIL() << "element " << i << " of the tensor at " << tensor << " is " << actual[i] << ", not "
           << expected[i];
  }
}

}  // namespace trainshed::trainer
