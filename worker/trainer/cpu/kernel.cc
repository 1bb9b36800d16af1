#include "worker/trainer/cpu/kernel.h"

#include <algorithm>
#include <utility>

namespace trainshed::trainer::cpu {

Kernel InTurn(std::vector<Kernel> stages) {
  return [stages = std::move(stages)](const Frame& frame) {
    for (const Kernel& stage : stages) stage(frame);
  };
}

Scratch Builder::Shared(int64_t words) {
  const Scratch scratch = {taken_bytes_, 0};
  taken_bytes_ += 4 * RoundUp(words, kLineFloats);
  workspace_bytes_ = std::max(workspace_bytes_, taken_bytes_);
  return scratch;
}

Scratch Builder::PerThread(int64_t words) {
  words = RoundUp(words, kLineFloats);
  return {Shared(threads() * words).offset, 4 * words};
}

const Routine* Builder::Use(const ProductShape& shape) {
  const absl::StatusOr<const Routine*> routine = library_->Get(shape, !sizing_only_);
  if (!routine.ok()) {
    status_.Update(routine.status());
    return nullptr;
  }
  routines_.push_back(*routine);
  return *routine;
}

Scratch Builder::Finish() {
  int64_t most = 0;
  for (const Routine* routine : routines_) most = std::max(most, routine->scratch_bytes());
  Rewind(workspace_bytes_);
  return PerThread(DivideUp(most, 4));
}

}  // namespace trainshed::trainer::cpu
