#include "worker/process/python.h"

#include <unistd.h>

#include <algorithm>
#include <vector>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_split.h"
#include "base/folder.h"
#include "base/status_macros.h"
#include "base/text.h"
#include "re2/re2.h"

namespace trainshed::worker {
namespace {

constexpr LazyRE2 kPythonName = {R"(python(3(\.\d+)?)?)"};

bool IsProgram(const Path& path) {
  std::error_code ignored;
  return std::filesystem::is_regular_file(path, ignored) && access(path.c_str(), X_OK) == 0;
}

}  // namespace

absl::StatusOr<Path> FindPython(const std::string& name, const Invocation& invocation,
                                const Path& workdir) {
  std::vector<Path> candidates;
  if (name.starts_with('/')) {
    candidates = {name, Path(name) / "bin/python", Path(name) / "python"};
  } else {
    for (const std::string_view folder : absl::StrSplit(invocation.environment.at("PATH"), ':')) {
      candidates.push_back(workdir / folder / name);
    }
  }
  if (const auto found = std::ranges::find_if(candidates, IsProgram); found != candidates.end()) {
    return *found;
  }
  return absl::NotFoundError(absl::StrCat(
      "there is no Python ", name.starts_with('/') ? "at" : "named", " '", Printable(name), "'"));
}

std::optional<Path> PythonOfCommand(const Invocation& invocation, const Path& workdir) {
  const Path program = invocation.command[0];
  const bool names_one = RE2::FullMatch(program.filename().native(), *kPythonName);
  const Path named = program.has_parent_path() ? workdir / program : program;
  for (const std::string& name : {names_one ? named.native() : "python", std::string("python3")}) {
    if (const absl::StatusOr<Path> found = FindPython(name, invocation, workdir); found.ok())
      return *found;
  }
  return std::nullopt;
}

void PutFirstOnPath(const Path& python, Invocation& invocation) {
  invocation.environment.at("PATH").insert(0, python.parent_path().native() + ":");
}

void RunWithPython(const Path& python, Invocation& invocation) {
  std::vector<std::string>& command = invocation.command;
  if (command[0] == "python" || command[0] == "python3") {
    command[0] = python.native();
  } else if (command[0].ends_with(".py")) {
    command.insert(command.begin(), python.native());
  }
}

absl::Status SupplyPythonName(const Workspace& workspace, bool change_path,
                              Invocation& invocation) {
  if ((!change_path && invocation.command[0] != "python") ||
      FindPython("python", invocation, workspace.workdir).ok()) {
    return absl::OkStatus();
  }
  const absl::StatusOr<Path> python3 = FindPython("python3", invocation, workspace.workdir);
  if (!python3.ok()) return absl::OkStatus();
  if (invocation.command[0] == "python") invocation.command[0] = python3->native();
  if (!change_path) return absl::OkStatus();
  ASSIGN_OR_RETURN(const Folder folder, Folder::Open(workspace.folders.trace() / "bin"));
  absl::StrAppend(&invocation.environment.at("PATH"), ":", folder.root().native());
  return folder.MakeLink("python", *python3);
}

bool HasPackage(const Invocation& invocation, const Path& workdir, const std::string& package) {
  std::vector<Path> pythons = {workdir / invocation.command[0]};
  for (const std::string_view folder : absl::StrSplit(invocation.environment.at("PATH"), ':')) {
    pythons.push_back(workdir / folder / "python3");
  }
  return std::ranges::any_of(pythons, [&](const Path& python) {
    // The interpreter's real name has its version, which is also that of its folder of packages.
    std::error_code error;
    const Path version = std::filesystem::canonical(python, error).filename();
    if (error || !version.native().starts_with("python3.")) return false;
    const Path prefix = python.parent_path().parent_path();
    return Exists(prefix / "lib" / version / "site-packages" / package) ||
           Exists(prefix / "local/lib" / version / "dist-packages" / package);
  });
}

}  // namespace trainshed::worker
