#include "worker/trainer/program/start_engine.h"

#include <algorithm>
#include <cmath>
#include <string>
#include <utility>

#include "absl/strings/str_cat.h"
#include "base/status_macros.h"
#include "worker/trainer/program/backends.h"
#include "worker/trainer/program/failure.h"
#include "worker/trainer/program/sizing.h"

namespace trainshed::trainer {
namespace {

void AnnouncePlan(const Task& task, const Settings& settings, const Plan& plan) {
  const int64_t batch = task.training.SizeOf(0);
  std::string saving;
  if (plan.micro_batch < batch) {
    absl::StrAppend(&saving, "; each batch of ", batch, " runs in micro-batches of ",
                    plan.micro_batch);
  }
  if (!plan.recomputation.empty()) {
    absl::StrAppend(&saving, "; to keep each batch whole, ",
                    std::max(1L, std::lround(100 * plan.repeated_work)),
                    "% of the forward pass is computed again");
  }
  if (!saving.empty() || !settings.quiet) {
    const Bytes device = plan.footprint.device;
    Say(absl::StrCat(
        "training on ", settings.device, " in ", FormatSize(plan.footprint.host), " of memory",
        device > 0 ? absl::StrCat(" and ", FormatSize(device), " on the GPU") : "", saving));
  }
  for (const std::string& caveat : plan.caveats) Say(caveat);
}

}  // namespace

absl::StatusOr<std::unique_ptr<Engine>> StartEngine(const Task& task, const Settings& settings,
                                                    int64_t micro_batch_limit, bool announce) {
  absl::StatusOr<std::unique_ptr<Backend>> made = MakeBackend(settings.device);
  RETURN_IF_ERROR(FromBackend(made.status(), settings.device));
  ASSIGN_OR_RETURN(Plan plan, FitToBudget(task, settings, (*made)->costs(), micro_batch_limit));
  if (announce) AnnouncePlan(task, settings, plan);
  absl::StatusOr<std::unique_ptr<Engine>> engine =
      Engine::Create(task.model, std::move(plan), *std::move(made));
  RETURN_IF_ERROR(FromBackend(engine.status(), settings.device));
  return engine;
}

}  // namespace trainshed::trainer
