// trainshed-trainer: trains a Keras model within the memory that it is given.
#include <sys/prctl.h>
#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <csignal>

#include "absl/strings/str_cat.h"
#include "base/status_macros.h"
#include "worker/trainer/driven/session.h"
#include "worker/trainer/program/failure.h"
#include "worker/trainer/program/sizing.h"
#include "worker/trainer/program/start_engine.h"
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

void AnnounceResuming(const Start& start) {
  if (!start.checkpoint) return;
  const Position position = start.state.position;
  Say(position.batch == 0 ? absl::StrCat("resuming after epoch ", position.epoch)
                          : absl::StrCat("resuming after batch ", position.batch, " of epoch ",
                                         position.epoch + 1));
}

absl::Status Fit(const Task& task, const Settings& settings) {
  ASSIGN_OR_RETURN(Start start, FindStart(task, settings));
  // Larger micro-batches would round differently, so a resumed run keeps its own if they fit.
  const int64_t micro_batch_limit = std::min(settings.micro_batch_limit, start.state.micro_batch);
  ASSIGN_OR_RETURN(const std::unique_ptr<Engine> engine,
                   StartEngine(task, settings, micro_batch_limit, /*announce=*/true));
  AnnounceResuming(start);
  RETURN_IF_ERROR(Restore(task, settings, start, *engine));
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
  if (!settings.driven.empty()) return RunDriven(settings);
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
