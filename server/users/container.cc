#include "server/users/container.h"

#include <fcntl.h>
#include <linux/capability.h>
#include <linux/posix_acl.h>
#include <linux/posix_acl_xattr.h>
#include <sys/file.h>
#include <sys/xattr.h>
#include <unistd.h>

#include <array>
#include <cstdlib>

#include "absl/log/log.h"
#include "absl/strings/str_cat.h"
#include "base/home.h"
#include "base/status_macros.h"
#include "base/text.h"
#include "server/users/ownership.h"

namespace trainshed::server {
namespace {

constexpr char kNotebooks[] = "/work";

// Users' folders are left for Accounts::Open, which knows whose they are. The settings file holds
// no secret, and may be a file of the host.
absl::Status TakeOver(const Layout& layout) {
  if (OwnerOf(layout.home / ".").value_or(0) == 0) return absl::OkStatus();
  const absl::StatusOr<Fd> lock = OpenFile(ServerLock(layout.home), O_RDWR);
  if (lock.ok() && flock(lock->get(), LOCK_EX | LOCK_NB) != 0) {
    return absl::AlreadyExistsError("a server is already running in " +
                                    Printable(layout.home.native()));
  }
  LOG(INFO) << "taking over the state folder, which another account has served";
  ASSIGN_OR_RETURN(const std::vector<std::string> names, ListFolder(layout.home));
  for (const std::string& name : names) {
    const Path path = layout.home / name;
    if (path == layout.jobs() || path == layout.homes() || path == layout.settings_file()) continue;
    RETURN_IF_ERROR(HandOverTree(path, Account{.name = "root"}));
  }
  return chown(layout.home.c_str(), 0, 0) == 0 ? absl::OkStatus()
                                               : ErrnoError("take over", layout.home);
}

// A default ACL outranks the umask, so what is made in the folder is its maker's alone.
absl::Status MakeNewFilesPrivate(const Path& folder) {
  constexpr auto kNoId = static_cast<uint32_t>(ACL_UNDEFINED_ID);
  const struct {
    posix_acl_xattr_header header{POSIX_ACL_XATTR_VERSION};
    std::array<posix_acl_xattr_entry, 3> entries{
        {{ACL_USER_OBJ, ACL_READ | ACL_WRITE | ACL_EXECUTE, kNoId},
         {ACL_GROUP_OBJ, 0, kNoId},
         {ACL_OTHER, 0, kNoId}}};
  } acl;
  const bool done =
      setxattr(folder.c_str(), "system.posix_acl_default", &acl, sizeof acl, 0) == 0 ||
      errno == EROFS;
  return done ? absl::OkStatus() : ErrnoError("make new files private in", folder);
}

}  // namespace

bool MakesAccounts(const Settings& settings) { return settings.first_account && geteuid() == 0; }

absl::Status PrepareContainer(const Layout& layout, const Settings& settings) {
  if (!MakesAccounts(settings)) return absl::OkStatus();
  const absl::StatusOr<Account> owner = FindAccount(kOperatorAccount);
  if (!owner.ok() || owner->uid == 0 || owner->gid == 0) {
    return absl::FailedPreconditionError(
        absl::StrCat("--make-accounts is for Trainshed's image, and needs its account '",
                     kOperatorAccount, "', which this machine lacks"));
  }
  if (settings.executor == ExecutorKind::kKubernetes) {
    // Pods run as the server's user.
    return BecomeAccount(*owner) ? absl::OkStatus() : ErrnoError("become", kOperatorAccount);
  }
  // Without CAP_CHOWN and the like the server would start, and then every job would fail.
  constexpr uint64_t kNeeded = 1 << CAP_CHOWN | 1 << CAP_DAC_OVERRIDE | 1 << CAP_FOWNER |
                               1 << CAP_KILL | 1 << CAP_SETGID | 1 << CAP_SETUID;
  if ((Capabilities() & kNeeded) != kNeeded) {
    return absl::FailedPreconditionError(
        "to give each user an account, the container needs the capabilities CHOWN, DAC_OVERRIDE, "
        "FOWNER, KILL, SETGID and SETUID; add them, or for one user run it with --user 1000");
  }
  // The image's HOME is the operator's, where a GPU driver would leave a cache that is root's.
  setenv("HOME", "/root", /*overwrite=*/1);
  RETURN_IF_ERROR(TakeOver(layout));
  RETURN_IF_ERROR(MakeFolders(owner->home));
  RETURN_IF_ERROR(HandOverTree(owner->home, *owner));
  // A folder of the host that takes the volume's place may let no other account through.
  std::error_code ignored;
  std::filesystem::permissions(owner->home.parent_path(), std::filesystem::perms{0111},
                               std::filesystem::perm_options::add, ignored);
  if (OwnerOf(kNotebooks) == owner->uid) RETURN_IF_ERROR(MakePrivate(kNotebooks));
  for (const char* folder : {"/tmp", "/var/tmp", "/dev/shm"}) {
    const absl::Status closed = Exists(folder) ? MakeNewFilesPrivate(folder) : absl::OkStatus();
    if (!closed.ok()) LOG(WARNING) << closed.message();
  }
  return absl::OkStatus();
}

}  // namespace trainshed::server
