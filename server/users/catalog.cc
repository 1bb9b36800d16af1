#include "server/users/catalog.h"

#include <algorithm>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "base/status_macros.h"
#include "base/text.h"

namespace trainshed::server {
namespace {

std::string NamesOf(const std::vector<NamedPath>& named) {
  return named.empty() ? "none"
                       : absl::StrJoin(named, ", ", [](std::string* text, const auto& one) {
                           text->append(one.name);
                         });
}

bool IsWithin(const Path& path, const Path& folder) {
  const Path below = path.lexically_relative(folder);
  return !below.empty() && std::ranges::count(below, Path("..")) == 0;
}

absl::StatusOr<std::string> PickPython(const std::vector<NamedPath>& pythons,
                                       const Principal& principal, const v1::JobSpec& spec) {
  const std::string& wanted = spec.python();
  if (pythons.empty()) return wanted;
  if (wanted.empty()) {
    // A job from the server's own socket brings its caller's PATH, and an image its own.
    const bool has_its_own = principal.token_id.empty() || !spec.image().empty();
    return has_its_own ? "" : pythons.front().path.native();
  }
  for (const NamedPath& python : pythons) {
    if (wanted == python.name || wanted == python.path.native()) return python.path.native();
  }
  if (principal.admin || !spec.image().empty()) return wanted;
  return absl::PermissionDeniedError(absl::StrCat(
      "this server has no Python named '", Printable(wanted, 200), "'; it has ", NamesOf(pythons)));
}

absl::Status CheckAllowed(const std::vector<NamedPath>& folders, const Principal& principal,
                          const Path& path) {
  const auto holds = [&](const NamedPath& folder) { return IsWithin(path, folder.path); };
  if (folders.empty() || principal.admin || std::ranges::any_of(folders, holds)) {
    return absl::OkStatus();
  }
  return absl::PermissionDeniedError(
      absl::StrCat(Printable(path.native(), 200),
                   " is in none of this server's data folders: ", NamesOf(folders)));
}

absl::StatusOr<std::string> PickData(const std::vector<NamedPath>& folders,
                                     const Principal& principal, const std::string& wanted) {
  std::string path = wanted;
  if (!wanted.starts_with('/')) {
    const std::string name = wanted.substr(0, wanted.find('/'));
    const auto folder = std::ranges::find(folders, name, &NamedPath::name);
    if (folder == folders.end()) {
      return absl::InvalidArgumentError(absl::StrCat(
          "'", Printable(wanted, 200), "' must be an absolute path, or start with the name of one ",
          "of this server's data folders; it has ", NamesOf(folders)));
    }
    path = folder->path.native() + wanted.substr(name.size());
  }
  RETURN_IF_ERROR(CheckAllowed(folders, principal, path));
  return path;
}

}  // namespace

absl::StatusOr<v1::JobSpec> ApplyCatalog(const Catalog& catalog, const Principal& principal,
                                         v1::JobSpec spec) {
  ASSIGN_OR_RETURN(const std::string python, PickPython(catalog.pythons, principal, spec));
  if (spec.python().empty()) spec.set_default_python(!python.empty());
  spec.set_python(python);
  for (v1::Mount& mount : *spec.mutable_mounts()) {
    if (!mount.job().empty()) continue;
    ASSIGN_OR_RETURN(const std::string path,
                     PickData(catalog.data_folders, principal, mount.server_path()));
    mount.set_server_path(path);
  }
  if (spec.has_workdir()) {
    ASSIGN_OR_RETURN(const std::string path,
                     PickData(catalog.data_folders, principal, spec.workdir()));
    spec.set_workdir(path);
  }
  return spec;
}

}  // namespace trainshed::server
