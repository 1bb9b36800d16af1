#include "worker/pod/inject.h"

#include <link.h>

#include <set>
#include <string>

#include "absl/strings/str_cat.h"
#include "base/home.h"
#include "base/status_macros.h"

namespace trainshed::worker {
namespace {

std::set<std::string> LoadedLibraries() {
  std::set<std::string> names;
  dl_iterate_phdr(
      [](dl_phdr_info* library, size_t, void* found) {
        static_cast<std::set<std::string>*>(found)->insert(Path(library->dlpi_name).filename());
        return 0;
      },
      &names);
  return names;
}

absl::Status CopyInto(const Path& folder, const Path& file) {
  RETURN_IF_ERROR(MakeFolders(folder, 0755));
  std::error_code error;
  using std::filesystem::copy_options;
  std::filesystem::copy(file, folder / file.filename(),
                        copy_options::overwrite_existing | copy_options::recursive, error);
  return absl::ErrnoToStatus(error.value(),
                             absl::StrCat("cannot copy ", file.native(), " to ", folder.native()));
}

absl::Status CopyProgram(std::string_view name, const Path& tree) {
  ASSIGN_OR_RETURN(const Path program, SiblingProgram(name));
  return CopyInto(tree / "bin", program);
}

}  // namespace

absl::Status Inject(const Path& tree, Extras extras) {
  RETURN_IF_ERROR(CopyProgram("trainshed-worker", tree));
  if (extras.trainer) RETURN_IF_ERROR(CopyProgram("trainshed-trainer", tree));
  ASSIGN_OR_RETURN(const Path guard, InstalledLibrary(kGuardLibraryName));
  ASSIGN_OR_RETURN(const std::vector<std::string> installed, ListFolder(guard.parent_path()));
  const std::set<std::string> loaded = LoadedLibraries();
  for (const std::string& name : installed) {
    if (name == kToolsName) continue;
    if (extras.trainer || name == kGuardLibraryName || name == kTracerLibraryName ||
        name == kSuppliedPackagesName || loaded.contains(name)) {
      RETURN_IF_ERROR(CopyInto(tree / "lib/trainshed", guard.parent_path() / name));
    }
  }
  const Path tools = guard.parent_path() / kToolsName;
  ASSIGN_OR_RETURN(const std::vector<std::string> names, ListFolder(tools));
  for (const std::string& name : names) {
    if (name != "uv" || extras.uv)
      RETURN_IF_ERROR(CopyInto(tree / "lib/trainshed" / kToolsName, tools / name));
  }
  return absl::OkStatus();
}

}  // namespace trainshed::worker
