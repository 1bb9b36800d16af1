#include "worker/trainer/engine/plan.h"

#include <algorithm>
#include <cstddef>
#include <numeric>
#include <optional>
#include <utility>
#include <variant>

#include "absl/strings/str_cat.h"
#include "base/status_macros.h"
#include "worker/trainer/engine/compiler.h"
#include "worker/trainer/engine/layout.h"
#include "worker/trainer/engine/recomputation.h"

namespace trainshed::trainer {
namespace {

// With the limits on a model, this keeps every size far from overflow.
constexpr int64_t kLargestBatch = int64_t{1} << 20;

std::vector<int64_t> BatchesOf(int64_t batch_size, int64_t examples) {
  if (examples <= 0) return {};
  if (batch_size <= 0 || examples % batch_size == 0) return {batch_size};
  if (examples < batch_size) return {examples};
  return {batch_size, examples % batch_size};
}

absl::StatusOr<int64_t> LargestBatch(const Workload& workload) {
  int64_t largest = 0;
  for (const auto* batches : {&workload.training_batches, &workload.evaluation_batches}) {
    for (const int64_t batch : *batches) {
      if (batch < 1 || batch > kLargestBatch) {
        return absl::InvalidArgumentError(
            absl::StrCat("the batch size must be from 1 to ", kLargestBatch, ", not ", batch));
      }
      largest = std::max(largest, batch);
    }
  }
  if (largest == 0) return absl::InvalidArgumentError("there are no examples");
  return largest;
}

const Node* FirstBatchNormalization(const Model& model) {
  const auto found = std::ranges::find_if(model.nodes, [](const Node& node) {
    const auto* normalize = std::get_if<layer::Normalize>(&node.layer);
    return normalize != nullptr && normalize->kind == NormKind::kBatch;
  });
  return found == model.nodes.end() ? nullptr : &*found;
}

std::vector<std::string> CaveatsOf(const Model& model, const Layout& layout) {
  const Node* found = FirstBatchNormalization(model);
  if (!layout.split || found == nullptr) return {};
  return {absl::StrCat("BatchNormalization (", found->name,
                       ") takes its statistics from each micro-batch of ", layout.micro_batch,
                       ", so the result differs from that of whole batches")};
}

int64_t DivideUp(int64_t count, int64_t divisor) { return (count + divisor - 1) / divisor; }

Plan PlanLayout(const Model& model, const Workload& workload, const BackendCosts& costs,
                const Layout& layout, RecomputingPass pass) {
  Plan plan{.workload = workload,
            .micro_batch = layout.micro_batch,
            .slot = layout.slot_bytes,
            .caveats = CaveatsOf(model, layout),
            .recomputation = std::move(pass.recomputation),
            .repeated_work = pass.repeated_work};
  std::vector<Op> ops;
  for (const ProgramKey& key : ProgramsOf(workload, layout)) {
    const Program program = Compile(model, layout, costs, key, plan.recomputation);
    plan.arena = std::max(plan.arena, program.arena_end);
    ops.insert(ops.end(), program.ops.begin(), program.ops.end());
  }
  plan.footprint = costs.FootprintOf(plan.arena, plan.slot);
  plan.footprint.host += costs.CodeBytes(ops);
  return plan;
}

bool Recomputes(const Model& model, const Workload& workload) {
  return NeedsWholeBatches(model) && !workload.training_batches.empty();
}

// `workload` has passed LargestBatch.
Layout LayOutUpTo(const Model& model, const Workload& workload, int64_t micro_batch) {
  const int64_t batch = LargestBatch(workload).value();
  return LayOut(model, workload, model.splits() ? std::min(micro_batch, batch) : batch);
}

// Plans that keep the training batches as they are. Larger evaluation batches run in parts, if the
// objective allows it.
class RecomputingPlans {
 public:
  RecomputingPlans(const Model& model, const Workload& workload, const BackendCosts& costs,
                   int64_t micro_batch_limit)
      : model_(model),
        workload_(workload),
        costs_(costs),
        layout_(
            LayOutUpTo(model, workload,
                       std::min(micro_batch_limit, std::ranges::max(workload.training_batches)))),
        graph_(TracePass(model, layout_, costs, layout_.micro_batch)) {}

  // The tightest pass may pack so badly that a looser one takes less.
  Plan Least() const {
    const RecomputingPass most = RecomputeMost(graph_);
    Plan best = Make(most);
    if (graph_.steps.size() > kMostStepsToRetry) return best;
    const Bytes step = most.peak / 20 + 1;
    for (Bytes limit = most.peak; limit <= most.peak + 2 * step; limit += step) {
      if (layout_.lasting_bytes + limit + step > best.arena) break;
      std::optional<RecomputingPass> pass = RecomputeWithin(graph_, limit);
      if (!pass) continue;
      if (Plan plan = Make(*std::move(pass)); plan.arena < best.arena) best = std::move(plan);
    }
    return best;
  }

  // Starts from what `budget` leaves for the pass, given the rest of `whole`, and lowers that for
  // as long as packing wastes too much.
  std::optional<Plan> Within(Footprint budget, const Plan& whole) const {
    Bytes limit = ArenaWithin(budget, whole) - layout_.lasting_bytes;
    for (int attempt = 1; attempt <= 12; ++attempt) {
      std::optional<RecomputingPass> pass = RecomputeWithin(graph_, limit);
      if (!pass) break;
      const Bytes peak = pass->peak, percent = peak / 100 + 1;
      Plan plan = Make(*std::move(pass));
      if (Fits(plan, budget)) return plan;
      limit = peak - std::clamp(plan.arena - ArenaWithin(budget, plan), percent * attempt / 2,
                                percent * (1 + attempt));
    }
    return std::nullopt;
  }

 private:
  // The server gives planning only seconds.
  static constexpr size_t kMostStepsToRetry = 2500;

  // The largest arena, up to its own, with which `plan` would fit. A GPU rounds it up to pages.
  Bytes ArenaWithin(Footprint budget, const Plan& plan) const {
    const Bytes code = plan.footprint.host - costs_.FootprintOf(plan.arena, plan.slot).host;
    Bytes fits = 0, too_much = plan.arena + 1;
    while (too_much - fits > 1) {
      const Bytes arena = std::midpoint(fits, too_much);
      const Footprint size = costs_.FootprintOf(arena, plan.slot);
      (size.host + code <= budget.host && size.device <= budget.device ? fits : too_much) = arena;
    }
    return fits;
  }

  Plan Make(RecomputingPass pass) const {
    return PlanLayout(model_, workload_, costs_, layout_, std::move(pass));
  }

  const Model& model_;
  const Workload& workload_;
  const BackendCosts& costs_;
  const Layout layout_;
  const PassGraph graph_;
};

}  // namespace

Workload WorkloadOf(int64_t batch_size, int64_t examples, int64_t validation_examples) {
  return {BatchesOf(batch_size, examples), BatchesOf(batch_size, validation_examples)};
}

bool NeedsWholeBatches(const Model& model) {
  return !model.splits() || FirstBatchNormalization(model) != nullptr;
}

absl::StatusOr<Plan> PlanMicroBatch(const Model& model, const Workload& workload,
                                    const BackendCosts& costs, int64_t micro_batch) {
  RETURN_IF_ERROR(LargestBatch(workload).status());
  if (micro_batch < 1) return absl::InvalidArgumentError("a micro-batch needs an example");
  return PlanLayout(model, workload, costs, LayOutUpTo(model, workload, micro_batch), {});
}

absl::StatusOr<Plan> PlanLeast(const Model& model, const Workload& workload,
                               const BackendCosts& costs, int64_t micro_batch_limit) {
  RETURN_IF_ERROR(LargestBatch(workload).status());
  if (micro_batch_limit < 1 || !Recomputes(model, workload)) {
    return PlanMicroBatch(model, workload, costs, std::min<int64_t>(micro_batch_limit, 1));
  }
  return RecomputingPlans(model, workload, costs, micro_batch_limit).Least();
}

absl::StatusOr<Plan> PlanWithin(const Model& model, const Workload& workload,
                                const BackendCosts& costs, Footprint budget,
                                int64_t micro_batch_limit) {
  ASSIGN_OR_RETURN(Plan whole, PlanMicroBatch(model, workload, costs, micro_batch_limit));
  if (Fits(whole, budget)) return whole;
  const bool recomputes = Recomputes(model, workload);
  if (recomputes) {
    const RecomputingPlans plans(model, workload, costs, micro_batch_limit);
    if (std::optional<Plan> plan = plans.Within(budget, whole)) return *std::move(plan);
  }
  ASSIGN_OR_RETURN(Plan best, PlanLeast(model, workload, costs, micro_batch_limit));
  if (!Fits(best, budget)) {
    const bool host = best.footprint.host > budget.host;
    return absl::ResourceExhaustedError(absl::StrCat(
        "training needs ", FormatSize(host ? best.footprint.host : best.footprint.device), " of ",
        host ? "memory" : "GPU memory", ", and only ",
        FormatSize(std::max<Bytes>(0, host ? budget.host : budget.device)), " is available"));
  }
  if (recomputes) return best;
  // Searches on the number of micro-batches, so that they come out even.
  ASSIGN_OR_RETURN(const int64_t batch, LargestBatch(workload));
  int64_t too_few = DivideUp(batch, whole.micro_batch) - 1, enough = batch;
  while (enough - too_few > 1) {
    const int64_t parts = (too_few + enough) / 2;
    ASSIGN_OR_RETURN(Plan plan, PlanMicroBatch(model, workload, costs, DivideUp(batch, parts)));
    if (Fits(plan, budget)) {
      best = std::move(plan);
      enough = parts;
    } else {
      too_few = parts;
    }
  }
  return best;
}

}  // namespace trainshed::trainer
