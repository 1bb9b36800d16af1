#include "worker/trainer/program/sizing.h"

#include <link.h>
#include <linux/magic.h>
#include <sys/vfs.h>

#include <algorithm>
#include <cstdlib>
#include <span>

#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "absl/strings/str_join.h"
#include "base/status_macros.h"
#include "worker/trainer/engine/totals.h"
#include "worker/trainer/program/backends.h"
#include "worker/trainer/program/failure.h"

namespace trainshed::trainer {
namespace {

// The libraries' own data, stacks, and the heap of HDF5 and libzip as they read and save.
constexpr Bytes kFixedMemory = MiB(10);
#ifdef __SANITIZE_ADDRESS__
// Its shadow memory, and the 256 MiB of freed blocks that it holds back.
constexpr Bytes kSanitizerMemory = MiB(384);
#else
constexpr Bytes kSanitizerMemory = 0;
#endif
// A parsed description is far larger than its text, and the heap keeps what it has had.
constexpr int64_t kBytesForConfigByte = 24;
// A number in the history, with its copies while that is saved.
constexpr Bytes kHistoryNumberMemory = 320;

// Code is usually file cache, and free. Installed on tmpfs it is shared memory, which counts.
Bytes CodeOnTmpfs() {
  Bytes total = 0;
  const auto add = [](dl_phdr_info* object, size_t /*size*/, void* sum) {
    const char* file = *object->dlpi_name == '\0' ? "/proc/self/exe" : object->dlpi_name;
    // A job's own preloaded libraries are small, and the check before it queues does not see them.
    const char* preloaded = std::getenv("LD_PRELOAD");
    if (preloaded != nullptr && absl::StrContains(preloaded, file)) return 0;
    struct statfs filesystem{};
    if (statfs(file, &filesystem) != 0 || filesystem.f_type != TMPFS_MAGIC) return 0;
    for (const ElfW(Phdr) & segment : std::span(object->dlpi_phdr, object->dlpi_phnum)) {
      if (segment.p_type != PT_LOAD) continue;
      *static_cast<Bytes*>(sum) += static_cast<Bytes>(segment.p_filesz);
    }
    return 0;
  };
  dl_iterate_phdr(add, &total);
  return total;
}

// None of it depends on the number of examples.
Bytes MemoryAroundEngine(const Task& task, const Settings& settings) {
  const int64_t arrays = std::ssize(task.training_arrays) + std::ssize(task.validation_arrays);
  const int64_t logs =
      std::ssize(ScoresOf(task.model, {}).logs) * (task.validation.examples > 0 ? 2 : 1);
  return kFixedMemory + kSanitizerMemory + CodeOnTmpfs() +
         kBytesForConfigByte * std::ssize(task.file.config()) +
         kHistoryNumberMemory * (logs + 2) * (settings.epochs - settings.initial_epoch) +
         kRearrangingMemory + BatchStream::kMemory + arrays * ExampleReader::kMemory;
}

Workload WorkloadOf(const Task& task) {
  return trainer::WorkloadOf(task.training.batch_size, task.training.examples,
                             task.validation.examples);
}

absl::Status TooSmall(const Task& task, std::string_view memory, Bytes needed, Bytes budget,
                      Cause cause) {
  const std::string_view least = NeedsWholeBatches(task.model)
                                     ? "even with recomputation, a whole batch"
                                     : "one example at a time";
  // Half a percent more, so that the size is still enough once it is rounded.
  needed += needed / 200;
  return WithCause(absl::ResourceExhaustedError(
                       absl::StrCat(least, " needs ", FormatSize(needed), " of ", memory,
                                    " memory, and the budget is ", FormatSize(budget))),
                   cause);
}

}  // namespace

absl::StatusOr<Plan> FitToBudget(const Task& task, const Settings& settings,
                                 const BackendCosts& costs, int64_t micro_batch_limit) {
  // Only the user may split such a model's batches, and not the budget of an earlier run.
  if (NeedsWholeBatches(task.model)) micro_batch_limit = settings.micro_batch_limit;
  const Footprint budget = settings.budget;
  const Bytes around = MemoryAroundEngine(task, settings);
  absl::StatusOr<Plan> plan = PlanWithin(task.model, WorkloadOf(task), costs,
                                         {budget.host - around, budget.device}, micro_batch_limit);
  if (absl::IsResourceExhausted(plan.status())) {
    plan = PlanLeast(task.model, WorkloadOf(task), costs, micro_batch_limit);
  }
  RETURN_IF_ERROR(plan.status());
  plan->footprint.host += around;
  if (plan->micro_batch > settings.micro_batch_limit) {
    plan->caveats.emplace_back(
        "--microbatch has no effect, since this model's loss or metrics need whole batches");
  }
  if (Fits(*plan, budget)) return plan;
  return plan->footprint.device > budget.device
             ? TooSmall(task, "GPU", plan->footprint.device, budget.device, Cause::kDeviceOom)
             : TooSmall(task, "host", plan->footprint.host, budget.host, Cause::kHostOom);
}

absl::StatusOr<std::string> DescribeNeeds(const Task& task, const Settings& settings) {
  const Bytes around = MemoryAroundEngine(task, settings);
  const bool whole_batches = NeedsWholeBatches(task.model);
  std::vector<std::string> entries;
  for (const std::string& device : InstalledDevices()) {
    ASSIGN_OR_RETURN(const std::unique_ptr<Backend> backend, MakeBackend(device));
    ASSIGN_OR_RETURN(
        const Plan whole,
        PlanMicroBatch(task.model, WorkloadOf(task), backend->costs(), settings.micro_batch_limit));
    ASSIGN_OR_RETURN(Plan least, PlanLeast(task.model, WorkloadOf(task), backend->costs(),
                                           settings.micro_batch_limit));
    const auto size = [&](const Plan& of) {
      return device == "cpu" ? of.footprint.host + around : of.footprint.device;
    };
    // Splitting costs memory of its own, so a small batch may be cheapest whole.
    if (size(whole) <= size(least)) least = whole;
    entries.push_back(
        absl::StrFormat(R"("%s": {"least": %d, "minimum": %d, "preferred": %d, "least_host": %d, )"
                        R"("whole_batches": %v})",
                        device, size(least), size(whole_batches ? whole : least), size(whole),
                        least.footprint.host + around, whole_batches));
  }
  return absl::StrCat("{", absl::StrJoin(entries, ", "), "}\n");
}

}  // namespace trainshed::trainer
