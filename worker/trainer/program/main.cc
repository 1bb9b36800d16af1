// trainshed-trainer: trains a Keras model within the memory that it is given.
#include <sys/prctl.h>
#include <unistd.h>

#include <atomic>
#include <csignal>

#include "absl/strings/str_cat.h"
#include "base/status_macros.h"
#include "worker/trainer/program/backends.h"
#include "worker/trainer/program/failure.h"
#include "worker/trainer/program/sizing.h"
#include "worker/trainer/program/training_loop.h"

namespace trainshed::trainer {
namespace {

std::atomic<int> stop_signal = 0;

void CatchStopSignals() {
  struct sigaction action{};
  action.sa_handler = [](int signal) { stop_signal = signal; };
  // The second of a kind ends the process at once.
  action.sa_flags = SA_RESTART | SA_RESETHAND;
  for (const int signal : {SIGTERM, SIGINT}) sigaction(signal, &action, nullptr);
}

void Announce(const Task& task, const Settings& settings, const Plan& plan, const Start& start) {
  const int64_t batch = task.training.SizeOf(0);
  const bool split = plan.micro_batch < batch;
  if (split || !settings.quiet) {
    Say(absl::StrCat("training on ", settings.device, " in ", FormatSize(plan.footprint.host),
                     " of memory",
                     plan.footprint.device > 0
                         ? absl::StrCat(" and ", FormatSize(plan.footprint.device), " on the GPU")
                         : "",
                     split ? absl::StrCat("; each batch of ", batch, " runs in micro-batches of ",
                                          plan.micro_batch)
                           : ""));
  }
  for (const std::string& caveat : plan.caveats) Say(caveat);
  if (!start.checkpoint) return;
  const Position position = start.state.position;
  Say(position.batch == 0 ? absl::StrCat("resuming after epoch ", position.epoch)
                          : absl::StrCat("resuming after batch ", position.batch, " of epoch ",
                                         position.epoch + 1));
}

absl::StatusOr<std::unique_ptr<Engine>> StartEngine(const Task& task, const Settings& settings,
                                                    const Start& start) {
  const auto checked = [&](absl::Status status) {
    return FromBackend(std::move(status), settings.device);
  };
  absl::StatusOr<std::unique_ptr<Backend>> backend = MakeBackend(settings.device);
  RETURN_IF_ERROR(checked(backend.status()));
  // Larger micro-batches would round differently, so a resumed run keeps its own if they fit.
  ASSIGN_OR_RETURN(Plan plan,
                   FitToBudget(task, settings, (*backend)->costs(),
                               std::min(settings.micro_batch_limit, start.state.micro_batch)));
  Announce(task, settings, plan, start);
  absl::StatusOr<std::unique_ptr<Engine>> made =
      Engine::Create(task.model, std::move(plan), *std::move(backend));
  RETURN_IF_ERROR(checked(made.status()));
  RETURN_IF_ERROR(Restore(task, settings, start, **made));
  return made;
}

absl::Status Fit(const Task& task, const Settings& settings) {
  ASSIGN_OR_RETURN(Start start, FindStart(task, settings));
  ASSIGN_OR_RETURN(const std::unique_ptr<Engine> engine, StartEngine(task, settings, start));
  // While it is open, its disk space outlives its replacement.
  start.checkpoint.reset();
  start.state.micro_batch = engine->plan().micro_batch;
  ASSIGN_OR_RETURN(Readers readers, OpenReaders(task, settings));
  CatchStopSignals();
  return TrainingLoop(&task, &settings, engine.get(), std::move(readers), std::move(start.state),
                      &stop_signal)
      .Run();
}

absl::Status Run(int argc, char** argv) {
  ASSIGN_OR_RETURN(const Settings settings, ReadSettings(argc, argv));
  if (!settings.text.empty()) return WriteAll(STDOUT_FILENO, settings.text);
  // The server that holds this check to its limits may die first.
  if (settings.plan_only) prctl(PR_SET_PDEATHSIG, SIGKILL);
  if (!settings.folder.empty() && chdir(settings.folder.c_str()) != 0) {
    return ErrnoError("enter", settings.folder);
  }
  if (!settings.checkpoint_folder.empty()) {
    RETURN_IF_ERROR(MakeFolders(settings.checkpoint_folder, 0777));
  }
  ASSIGN_OR_RETURN(const Task task, OpenTask(settings));
  if (!settings.plan_only) return Fit(task, settings);
  ASSIGN_OR_RETURN(const std::string needs, DescribeNeeds(task, settings));
  return WriteAll(STDOUT_FILENO, needs);
}

}  // namespace
}  // namespace trainshed::trainer

int main(int argc, char** argv) {
  namespace trainer = trainshed::trainer;
  const absl::Status status = trainer::Run(argc, argv);
  if (status.ok()) return 0;
  if (absl::IsCancelled(status) && trainer::stop_signal != 0) {
    trainer::Say(status.message());
    std::raise(trainer::stop_signal);
  }
  trainer::Say(trainer::LastWords(status));
  return 1;
}
