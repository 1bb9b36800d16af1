#include "worker/trainer/engine/engine.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <cstring>
#include <utility>

#include "absl/memory/memory.h"
#include "absl/strings/str_cat.h"
#include "base/status_macros.h"
#include "worker/trainer/engine/compiler.h"

namespace trainshed::trainer {
namespace {

// Nadam's momentum in the update numbered `step`, from 1.
double NadamMomentum(const OptimizerRule& rule, int64_t step) {
  return (1.0 - rule.mean_rate) * (1 - 0.5 * std::pow(0.96, static_cast<double>(step)));
}

}  // namespace

absl::StatusOr<std::unique_ptr<Engine>> Engine::Create(Model model, Plan plan,
                                                       std::unique_ptr<Backend> backend) {
  auto engine = absl::WrapUnique(new Engine(std::move(model), std::move(plan), std::move(backend)));
  RETURN_IF_ERROR(engine->Start());
  return engine;
}

Engine::Engine(Model model, Plan plan, std::unique_ptr<Backend> backend)
    : model_(std::move(model)),
      plan_(std::move(plan)),
      layout_(LayOut(model_, plan_.workload, plan_.micro_batch)),
      backend_(std::move(backend)),
      learning_rate_(model_.optimizer.learning_rate) {}

absl::Status Engine::Start() {
  const auto split = [&](int64_t batch) { return batch > plan_.micro_batch; };
  if (!model_.splits() &&
      (layout_.split || std::ranges::any_of(plan_.workload.evaluation_batches, split))) {
    return absl::InternalError("the memory plan splits batches, and this model needs them whole");
  }
  RETURN_IF_ERROR(backend_->Allocate(plan_.arena, plan_.slot));
  for (int slot = 0; slot < kStagingSlots; ++slot) slots_[slot] = backend_->Slot(slot);
  for (const ProgramKey& key : ProgramsOf(plan_.workload, layout_)) RETURN_IF_ERROR(Prepare(key));
  if (!model_.constants.empty()) {
    RETURN_IF_ERROR(backend_->Write(layout_.constants, std::as_bytes(std::span(model_.constants))));
  }
  if (model_.optimizer.momentum_product != kAbsent) {
    RETURN_IF_ERROR(WriteVariable(model_.optimizer.momentum_product, 0, std::array{1.0f}));
  }
  if (model_.optimizer.initial_slot == 0) return absl::OkStatus();

  constexpr int64_t kPiece = 1 << 16;
  const std::vector<float> piece(kPiece, model_.optimizer.initial_slot);
  for (VariableId id = 0; id < std::ssize(model_.variables); ++id) {
    if (model_.variables[id].slot_of == kAbsent) continue;
    const int64_t count = ElementCount(model_.variables[id].shape);
    for (int64_t first = 0; first < count; first += kPiece) {
      RETURN_IF_ERROR(
          WriteVariable(id, first, std::span(piece).first(std::min(kPiece, count - first))));
    }
  }
  return absl::OkStatus();
}

absl::Status Engine::Prepare(ProgramKey key) {
  if (programs_.contains(key)) return absl::OkStatus();
  const Program program = Compile(model_, layout_, backend_->costs(), key, plan_.recomputation);
  if (program.arena_end > plan_.arena) {
    return absl::ResourceExhaustedError(absl::StrCat("a step of ", key.examples, " examples needs ",
                                                     FormatSize(program.arena_end), ", and ",
                                                     FormatSize(plan_.arena), " was planned"));
  }
  ASSIGN_OR_RETURN(const int number, backend_->Prepare(program.ops));
  programs_[key] = number;
  return absl::OkStatus();
}

std::optional<std::string> Engine::PrecisionNote() const {
  if (backend_->HasBfloat16() || std::ranges::none_of(model_.nodes, &Node::bfloat16)) {
    return std::nullopt;
  }
  return "this device has no bfloat16 arithmetic, so the mixed_bfloat16 layers train in float32";
}

float Engine::learning_rate() const {
  return model_.optimizer.schedule ? model_.optimizer.schedule(iteration_) : learning_rate_;
}

StepInputs Engine::InputsOf(BatchPart part) {
  const OptimizerRule& rule = model_.optimizer.rule;
  StepInputs inputs{.seed = seed_,
                    .iteration = iteration_,
                    .first_example = static_cast<int32_t>(part.first),
                    .batch_examples = static_cast<int32_t>(part.batch_examples),
                    .learning_rate = learning_rate()};
  const int64_t step = iteration_ + 1;
  const auto unbiased = [&](float rate) {
    return 1 - std::pow(1.0 - rate, static_cast<double>(step));
  };
  double size = inputs.learning_rate;
  if (rule.kind == OptimizerKind::kAdam) {
    size = size * std::sqrt(unbiased(rule.square_rate)) / unbiased(rule.mean_rate);
  } else if (rule.kind == OptimizerKind::kAdamax) {
    size /= unbiased(rule.mean_rate);
  } else if (rule.kind == OptimizerKind::kNadam) {
    if (product_iteration_ > step) {
      product_iteration_ = 0;
      momentum_product_ = 1;
    }
    while (product_iteration_ < step && momentum_product_ > 1e-50) {
      momentum_product_ *= NadamMomentum(rule, ++product_iteration_);
    }
    const double next = NadamMomentum(rule, step + 1);
    inputs.momentum_product = static_cast<float>(momentum_product_);
    inputs.square_scale = static_cast<float>(1 / unbiased(rule.square_rate));
    inputs.gradient_step =
        static_cast<float>(size * (1 - NadamMomentum(rule, step)) / (1 - momentum_product_));
    size *= next / (1 - momentum_product_ * next);
  }
  inputs.step_size = static_cast<float>(size);
  return inputs;
}

absl::StatusOr<Offset> Engine::Locate(VariableId variable, int64_t first, size_t count) const {
  if (variable < 0 || variable >= std::ssize(model_.variables) || first < 0 ||
      first + static_cast<int64_t>(count) > ElementCount(model_.variables[variable].shape)) {
    return absl::OutOfRangeError(
        absl::StrCat("variable ", variable, " has no ", count, " elements from ", first));
  }
  return layout_.values[variable] + Words(first);
}

absl::Status Engine::WriteVariable(VariableId variable, int64_t first,
                                   std::span<const float> values) {
  ASSIGN_OR_RETURN(const Offset place, Locate(variable, first, values.size()));
  return backend_->Write(place, std::as_bytes(values));
}

absl::Status Engine::ReadVariable(VariableId variable, int64_t first, std::span<float> values) {
  ASSIGN_OR_RETURN(const Offset place, Locate(variable, first, values.size()));
  return backend_->Read(place, std::as_writable_bytes(values));
}

void* Engine::Input(int slot, int feed) const { return slots_[slot] + layout_.inputs[feed]; }

absl::Status Engine::Run(Phase phase, int64_t examples, int slot) {
  const auto program = programs_.find({phase, examples});
  if (program == programs_.end()) {
    return absl::InternalError(absl::StrCat("no step of ", examples, " examples was planned"));
  }
  return backend_->Run(program->second, slot);
}

absl::Status Engine::RunPart(bool training, int slot, BatchPart part) {
  const std::vector<int64_t>& planned =
      training ? plan_.workload.training_batches : plan_.workload.evaluation_batches;
  if (planned.empty() || part.batch_examples > std::ranges::max(planned) || part.first < 0 ||
      part.first >= part.batch_examples || part.first % plan_.micro_batch != 0) {
    return absl::InternalError(absl::StrCat("no part from example ", part.first, " of a batch of ",
                                            part.batch_examples, " was planned"));
  }
  if (std::ranges::count(planned, part.batch_examples) == 0) {
    // All its programs, so that none can fail after another has run.
    const int64_t rest = part.batch_examples % plan_.micro_batch;
    const Phase phase = training ? Phase::kTrain : Phase::kEvaluate;
    if (rest > 0) RETURN_IF_ERROR(Prepare({phase, rest}));
    if (training) RETURN_IF_ERROR(Prepare({Phase::kUpdate, part.batch_examples}));
  }
  const StepInputs step = InputsOf(part);
  std::memcpy(slots_[slot], &step, sizeof(step));
  RETURN_IF_ERROR(backend_->Upload(slot));

  const int64_t examples = std::min(plan_.micro_batch, part.batch_examples - part.first);
  if (training && layout_.split && part.first == 0) RETURN_IF_ERROR(Run(Phase::kClear, 0, slot));
  RETURN_IF_ERROR(Run(training ? Phase::kTrain : Phase::kEvaluate, examples, slot));
  if (part.first + examples < part.batch_examples) return absl::OkStatus();
  if (!training) return Run(Phase::kClose, 0, slot);
  ++iteration_;
  return Run(Phase::kUpdate, part.batch_examples, slot);
}

absl::Status Engine::Train(int slot, BatchPart part) {
  return RunPart(/*training=*/true, slot, part);
}

absl::Status Engine::Evaluate(int slot, BatchPart part) {
  return RunPart(/*training=*/false, slot, part);
}

absl::StatusOr<Totals> Engine::ReadTotals() {
  Totals totals{.tallies = std::vector<Tally>(TallyCount(model_))};
  RETURN_IF_ERROR(
      backend_->Read(layout_.totals, std::as_writable_bytes(std::span(&totals.loss, 1))));
  RETURN_IF_ERROR(
      backend_->Read(layout_.TallyAt(0), std::as_writable_bytes(std::span(totals.tallies))));
  return totals;
}

absl::Status Engine::WriteTotals(Totals totals) {
  totals.tallies.resize(TallyCount(model_));
  RETURN_IF_ERROR(backend_->Write(layout_.totals, std::as_bytes(std::span(&totals.loss, 1))));
  return backend_->Write(layout_.TallyAt(0), std::as_bytes(std::span(totals.tallies)));
}

}  // namespace trainshed::trainer
