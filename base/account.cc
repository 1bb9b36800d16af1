#include "base/account.h"

#include <grp.h>
#include <linux/capability.h>
#include <pwd.h>
#include <sys/fsuid.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <array>
#include <cerrno>

#include "absl/log/check.h"
#include "absl/strings/str_cat.h"
#include "base/text.h"

namespace trainshed {
namespace {

constexpr size_t kEntrySize = 65536;

// The system call, since glibc's wrapper would change every thread.
bool SetThreadGroups(const std::vector<gid_t>& groups) {
  return syscall(SYS_setgroups, groups.size(), groups.data()) == 0;
}

}  // namespace

absl::StatusOr<Account> FindAccount(const std::string& name) {
  passwd entry{};
  passwd* found = nullptr;
  std::vector<char> buffer(kEntrySize);
  errno = getpwnam_r(name.c_str(), &entry, buffer.data(), buffer.size(), &found);
  if (errno != 0 && errno != ENOENT) {
    return absl::UnavailableError(ErrnoError("look up the Unix account", name).message());
  }
  if (found == nullptr) {
    return absl::NotFoundError(absl::StrCat("there is no Unix account '", Printable(name), "'"));
  }
  Account account{.name = name, .uid = entry.pw_uid, .gid = entry.pw_gid, .home = entry.pw_dir};
  int count = 0;
  while (getgrouplist(name.c_str(), account.gid, account.groups.data(), &count) < 0) {
    account.groups.resize(count);
  }
  account.groups.resize(count);
  return account;
}

std::vector<gid_t> OwnGroups() {
  std::vector<gid_t> groups(getgroups(0, nullptr));
  getgroups(static_cast<int>(groups.size()), groups.data());
  return groups;
}

uint64_t Capabilities() {
  __user_cap_header_struct header{.version = _LINUX_CAPABILITY_VERSION_3};
  std::array<__user_cap_data_struct, 2> sets{};
  syscall(SYS_capget, &header, sets.data());
  return uint64_t{sets[1].permitted} << 32 | sets[0].permitted;
}

bool BecomeAccount(const Account& account) {
  // After ActAs, only root's rights allow the groups to be set.
  return syscall(SYS_setresuid, -1, 0, -1) == 0 && SetThreadGroups(account.groups) &&
         syscall(SYS_setresgid, account.gid, account.gid, account.gid) == 0 &&
         syscall(SYS_setresuid, account.uid, account.uid, account.uid) == 0;
}

absl::Status ActAs(const Account& account) {
  const bool changed = setgroups(account.groups.size(), account.groups.data()) == 0 &&
                       setresgid(account.gid, account.gid, account.gid) == 0 &&
                       setresuid(0, account.uid, 0) == 0;
  return changed ? absl::OkStatus() : ErrnoError("take on the Unix account", account.name);
}

RootRights::RootRights() : before_(setfsuid(getuid())) {}

RootRights::~RootRights() { setfsuid(before_); }

AccountRights::AccountRights(const std::optional<Account>& account) {
  if (!account) return;
  own_groups_ = OwnGroups();
  PCHECK(SetThreadGroups(account->groups));
  setfsgid(account->gid);
  setfsuid(account->uid);
}

AccountRights::~AccountRights() {
  if (!own_groups_) return;
  setfsuid(geteuid());
  setfsgid(getegid());
  PCHECK(SetThreadGroups(*own_groups_));
}

}  // namespace trainshed
