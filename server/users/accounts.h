// Which Unix account an owner's jobs run as on this host, and where their home is.
#pragma once

#include <optional>
#include <string>

#include "absl/status/statusor.h"
#include "base/account.h"
#include "server/store/layout.h"
#include "server/users/users.h"

namespace trainshed::server {

// Thread-safe.
class Accounts {
 public:
  // Where an owner's jobs run.
  struct Place {
    // Unset: the server's own.
    std::optional<Account> account;
    // Empty: the account's own.
    Path home;
  };

  // A server that is root and has users keeps them apart. It then lets them through the state
  // folder to their own jobs' folders, and to nothing else. `users` must outlive the result.
  static absl::StatusOr<Accounts> Open(Layout layout, const Users* users, std::string local_owner,
                                       bool listening);

  bool separate() const { return separate_; }

  // FAILED_PRECONDITION, with what to do, if the owner's jobs cannot run here.
  absl::StatusOr<Place> PlaceOf(const std::string& owner) const;
  // The same for a user who would have this account.
  absl::StatusOr<Place> PlaceAs(const std::string& owner, const std::string& account) const;

  // Makes one of the folders that `separate` opens the way to, and gives it to the account.
  static absl::Status MakeFolderFor(const Account& account, const Path& folder);

  // In a sentence: what keeps users' jobs apart, or that nothing does.
  std::string Describe() const;

 private:
  Accounts(Layout layout, const Users* users, std::string local_owner, bool listening);

  Layout layout_;
  const Users* users_;
  std::string local_owner_;
  bool listening_;
  bool separate_;
};

}  // namespace trainshed::server
