// Unix accounts, for a server or a worker that runs as root.
#pragma once

#include <sys/types.h>

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "base/file.h"

namespace trainshed {

struct Account {
  std::string name;
  uid_t uid = 0;
  gid_t gid = 0;
  std::vector<gid_t> groups;
  Path home;
};

// NOT_FOUND if this machine has none of that name.
absl::StatusOr<Account> FindAccount(const std::string& name);

// The calling thread's supplementary groups.
std::vector<gid_t> OwnGroups();

// The calling thread's permitted capabilities, with bit N for capability N.
uint64_t Capabilities();

// Makes the calling thread the account's for good. Safe between fork and exec.
bool BecomeAccount(const Account& account);

// Gives the whole process the account's rights, but keeps root as its real user. So the account's
// own processes can neither signal nor trace it, and it can still use RootRights.
absl::Status ActAs(const Account& account);

// After ActAs: while this lives, the calling thread opens files as root. Otherwise it does nothing.
class RootRights {
 public:
  RootRights();
  RootRights(const RootRights&) = delete;
  RootRights& operator=(const RootRights&) = delete;
  ~RootRights();

 private:
  int before_;
};

// While this lives, the calling thread of a root process reaches only the files that the account
// could. With no account it does nothing.
class AccountRights {
 public:
  explicit AccountRights(const std::optional<Account>& account);
  AccountRights(const AccountRights&) = delete;
  AccountRights& operator=(const AccountRights&) = delete;
  ~AccountRights();

 private:
  std::optional<std::vector<gid_t>> own_groups_;
};

}  // namespace trainshed
