#include "worker/process/copy_paths.h"

#include <optional>

#include "absl/strings/match.h"
#include "absl/strings/str_join.h"
#include "absl/strings/str_split.h"
#include "base/code_names.h"
#include "base/folder.h"
#include "base/rpc/editable_installs.h"
#include "base/status_macros.h"

namespace trainshed::worker {
namespace {

// Nothing for a path outside the uploaded folder, or one that the upload left out.
std::optional<Path> InCopy(const Path& path, const Path& origin, const Path& copy) {
  if (!path.is_absolute()) return std::nullopt;
  std::error_code ignored;
  for (const Path& form :
       {path.lexically_normal(), std::filesystem::weakly_canonical(path, ignored)}) {
    const Path below = form.lexically_relative(origin);
    if (below.empty() || *below.begin() == ".." || !Exists(copy / below)) continue;
    return below == "." ? copy : copy / below;
  }
  return std::nullopt;
}

}  // namespace

absl::Status LeadToCopy(const v1::JobSpec& spec, const Workspace& workspace,
                        Invocation& invocation) {
  const Path origin = spec.origin();
  const auto in_copy = [&](const Path& path) { return InCopy(path, origin, workspace.workdir); };
  for (std::string& word : invocation.command) {
    // Any other file may be an output, which is meant to go where the path says.
    if (IsSourceName(word)) word = in_copy(word).value_or(word);
  }
  std::vector<std::string> folders;
  const auto given = invocation.environment.find("PYTHONPATH");
  if (given != invocation.environment.end() && !given->second.empty()) {
    folders = absl::StrSplit(given->second, ':');
  }
  for (std::string& folder : folders) folder = in_copy(folder).value_or(folder);
  ASSIGN_OR_RETURN(const std::vector<std::string> installed,
                   InstallsInCopy(FindEditableInstalls(spec, origin), origin, workspace));
  folders.insert(folders.end(), installed.begin(), installed.end());
  if (!folders.empty()) invocation.environment["PYTHONPATH"] = absl::StrJoin(folders, ":");
  return absl::OkStatus();
}

absl::StatusOr<std::vector<std::string>> InstallsInCopy(
    const std::vector<EditableInstall>& installs, const Path& origin, const Workspace& workspace) {
  std::vector<std::string> folders;
  const Path links = workspace.folders.trace() / "editable";
  for (const EditableInstall& install : installs) {
    std::optional<Path> copy = InCopy(install.path, origin, workspace.workdir);
    const bool is_module = !copy && !install.name.empty();
    if (is_module) copy = InCopy(install.path.native() + ".py", origin, workspace.workdir);
    if (!copy || absl::StrContains(install.name, '.')) continue;
    if (install.name.empty()) {
      folders.push_back(*copy);
      continue;
    }
    if (!Exists(links)) folders.push_back(links);
    ASSIGN_OR_RETURN(const Folder folder, Folder::Open(links));
    RETURN_IF_ERROR(folder.MakeLink(install.name + (is_module ? ".py" : ""), *copy));
  }
  return folders;
}

}  // namespace trainshed::worker
