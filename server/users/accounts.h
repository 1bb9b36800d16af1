// Which Unix account an owner's jobs run as on this host, and where their home is.
#pragma once

#include <memory>
#include <optional>
#include <string>

#include "absl/status/statusor.h"
#include "base/account.h"
#include "server/config/settings.h"
#include "server/store/layout.h"
#include "server/users/users.h"

namespace trainshed::server {

class MadeAccounts;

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
  // folder to their own jobs' folders, and to nothing else. FAILED_PRECONDITION if it would listen
  // for users who share an account, unless they trust each other. `users` must outlive the result.
  static absl::StatusOr<Accounts> Open(Layout layout, const Store& store, const Users* users,
                                       const Settings& settings);

  bool separate() const { return separate_; }

  // FAILED_PRECONDITION, with what to do, if the owner's jobs cannot run here.
  absl::StatusOr<Place> PlaceOf(const std::string& owner) const;
  // The same if the request would let in a user who is not kept apart, or whose jobs cannot run.
  absl::Status Admit(const v1::AddUserRequest& request) const;

  // Gives the server's own socket to the operator's account, where that is not the server's.
  absl::Status ShareSocket() const;
  // Makes one of the folders that `separate` opens the way to, and gives it to the account.
  static absl::Status MakeFolderFor(const Account& account, const Path& folder);

  // In a sentence: what keeps users' jobs apart, or that nothing does.
  std::string Describe() const;

 private:
  Accounts(Layout layout, const Users* users, std::string local_owner, const Settings& settings);

  // Under root: the account of a user who has named `named`, which may be empty.
  absl::StatusOr<Account> AccountOf(const std::string& owner, const std::string& named) const;
  absl::StatusOr<Account> HostAccount(const std::string& owner, const std::string& name) const;
  absl::StatusOr<Place> PlaceAs(const std::string& owner, const std::string& named) const;
  absl::Status CheckRights(const v1::User& user) const;
  absl::Status CheckApart(const std::vector<v1::User>& users) const;
  absl::Status CheckKey(const Path& key) const;
  absl::Status HandOverFolders(const Store& store) const;

  Layout layout_;
  const Users* users_;
  std::string local_owner_;
  bool listening_;
  bool trusting_;
  bool separate_;
  // Both are set where the server makes accounts.
  std::shared_ptr<MadeAccounts> made_;
  std::optional<Account> operator_;
};

}  // namespace trainshed::server
