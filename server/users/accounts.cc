#include "server/users/accounts.h"

#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>

#include "absl/strings/str_cat.h"
#include "base/status_macros.h"
#include "base/text.h"

namespace trainshed::server {
namespace {

// Others may pass through, but not list.
constexpr mode_t kPassage = 0711;

bool CanEnter(const Account& account, const Path& folder) {
  const AccountRights rights(account);
  return OpenFile(folder / ".", O_PATH).ok();
}

}  // namespace

absl::StatusOr<Accounts> Accounts::Open(Layout layout, const Users* users, std::string local_owner,
                                        bool listening) {
  Accounts accounts(std::move(layout), users, std::move(local_owner), listening);
  if (!accounts.separate_) return accounts;
  const Layout& paths = accounts.layout_;
  for (const Path& folder : {paths.jobs(), paths.caches(), paths.homes(), paths.plans(),
                             paths.worker_socket().parent_path(), paths.home}) {
    RETURN_IF_ERROR(MakeFolders(folder));
    if (chmod(folder.c_str(), kPassage) != 0) return ErrnoError("open the way through", folder);
  }
  return accounts;
}

Accounts::Accounts(Layout layout, const Users* users, std::string local_owner, bool listening)
    : layout_(std::move(layout)),
      users_(users),
      local_owner_(std::move(local_owner)),
      listening_(listening),
      separate_(geteuid() == 0 && (listening || !users->List().empty())) {}

absl::StatusOr<Accounts::Place> Accounts::PlaceOf(const std::string& owner) const {
  if (const std::optional<v1::User> user = users_->Find(owner)) {
    return PlaceAs(owner, user->account());
  }
  if (!separate_ || !listening_) return Place{};
  return absl::FailedPreconditionError(
      "this server is shared and runs as root, so it runs no job as root; add a user with "
      "`trainshed user add`, and submit as them");
}

absl::StatusOr<Accounts::Place> Accounts::PlaceAs(const std::string& owner,
                                                  const std::string& account) const {
  if (geteuid() != 0)
    return Place{.home = owner == local_owner_ ? Path() : layout_.homes() / owner};
  absl::StatusOr<Account> found = FindAccount(account.empty() ? owner : account);
  if (absl::IsNotFound(found.status()) || (found.ok() && (found->uid == 0 || found->gid == 0))) {
    return absl::FailedPreconditionError(absl::StrCat(
        "the jobs of ", owner, " need a Unix account of their own, and ",
        found.ok() ? absl::StrCat("'", found->name, "' is root or in its group")
                   : found.status().message(),
        "; make one, or name one with `trainshed user add ", owner, " --account ACCOUNT`"));
  }
  RETURN_IF_ERROR(found.status());
  if (!separate_) {
    return absl::FailedPreconditionError(
        "this server runs as root and has users only once it is started with --listen");
  }
  if (!CanEnter(*found, layout_.jobs())) {
    return absl::FailedPreconditionError(absl::StrCat(
        "the account '", Printable(found->name), "' cannot reach its jobs' folders in ",
        Printable(layout_.home.native()), "; move the state folder to a place that all accounts ",
        "can pass through, such as /var/lib/trainshed"));
  }
  // An account that was made only to run jobs may have no home.
  const bool has_home = found->home.has_relative_path() && CanEnter(*found, found->home);
  return Place{.account = *std::move(found), .home = has_home ? Path() : layout_.homes() / owner};
}

absl::Status Accounts::MakeFolderFor(const Account& account, const Path& folder) {
  RETURN_IF_ERROR(MakeFolders(folder));
  return lchown(folder.c_str(), account.uid, account.gid) == 0 ? absl::OkStatus()
                                                               : ErrnoError("hand over", folder);
}

std::string Accounts::Describe() const {
  return separate_ ? "each job runs under its owner's Unix account, never as root"
                   : "all users' jobs run under the server's own Unix account, so any user's job "
                     "can read the others' files and the server's keys; run the server as root to "
                     "keep them apart";
}

}  // namespace trainshed::server
