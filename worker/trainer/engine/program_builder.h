// Collects a program's operations, and packs its buffers so that those never alive together share
// memory.
#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "absl/functional/function_ref.h"
#include "base/units.h"
#include "worker/trainer/backend/backend.h"
#include "worker/trainer/backend/ops.h"
#include "worker/trainer/engine/layout.h"
#include "worker/trainer/engine/packing.h"

namespace trainshed::trainer {

struct Program {
  std::vector<Op> ops;
  Bytes arena_end = 0;
  std::vector<Block> blocks;  // Of its buffers and workspaces.
};

// A place in one of a program's buffers, a fixed place, or nowhere.
struct Ref {
  Offset offset = kNone;
  int buffer = -1;

  explicit operator bool() const { return offset != kNone; }
  bool operator==(const Ref&) const = default;
  Ref Skipping(int64_t floats) const { return {offset + Words(floats), buffer}; }
};

// What a program does with its buffers, before they have places.
struct Recording {
  struct Operation {
    Op op;
    std::vector<int> buffers;  // Those that it uses, some perhaps twice.
  };
  std::vector<Operation> operations;
  std::vector<Block> buffers;
};

class ProgramBuilder {
 public:
  // Calls `emit` twice, and it must do the same each time: once to learn how long each buffer
  // lives, and once with the buffers in their places, which start at `start`. See Pack for
  // `guide`.
  static Program Build(const BackendCosts& costs, Offset start,
                       absl::FunctionRef<void(ProgramBuilder&)> emit,
                       std::span<const Block> guide = {});
  // Calls `emit` once. It must not use Repeat.
  static Recording Record(const BackendCosts& costs, absl::FunctionRef<void(ProgramBuilder&)> emit);

  const BackendCosts& costs() const { return costs_; }
  int operation_count() const { return static_cast<int>(ops_.size()); }
  // The number that the next new buffer will have.
  int next_buffer() const { return next_buffer_; }

  Ref NewBuffer(int64_t floats);

  // An operand of the next operation emitted. A buffer lives from its first use to its last.
  Offset Use(Ref ref);
  // The same, as the view of a Blend whose only extent is the last.
  View UseFlat(Ref ref) { return {Use(ref), {0, 0, 1}}; }

  template <typename Kind>
  void Emit(const Kind& op) {
    Add(Op(op));
  }

  // Keeps all that the last operation used alive through the next one too.
  void HoldThroughNext();
  // Whether that next operation is still to come.
  bool holding() const { return holding_; }

  // Calls `emit`, which did the same once before when next_buffer() was `first_buffer`. It gets the
  // same Refs from NewBuffer, but from now on they name new memory, and the old is free from its
  // last use.
  void Repeat(int first_buffer, absl::FunctionRef<void()> emit);

 private:
  explicit ProgramBuilder(const BackendCosts& costs) : costs_(costs) {}

  int NewBlock(Bytes size);
  Offset UseBlock(int block);
  void Add(Op op);

  const BackendCosts& costs_;
  bool placed_ = false, holding_ = false;
  std::vector<Block> blocks_;
  int next_block_ = 0, next_buffer_ = 0;
  std::vector<int> block_of_buffer_;
  std::vector<int> next_blocks_, last_blocks_;  // Used by the next operation, and by the last.
  std::vector<Op> ops_;
  std::vector<std::vector<int>>* recorded_uses_ = nullptr;  // Buffers, by operation.
};

}  // namespace trainshed::trainer
