#include "worker/trainer/engine/program_builder.h"

#include <algorithm>
#include <utility>

namespace trainshed::trainer {

Program ProgramBuilder::Build(const BackendCosts& costs, Offset start,
                              absl::FunctionRef<void(ProgramBuilder&)> emit,
                              std::span<const Block> guide) {
  ProgramBuilder builder(costs);
  emit(builder);
  const Offset end = Pack(builder.blocks_, start, guide);
  builder.placed_ = true;
  builder.next_block_ = builder.next_buffer_ = 0;
  builder.ops_.clear();
  emit(builder);
  return {std::move(builder.ops_), end, std::move(builder.blocks_)};
}

Recording ProgramBuilder::Record(const BackendCosts& costs,
                                 absl::FunctionRef<void(ProgramBuilder&)> emit) {
  std::vector<std::vector<int>> uses(1);
  ProgramBuilder builder(costs);
  builder.recorded_uses_ = &uses;
  emit(builder);
  Recording recording;
  recording.operations.reserve(builder.ops_.size());
  for (size_t i = 0; i < builder.ops_.size(); ++i) {
    recording.operations.push_back({builder.ops_[i], std::move(uses[i])});
  }
  recording.buffers.reserve(builder.block_of_buffer_.size());
  for (const int block : builder.block_of_buffer_) {
    recording.buffers.push_back(builder.blocks_[block]);
  }
  return recording;
}

int ProgramBuilder::NewBlock(Bytes size) {
  if (!placed_) blocks_.push_back({.size = size});
  return next_block_++;
}

Ref ProgramBuilder::NewBuffer(int64_t floats) {
  if (next_buffer_ == std::ssize(block_of_buffer_)) block_of_buffer_.emplace_back();
  block_of_buffer_[next_buffer_] = NewBlock(Words(floats));
  return {0, next_buffer_++};
}

Offset ProgramBuilder::UseBlock(int block) {
  Block& used = blocks_[block];
  if (used.first_use < 0) used.first_use = operation_count();
  used.last_use = std::max(used.last_use, operation_count());
  next_blocks_.push_back(block);
  return used.place;
}

Offset ProgramBuilder::Use(Ref ref) {
  if (ref.buffer < 0) return ref.offset;
  if (recorded_uses_ != nullptr) recorded_uses_->back().push_back(ref.buffer);
  return UseBlock(block_of_buffer_[ref.buffer]) + ref.offset;
}

void ProgramBuilder::Add(Op op) {
  const int workspace = NewBlock(placed_ ? 0 : costs_.WorkspaceBytes(op));
  op.workspace_bytes = blocks_[workspace].size;
  if (op.workspace_bytes > 0) op.workspace = UseBlock(workspace);
  ops_.push_back(op);
  last_blocks_.swap(next_blocks_);
  next_blocks_.clear();
  holding_ = false;
  if (recorded_uses_ != nullptr) recorded_uses_->emplace_back();
}

void ProgramBuilder::HoldThroughNext() {
  for (const int block : last_blocks_) UseBlock(block);
  holding_ = true;
}

void ProgramBuilder::Repeat(int first_buffer, absl::FunctionRef<void()> emit) {
  const int resume_at = std::exchange(next_buffer_, first_buffer);
  emit();
  next_buffer_ = resume_at;
}

}  // namespace trainshed::trainer
