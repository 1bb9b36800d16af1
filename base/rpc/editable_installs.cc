#include "base/rpc/editable_installs.h"

#include <set>

#include "absl/strings/match.h"
#include "absl/strings/str_split.h"
#include "base/text_file.h"

namespace trainshed {
namespace {

// The folders above the `bin` of each Python that the job may run.
std::set<Path> FindPrefixes(const v1::JobSpec& spec, const Path& folder) {
  std::set<Path> prefixes = {folder / ".venv", folder / "venv"};
  if (const std::string home = VariableOf(spec, "HOME"); !home.empty()) {
    prefixes.insert(Path(home) / ".local");
  }
  if (absl::StrContains(spec.command(0), '/')) {
    prefixes.insert((folder / spec.command(0)).parent_path().parent_path());
  }
  if (spec.python().starts_with('/')) {
    prefixes.insert({spec.python(), Path(spec.python()).parent_path().parent_path()});
    return prefixes;
  }
  const std::string search_path = VariableOf(spec, "PATH");
  for (const std::string_view bin : absl::StrSplit(search_path, ':', absl::SkipEmpty())) {
    if (!Exists(folder / bin / "python3") && !Exists(folder / bin / "python")) continue;
    prefixes.insert((folder / bin / "python").parent_path().parent_path());
    break;
  }
  return prefixes;
}

void ReadInstall(const Path& file, std::vector<EditableInstall>& installs) {
  std::error_code ignored;
  if (!std::filesystem::is_regular_file(file, ignored)) return;
  for (const std::string& line : ReadLinesIfPresent(file).value_or(std::vector<std::string>())) {
    if (line.starts_with('/')) installs.push_back({"", line});
    if (!line.starts_with("MAPPING")) continue;
    // setuptools writes: MAPPING = {'name': '/path', ...}
    const std::vector<std::string> parts = absl::StrSplit(line, '\'');
    for (size_t name = 1; name + 2 < parts.size(); name += 4) {
      installs.push_back({parts[name], parts[name + 2]});
    }
  }
}

}  // namespace

std::vector<EditableInstall> FindEditableInstalls(const v1::JobSpec& spec, const Path& folder) {
  return FindEditableInstalls(FindPrefixes(spec, folder));
}

std::vector<EditableInstall> FindEditableInstalls(const std::set<Path>& prefixes) {
  const std::vector<std::string> none;
  std::vector<EditableInstall> installs;
  for (const Path& prefix : prefixes) {
    for (const std::string& version : ListFolder(prefix / "lib").value_or(none)) {
      if (!version.starts_with("python3.")) continue;
      const Path packages = prefix / "lib" / version / "site-packages";
      for (const std::string& name : ListFolder(packages).value_or(none)) {
        if (name.ends_with(".pth") || (name.starts_with("__editable__") && name.ends_with(".py"))) {
          ReadInstall(packages / name, installs);
        }
      }
    }
  }
  return installs;
}

std::string VariableOf(const v1::JobSpec& spec, std::string_view name) {
  std::string value;
  for (const v1::EnvironmentVariable& variable : spec.environment()) {
    if (variable.name() == name) value = variable.value();
  }
  return value;
}

}  // namespace trainshed
