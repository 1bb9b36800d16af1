// trainshed-server: accepts jobs, schedules them, and keeps their records.
#include <openssl/crypto.h>
#include <unistd.h>

#include <cstdlib>
#include <optional>

#include "absl/log/globals.h"
#include "absl/log/initialize.h"
#include "absl/log/log.h"
#include "absl/strings/str_cat.h"
#include "base/home.h"
#include "base/process.h"
#include "base/status_macros.h"
#include "base/text.h"
#include "server/config/flags.h"
#include "server/daemon.h"
#include "server/machine/login_session.h"
#include "server/server.h"
#include "server/store/store.h"
#include "server/users/container.h"

namespace trainshed::server {
namespace {

// `starter` is set once this process has left the foreground.
absl::Status Run(const std::vector<std::string>& arguments, std::optional<Starter>& starter) {
  ASSIGN_OR_RETURN(Flags flags, ParseFlags(arguments));
  if (!flags.answer.empty()) return WriteAll(STDOUT_FILENO, flags.answer);
  ASSIGN_OR_RETURN(const Path home, FindHome());
  const Layout layout{home};
  RETURN_IF_ERROR(CheckFormat(layout));
  if (IsInsideJob()) {
    return absl::FailedPreconditionError(
        "it would be part of the job that started it, and would end with that job, taking others "
        "along; "
        "run `trainshed server start` outside any job");
  }
  KeepSavedRetention(layout, flags);
  ASSIGN_OR_RETURN(const Settings settings, ResolveSettings(layout, flags));
  RETURN_IF_ERROR(CheckOwnHost(layout, settings, /*deliberate=*/!flags.detach));
  if (flags.detach) LeaveLoginSession(arguments);
  if (flags.use_saved_settings) ShedStartersLimits();
  ASSIGN_OR_RETURN(const Fd stop_signals, StartAfresh());
  if (flags.detach) {
    ASSIGN_OR_RETURN(starter, Starter::Detach());
  }
  RETURN_IF_ERROR(PrepareContainer(layout, settings));
  ASSIGN_OR_RETURN(const Fd lock, LockHome(home));
  if (flags.detach) RETURN_IF_ERROR(LogTo(ServerLog(home)));
  RETURN_IF_ERROR(Serve(layout, settings, stop_signals.get(), [&] {
    // Only now, so that settings which stop a server from starting are not the next one's too.
    const absl::Status saved =
        flags.use_saved_settings ? absl::OkStatus() : SaveFlags(layout.saved_flags(), flags);
    if (!saved.ok()) LOG(WARNING) << saved.message();
    LOG(INFO) << "trainshed-server " TRAINSHED_VERSION " is ready in " << Printable(home.native());
    if (starter) starter->Report(EXIT_SUCCESS, "");
  }));
  LOG(INFO) << "stopped";
  return absl::OkStatus();
}

}  // namespace
}  // namespace trainshed::server

int main(int argc, char** argv) {
  // gRPC's threads outlive main, so OpenSSL must not free its state under them at exit.
  OPENSSL_init_crypto(OPENSSL_INIT_NO_ATEXIT, nullptr);
  absl::InitializeLog();
  absl::SetStderrThreshold(absl::LogSeverityAtLeast::kInfo);
  std::optional<trainshed::server::Starter> starter;
  const absl::Status status = trainshed::server::Run({argv + 1, argv + argc}, starter);
  if (status.ok()) return EXIT_SUCCESS;
  const int exit_code =
      absl::IsAlreadyExists(status) ? trainshed::kExitAlreadyRunning : EXIT_FAILURE;
  const std::string message = absl::StrCat("trainshed-server: ", status.message(), "\n");
  trainshed::WriteAll(STDERR_FILENO, message).IgnoreError();
  if (starter) starter->Report(exit_code, message);
  return exit_code;
}
