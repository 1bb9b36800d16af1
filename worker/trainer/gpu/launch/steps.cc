#include "worker/trainer/gpu/launch/steps.h"

#include <algorithm>

namespace trainshed::trainer::gpu {

Offset Steps::Take(Bytes bytes) {
  const Offset offset = workspace_ + taken_;
  taken_ += PiecesOf(bytes, kAlignment) * kAlignment;
  most_taken_ = std::max(most_taken_, taken_);
  return offset;
}

int64_t Steps::RowsPerRun(int64_t rows, int64_t columns) {
  const Teams teams = ColumnTeams(rows, columns);
  const int64_t most_runs = Greatest(4 * kBusyBlocks / PiecesOf(columns, teams.count()), 1);
  // A second kernel costs as much as a few dozen more rows for each thread.
  return Greatest(int64_t{teams.size} * 32, PiecesOf(rows, most_runs));
}

void Steps::AddKernel(uint32_t kernel, int64_t blocks, std::span<const std::byte> argument) {
  if (steps_ == nullptr || blocks <= 0) return;
  steps_->emplace_back(KernelStep{.kernel = kernel,
                                  .blocks = static_cast<uint32_t>(Least(blocks, limits_.blocks)),
                                  .argument = {argument.begin(), argument.end()}});
}

void Steps::Zero(float* memory, int64_t count) {
  if (steps_ != nullptr && count > 0) steps_->emplace_back(ZeroStep{memory, count * sizeof(float)});
}

}  // namespace trainshed::trainer::gpu
