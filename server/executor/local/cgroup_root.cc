#include "server/executor/local/cgroup_root.h"

#include <linux/magic.h>
#include <sys/vfs.h>
#include <sys/xattr.h>
#include <unistd.h>

#include <algorithm>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_split.h"
#include "absl/strings/strip.h"
#include "base/process.h"
#include "base/status_macros.h"
#include "base/text.h"

namespace trainshed::server {
namespace {

// A cgroup that hands controllers down may hold no process itself.
constexpr char kServerLeaf[] = "server";

bool IsDelegated(const Path& cgroup) {
  return std::ranges::any_of(
      std::array{"user.delegate", "trusted.delegate"}, [&](const char* name) {
        char value = 0;
        return getxattr(cgroup.c_str(), name, &value, 1) == 1 && value == '1';
      });
}

absl::Status Adopt(const Path& root) {
  struct statfs filesystem{};
  if (statfs(root.c_str(), &filesystem) != 0) return ErrnoError("inspect", root);
  if (filesystem.f_type != CGROUP2_SUPER_MAGIC) {
    return absl::FailedPreconditionError("it is not on a cgroup v2 filesystem");
  }
  ASSIGN_OR_RETURN(const std::string controllers, ReadFile(root / "cgroup.controllers"));
  const std::vector<std::string_view> names = absl::StrSplit(controllers, absl::ByAnyChar(" \n"));
  if (std::ranges::count(names, "memory") == 0) {
    return absl::FailedPreconditionError("the memory controller has not been delegated to it");
  }
  if (access((root / "cgroup.subtree_control").c_str(), W_OK) != 0) {
    return absl::PermissionDeniedError("it has not been delegated to this user");
  }
  RETURN_IF_ERROR(MakeFolders(root / kServerLeaf, 0755));
  if (const absl::Status moved = WriteFile(root / kServerLeaf / "cgroup.procs", "0"); !moved.ok()) {
    return absl::PermissionDeniedError(
        absl::StrCat("the server must be started from inside it (", moved.message(), ")"));
  }
  if (const absl::Status enabled = WriteFile(root / "cgroup.subtree_control", "+memory");
      !enabled.ok()) {
    return absl::FailedPreconditionError(absl::StrCat(
        "other processes must be in cgroups below it, not in it (", enabled.message(), ")"));
  }
  return absl::OkStatus();
}

}  // namespace

Path FindSystemdCgroup() {
  const std::string membership = ReadProcFile(getpid(), "cgroup");
  for (std::string_view line : absl::StrSplit(membership, '\n')) {
    if (!absl::ConsumePrefix(&line, "0::/") || line.empty()) continue;
    Path own = Path("/sys/fs/cgroup") / line;
    if (own.filename() == kServerLeaf && IsDelegated(own.parent_path())) return own.parent_path();
    // A delegated cgroup with other processes in it was delegated to them.
    const bool alone = ReadFile(own / "cgroup.procs").value_or("") == absl::StrCat(getpid(), "\n");
    if (alone && IsDelegated(own)) return own;
  }
  return {};
}

absl::Status AdoptCgroup(const Path& root) {
  absl::Status status = Adopt(root);
  if (status.ok()) return status;
  return {status.code(),
          absl::StrCat("cannot use the cgroup ", Printable(root.native()), ": ", status.message())};
}

bool RemoveCgroup(const Path& cgroup) {
  if (rmdir(cgroup.c_str()) == 0 || errno != EBUSY) return true;
  WriteFile(cgroup / "cgroup.kill", "1").IgnoreError();  // Linux 5.14; markers do the same job.
  // A job may have made cgroups of its own.
  for (const std::string& name : ListFolder(cgroup).value_or(std::vector<std::string>())) {
    std::error_code ignored;
    if (std::filesystem::is_directory(cgroup / name, ignored)) RemoveCgroup(cgroup / name);
  }
  return false;
}

}  // namespace trainshed::server
