#include "base/home.h"

#include <pwd.h>
#include <unistd.h>

#include <cstdlib>

#include "absl/strings/str_cat.h"
#include "base/text.h"

namespace trainshed {
namespace {

Path Variable(const char* name) {
  const char* value = std::getenv(name);
  return value == nullptr ? Path() : Path(value);
}

}  // namespace

absl::StatusOr<Path> FindHome() {
  if (const Path home = Variable("TRAINSHED_HOME"); !home.empty()) {
    std::error_code error;
    Path absolute = std::filesystem::absolute(home, error);
    if (error) return absl::ErrnoToStatus(error.value(), "cannot resolve TRAINSHED_HOME");
    return absolute;
  }
  if (const Path state = Variable("XDG_STATE_HOME"); state.is_absolute()) {
    return state / "trainshed";
  }
  Path user_home = Variable("HOME");
  if (!user_home.is_absolute()) {
    const passwd* user = getpwuid(getuid());
    if (user == nullptr) {
      return absl::FailedPreconditionError("this user has no home folder; set TRAINSHED_HOME");
    }
    user_home = user->pw_dir;
  }
  return user_home / ".local/state/trainshed";
}

absl::StatusOr<Path> SiblingProgram(std::string_view name) {
  std::error_code error;
  const Path self = std::filesystem::read_symlink("/proc/self/exe", error);
  if (error) return absl::ErrnoToStatus(error.value(), "cannot find the running program");
  Path sibling = self.parent_path() / name;
  if (access(sibling.c_str(), X_OK) != 0) return ErrnoError("run", sibling);
  return sibling;
}

absl::StatusOr<Path> InstalledLibrary(std::string_view name) {
  std::error_code error;
  const Path self = std::filesystem::read_symlink("/proc/self/exe", error);
  Path library = self.parent_path().parent_path() / "lib/trainshed" / name;
  if (!error && Exists(library)) return library;
  return absl::NotFoundError(absl::StrCat(Printable(library.native()), " is not installed"));
}

}  // namespace trainshed
