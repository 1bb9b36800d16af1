// The state folder: what clients and the server must agree on.
#pragma once

#include "absl/status/statusor.h"
#include "base/file.h"

namespace trainshed {

// TRAINSHED_HOME, or else "trainshed" in the XDG state folder. Absolute; it may not exist yet.
absl::StatusOr<Path> FindHome();

// A server that stops on request removes its socket, and one that crashes leaves it.
inline Path ServerSocket(const Path& home) { return home / "server.sock"; }
// Under flock() for exactly as long as a server lives.
inline Path ServerLock(const Path& home) { return home / "server.lock"; }
// The diagnostics of a detached server and its workers.
inline Path ServerLog(const Path& home) { return home / "server.log"; }

// What trainshed-server exits with when another server holds the lock.
inline constexpr int kExitAlreadyRunning = 3;

// The program `name` from the folder that the running program is in.
absl::StatusOr<Path> SiblingProgram(std::string_view name);

inline constexpr char kGuardLibraryName[] = "libtrainshed-guard.so";
inline constexpr char kTracerLibraryName[] = "libtrainshed-tracer.so";
// A folder; see worker/supplied/.
inline constexpr char kSuppliedPackagesName[] = "site-packages";

// A folder with uv, py-spy and our own scripts; see worker/supplied/ too.
inline constexpr char kToolsName[] = "tools";
// One of those, as installed with the running program.
absl::StatusOr<Path> InstalledLibrary(std::string_view name);

}  // namespace trainshed
