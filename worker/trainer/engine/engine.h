// Trains one model on one backend, within one plan.
#pragma once

#include <cstdint>
#include <map>
#include <memory>
#include <optional>
#include <span>
#include <string>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "worker/trainer/backend/backend.h"
#include "worker/trainer/engine/layout.h"
#include "worker/trainer/engine/plan.h"
#include "worker/trainer/engine/totals.h"  // IWYU pragma: export
#include "worker/trainer/model/model.h"

namespace trainshed::trainer {

// The part of a batch that a slot holds: examples from `first`, which is a multiple of the plan's
// micro_batch, up to that many or to the batch's end. The parts of a batch are run in order.
struct BatchPart {
  int64_t batch_examples = 0;  // At most the largest of its kind in the plan's workload.
  int64_t first = 0;
};

// All its state is in the variables, the iteration, the learning rate, the seed and the totals:
// with those restored between two batches, training goes on with the same bits. Not thread-safe,
// but see Input.
class Engine {
 public:
  // Allocates all memory and prepares every program. Weights start as zeros, and the optimizer's
  // slots as Keras starts them. `plan` was made with this backend's costs.
  static absl::StatusOr<std::unique_ptr<Engine>> Create(Model model, Plan plan,
                                                        std::unique_ptr<Backend> backend);

  const Model& model() const { return model_; }
  const Plan& plan() const { return plan_; }

  // What the user should be told if the model asks for bfloat16, and the device has none.
  std::optional<std::string> PrecisionNote() const;

  // A run of a variable's elements in row-major order, so that a large one can pass in pieces.
  absl::Status WriteVariable(VariableId variable, int64_t first, std::span<const float> values);
  absl::Status ReadVariable(VariableId variable, int64_t first, std::span<float> values);

  int64_t iteration() const { return iteration_; }
  void set_iteration(int64_t iteration) { iteration_ = iteration; }
  // For the next update. The model's schedule, if it has one, overrides the rate that was set.
  float learning_rate() const;
  void set_learning_rate(float learning_rate) { learning_rate_ = learning_rate; }
  void set_seed(uint64_t seed) { seed_ = seed; }

  // Where to put up to micro_batch examples of Model::feeds()[feed], one after another, as float32
  // or int32 (see Feed). The addresses never change. Any thread may ask for them and fill them,
  // except between Train or Evaluate on that slot and the return of AwaitSlot.
  void* Input(int slot, int feed) const;
  absl::Status AwaitSlot(int slot) { return backend_->AwaitSlot(slot); }

  // Run what the slot holds. After a batch's last part, Train updates the weights and counts an
  // iteration. For the sizes in the plan's workload they allocate nothing, and on a GPU they do not
  // wait. Another size is prepared when it first comes; if it does not fit the arena, they fail
  // with ResourceExhausted before its first part has any effect.
  absl::Status Train(int slot, BatchPart part);
  absl::Status Evaluate(int slot, BatchPart part);

  // These wait for the backend, so they are not for every step. Training and evaluation add to
  // the same totals; writing `{}` resets them.
  absl::StatusOr<Totals> ReadTotals();
  absl::Status WriteTotals(Totals totals);

 private:
  Engine(Model model, Plan plan, std::unique_ptr<Backend> backend);

  absl::Status Start();
  absl::StatusOr<Offset> Locate(VariableId variable, int64_t first, size_t count) const;
  absl::Status Prepare(ProgramKey key);
  StepInputs InputsOf(BatchPart part);
  absl::Status Run(Phase phase, int64_t examples, int slot);
  absl::Status RunPart(bool training, int slot, BatchPart part);

  const Model model_;
  const Plan plan_;
  const Layout layout_;
  const std::unique_ptr<Backend> backend_;
  std::byte* slots_[kStagingSlots] = {};
  std::map<ProgramKey, int> programs_;
  int64_t iteration_ = 0;
  float learning_rate_;
  uint64_t seed_ = 0;
  // Nadam's product of momentums, as it is after so many updates.
  int64_t product_iteration_ = 0;
  double momentum_product_ = 1;
};

}  // namespace trainshed::trainer
