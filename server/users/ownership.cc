#include "server/users/ownership.h"

#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>

#include <climits>

#include "absl/strings/str_cat.h"
#include "base/status_macros.h"

namespace trainshed::server {
namespace {

// By descriptors, so that a file which is swapped for a link meanwhile leads nowhere. `path` is for
// messages.
absl::Status HandOverAt(int parent, const char* name, const Path& path, const struct stat& top,
                        const Account& account) {
  const Fd file(openat(parent, name, O_PATH | O_NOFOLLOW | O_CLOEXEC));
  struct stat info{};
  if (!file || fstat(file.get(), &info) != 0) {
    return errno == ENOENT ? absl::OkStatus() : ErrnoError("open", path);
  }
  const bool is_folder = S_ISDIR(info.st_mode);
  if (is_folder && info.st_dev != top.st_dev) return absl::OkStatus();
  // The length bounds the recursion.
  if (is_folder && path.native().size() <= PATH_MAX) {
    ASSIGN_OR_RETURN(const std::vector<std::string> children,
                     ListFolder(absl::StrCat("/proc/self/fd/", file.get())));
    for (const std::string& child : children) {
      RETURN_IF_ERROR(
          HandOverAt(file.get(), child.c_str(), path.native() + "/" + child, top, account));
    }
  }
  if (info.st_uid != top.st_uid) return absl::OkStatus();
  // What is mounted read-only is the operator's, and no part of the tree.
  const bool done =
      fchownat(file.get(), "", account.uid, account.gid, AT_EMPTY_PATH) == 0 || errno == EROFS;
  return done ? absl::OkStatus() : ErrnoError("hand over", path);
}

}  // namespace

std::optional<uid_t> OwnerOf(const Path& path) {
  struct stat info{};
  return lstat(path.c_str(), &info) == 0 ? std::optional(info.st_uid) : std::nullopt;
}

absl::Status MakePrivate(const Path& path) {
  struct stat info{};
  if (lstat(path.c_str(), &info) != 0 || S_ISLNK(info.st_mode) || (info.st_mode & 077) == 0) {
    return absl::OkStatus();
  }
  const bool done = chmod(path.c_str(), info.st_mode & 07700) == 0 || errno == EROFS;
  return done ? absl::OkStatus() : ErrnoError("protect", path);
}

absl::Status HandOverTree(const Path& top, const Account& account) {
  struct stat info{};
  if (lstat(top.c_str(), &info) != 0) return absl::OkStatus();
  RETURN_IF_ERROR(MakePrivate(top));
  if (info.st_uid == account.uid) return absl::OkStatus();
  return HandOverAt(AT_FDCWD, top.c_str(), top, info, account);
}

}  // namespace trainshed::server
