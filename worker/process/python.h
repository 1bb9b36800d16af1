// Which Python a job's command runs with.
#pragma once

#include <optional>
#include <string>

#include "absl/status/statusor.h"
#include "base/file.h"
#include "worker/files/workspace.h"
#include "worker/process/environment.h"

namespace trainshed::worker {

// `name` is the path of an interpreter or an environment, or a name on the invocation's PATH.
// NOT_FOUND if there is none.
absl::StatusOr<Path> FindPython(const std::string& name, const Invocation& invocation,
                                const Path& workdir);

// The one that the command names, or else that `python` would be. Nothing if the host has none.
std::optional<Path> PythonOfCommand(const Invocation& invocation, const Path& workdir);

void PutFirstOnPath(const Path& python, Invocation& invocation);

// Makes the command run with `python`, if it is "python" or a script.
void RunWithPython(const Path& python, Invocation& invocation);

// Lets `python` stand for `python3` where the PATH has only that. Unless `change_path`, that holds
// for the command's first word alone.
absl::Status SupplyPythonName(const Workspace& workspace, bool change_path, Invocation& invocation);

// Whether a Python that is on the PATH has the package installed.
bool HasPackage(const Invocation& invocation, const Path& workdir, const std::string& package);

}  // namespace trainshed::worker
