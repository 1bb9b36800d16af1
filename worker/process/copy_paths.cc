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
  // Python searches PYTHONPATH before it asks an editable install.
  const Path links = workspace.folders.trace() / "editable";
  for (const EditableInstall& install : FindEditableInstalls(spec, origin)) {
    const Path module = install.path.native() + ".py";
    const bool is_module = !install.name.empty() && !Exists(install.path);
    const std::optional<Path> copy = in_copy(is_module ? module : install.path);
    if (!copy || absl::StrContains(install.name, '.')) continue;
    if (install.name.empty()) {
      folders.push_back(*copy);
      continue;
    }
    if (!Exists(links)) folders.push_back(links);
    ASSIGN_OR_RETURN(const Folder folder, Folder::Open(links));
    RETURN_IF_ERROR(folder.MakeLink(install.name + (is_module ? ".py" : ""), *copy));
  }
  if (!folders.empty()) invocation.environment["PYTHONPATH"] = absl::StrJoin(folders, ":");
  return absl::OkStatus();
}

}  // namespace trainshed::worker
