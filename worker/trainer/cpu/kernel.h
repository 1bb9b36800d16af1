// How an operation becomes something to run.
//
// One function both sizes an operation's workspace and makes its kernel, so the two always agree.
#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <vector>

#include "absl/status/status.h"
#include "worker/trainer/backend/ops.h"
#include "worker/trainer/cpu/library.h"
#include "worker/trainer/cpu/split.h"
#include "worker/trainer/cpu/thread_pool.h"

namespace trainshed::trainer::cpu {

// A part of the workspace, aligned to a cache line.
struct Scratch {
  int64_t offset = 0;
  int64_t thread_stride = 0;  // In bytes; 0 if threads share it.
};

// Where a kernel runs.
struct Frame {
  // Null for kNone.
  template <typename T = float>
  T* At(Offset offset) const {
    if (offset == kNone) return nullptr;
    return reinterpret_cast<T*>(offset >= kStaged ? slot + (offset - kStaged) : arena + offset);
  }

  template <typename T = float>
  T* At(Scratch scratch, int thread = 0) const {
    return reinterpret_cast<T*>(workspace + scratch.offset + thread * scratch.thread_stride);
  }

  const StepInputs& step() const { return *At<StepInputs>(kStaged); }

  void Call(const Routine* routine, int thread, const float* a, const float* b, float* c) const {
    routine->Run(thread, a, b, c, At<std::byte>(routine_scratch, thread));
  }

  // Calls `body` with the Range of each piece, in parallel.
  template <typename Body>
  void ForEach(const Split& split, const Body& body) const {
    pool->Run(split.count(), [&](int64_t piece, int) { body(split[piece]); });
  }

  std::byte* arena = nullptr;
  std::byte* slot = nullptr;
  std::byte* workspace = nullptr;
  Scratch routine_scratch;
  ThreadPool* pool = nullptr;
};

using Kernel = std::function<void(const Frame&)>;

// Runs one after another.
Kernel InTurn(std::vector<Kernel> stages);

// Collects what one kernel needs.
class Builder {
 public:
  // Borrows `library`. If `sizing_only`, generates no code, and the kernel must not be run.
  Builder(Library* library, bool sizing_only) : library_(library), sizing_only_(sizing_only) {}

  int threads() const { return library_->threads(); }
  bool prefers_library() const { return library_->preferred(); }

  // Room for `words` values of 4 bytes.
  Scratch Shared(int64_t words);
  Scratch PerThread(int64_t words);

  // What is taken after Rewind(Mark()) shares memory with what was taken between the two, and so
  // must be for a later stage of the kernel.
  int64_t Mark() const { return taken_bytes_; }
  void Rewind(int64_t mark) { taken_bytes_ = mark; }

  // For Frame::Call. A failure shows in status().
  const Routine* Use(const ProductShape& shape);

  // Returns Frame::routine_scratch. Called last.
  Scratch Finish();

  int64_t workspace_bytes() const { return workspace_bytes_; }
  const std::vector<const Routine*>& routines() const { return routines_; }
  const absl::Status& status() const { return status_; }

 private:
  Library* library_;
  bool sizing_only_;
  int64_t taken_bytes_ = 0, workspace_bytes_ = 0;
  std::vector<const Routine*> routines_;
  absl::Status status_;
};

#define TRAINSHED_DECLARE_BUILD(Name) Kernel Build(const Name& op, Builder& builder);
TRAINSHED_FOR_EACH_OP(TRAINSHED_DECLARE_BUILD)
#undef TRAINSHED_DECLARE_BUILD

// Both at once, for `only_pooled`. Needs no more workspace than the convolution alone.
Kernel Build(const Convolution& op, const Pool& pool, Builder& builder);

}  // namespace trainshed::trainer::cpu
