// The Unix accounts that a server in a container makes for its users. Their numbers are kept in the
// state folder, since /etc/passwd goes with the container.
#pragma once

#include <map>
#include <memory>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "absl/synchronization/mutex.h"
#include "base/account.h"
#include "server/store/layout.h"

namespace trainshed::server {

// Thread-safe.
class MadeAccounts {
 public:
  // Reads the numbers that have been given, and adds those accounts to this machine. New ones are
  // numbered from `first`.
  static absl::StatusOr<std::unique_ptr<MadeAccounts>> Load(Layout layout, uid_t first);

  // The user's account, which is made if they have none. No number is ever given twice.
  absl::StatusOr<Account> For(const std::string& user);

 private:
  MadeAccounts(Layout layout, uid_t first) : layout_(std::move(layout)), first_(first) {}

  Path File() const { return layout_.home / "accounts"; }
  // Adds the account to /etc/passwd and /etc/group, unless it is there.
  void Enter(const std::string& user, uid_t number) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);

  const Layout layout_;
  const uid_t first_;
  absl::Mutex mutex_;
  std::map<std::string, uid_t> numbers_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace trainshed::server
