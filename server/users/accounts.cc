#include "server/users/accounts.h"

#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <map>

#include "absl/log/log.h"
#include "absl/strings/str_cat.h"
#include "base/home.h"
#include "base/status_macros.h"
#include "base/text.h"
#include "server/users/container.h"
#include "server/users/made_accounts.h"
#include "server/users/ownership.h"

namespace trainshed::server {
namespace {

// Others may pass through, but not list.
constexpr mode_t kPassage = 0711;
constexpr uid_t kNobody = 65534;
constexpr std::string_view kOrTrust =
    "or, if all users trust each other, start the server with --users-trust-each-other yes";

bool CanOpen(const Account& account, const Path& path, int flags) {
  const AccountRights rights(account);
  return OpenFile(path, flags).ok();
}

bool CanEnter(const Account& account, const Path& folder) {
  return CanOpen(account, folder / ".", O_PATH);
}

// A container's `--group-add` is how jobs get at GPUs and data.
Account WithContainersGroups(Account account) {
  for (const gid_t group : OwnGroups()) {
    if (group != 0 && std::ranges::count(account.groups, group) == 0) {
      account.groups.push_back(group);
    }
  }
  return account;
}

}  // namespace

absl::StatusOr<Accounts> Accounts::Open(Layout layout, const Store& store, const Users* users,
                                        const Settings& settings) {
  Accounts accounts(std::move(layout), users, store.identity().local_owner(), settings);
  const Layout& paths = accounts.layout_;
  if (MakesAccounts(settings)) {
    ASSIGN_OR_RETURN(accounts.operator_, FindAccount(kOperatorAccount));
    ASSIGN_OR_RETURN(accounts.made_, MadeAccounts::Load(paths, settings.first_account.value_or(0)));
  }
  if (accounts.listening_) {
    std::vector<v1::User> admitted = users->List();
    std::erase_if(admitted, [](const v1::User& user) { return user.tokens().empty(); });
    RETURN_IF_ERROR(accounts.CheckApart(admitted));
    for (const v1::User& user : admitted) RETURN_IF_ERROR(accounts.CheckRights(user));
  }
  if (!accounts.separate_) return accounts;
  RETURN_IF_ERROR(accounts.HandOverFolders(store));
  for (const Path& folder : {paths.caches(), paths.homes(), paths.plans(),
                             paths.worker_socket().parent_path(), paths.jobs(), paths.home}) {
    RETURN_IF_ERROR(MakeFolders(folder));
    if (chown(folder.c_str(), 0, -1) != 0 || chmod(folder.c_str(), kPassage) != 0) {
      return ErrnoError("open the way through", folder);
    }
  }
  RETURN_IF_ERROR(accounts.CheckKey(settings.tls_key));
  return accounts;
}

Accounts::Accounts(Layout layout, const Users* users, std::string local_owner,
                   const Settings& settings)
    : layout_(std::move(layout)),
      users_(users),
      local_owner_(std::move(local_owner)),
      listening_(settings.listen && settings.executor == ExecutorKind::kLocal),
      trusting_(settings.users_trust_each_other),
      separate_(geteuid() == 0 &&
                (listening_ || MakesAccounts(settings) || !users->List().empty())) {}

absl::StatusOr<Accounts::Place> Accounts::PlaceOf(const std::string& owner) const {
  if (const std::optional<v1::User> user = users_->Find(owner)) {
    return PlaceAs(owner, user->account());
  }
  if (operator_) return PlaceAs(owner, "");
  if (!separate_ || !listening_) return Place{};
  return absl::FailedPreconditionError(
      "this server is shared and runs as root, so it runs no job as root; add a user with "
      "`trainshed user add`, and submit as them");
}

absl::StatusOr<Account> Accounts::AccountOf(const std::string& owner,
                                            const std::string& named) const {
  if (!operator_) return HostAccount(owner, named.empty() ? owner : named);
  if (owner == local_owner_) return WithContainersGroups(*operator_);
  // Admit has checked a named account, but another image may lack it.
  absl::StatusOr<Account> account = named.empty() ? made_->For(owner) : HostAccount(owner, named);
  if (!account.ok()) account = made_->For(owner);
  RETURN_IF_ERROR(account.status());
  // A home in the image would not outlast the container.
  account->home.clear();
  return WithContainersGroups(*std::move(account));
}

absl::StatusOr<Account> Accounts::HostAccount(const std::string& owner,
                                              const std::string& name) const {
  absl::StatusOr<Account> found = FindAccount(name);
  std::string fault;
  if (absl::IsNotFound(found.status())) {
    fault = found.status().message();
  } else if (found.ok() && (found->uid == 0 || found->gid == 0)) {
    fault = absl::StrCat("'", found->name, "' is root or in its group");
  } else if (found.ok() && operator_ && found->uid == operator_->uid) {
    fault = absl::StrCat("'", found->name, "' is the operator's");
  } else {
    return found;
  }
  return absl::FailedPreconditionError(
      absl::StrCat("the jobs of ", owner, " need a Unix account of their own, and ", fault,
                   operator_ ? "; without --account the server makes one"
                             : absl::StrCat("; make one, or name one with `trainshed user add ",
                                            owner, " --account ACCOUNT`")));
}

absl::StatusOr<Accounts::Place> Accounts::PlaceAs(const std::string& owner,
                                                  const std::string& named) const {
  if (geteuid() != 0)
    return Place{.home = owner == local_owner_ ? Path() : layout_.homes() / owner};
  ASSIGN_OR_RETURN(Account account, AccountOf(owner, named));
  if (!separate_) {
    return absl::FailedPreconditionError(
        "this server runs as root and has users only once it is started with --listen");
  }
  if (!CanEnter(account, layout_.jobs())) {
    return absl::FailedPreconditionError(
        absl::StrCat("the account '", Printable(account.name),
                     "' cannot reach its jobs' folders in ", Printable(layout_.home.native()),
                     "; move the state folder to a place that all accounts can pass through, such "
                     "as /var/lib/trainshed"));
  }
  // An account that was made only to run jobs may have no home.
  const bool has_home = account.home.has_relative_path() && CanEnter(account, account.home);
  return Place{.account = std::move(account), .home = has_home ? Path() : layout_.homes() / owner};
}

absl::Status Accounts::Admit(const v1::AddUserRequest& request) const {
  const std::optional<v1::User> before = users_->Find(request.name());
  v1::User user = before.value_or(v1::User());
  user.set_name(request.name());
  if (request.has_admin()) user.set_admin(request.admin());
  if (request.has_account()) user.set_account(request.account());
  if (operator_ && !request.account().empty()) {
    RETURN_IF_ERROR(HostAccount(user.name(), user.account()).status());
  }
  // Better that the admin hears of it now than the user at their first job. An admin need not be
  // able to run any: their token may be for Prometheus.
  if (!user.admin() || request.has_account()) {
    RETURN_IF_ERROR(PlaceAs(user.name(), user.account()).status());
  }
  const bool comes_in = user.tokens().empty() && !(before && request.no_token());
  if (user.tokens().empty() && !comes_in) return absl::OkStatus();
  RETURN_IF_ERROR(CheckRights(user));
  if (!comes_in && user.account() == before.value_or(user).account()) return absl::OkStatus();
  for (const v1::User& other : users_->List()) {
    // Someone whose tokens were revoked still counts while their files are here.
    const bool counts = !other.tokens().empty() || Exists(layout_.cache(other.name())) ||
                        Exists(layout_.homes() / other.name());
    if (counts && other.name() != user.name()) RETURN_IF_ERROR(CheckApart({other, user}));
  }
  return absl::OkStatus();
}

absl::Status Accounts::CheckRights(const v1::User& user) const {
  if (trusting_ || !operator_ || user.name() != local_owner_ || user.admin()) {
    return absl::OkStatus();
  }
  return absl::FailedPreconditionError(absl::StrCat(
      user.name(), " is the operator, whose jobs can act as an admin; give that user --admin, ",
      kOrTrust));
}

absl::Status Accounts::CheckApart(const std::vector<v1::User>& users) const {
  if (trusting_) return absl::OkStatus();
  if (geteuid() != 0) {
    if (users.size() < 2) return absl::OkStatus();
    return absl::FailedPreconditionError(absl::StrCat(
        "this server is not root, so the jobs of ", users[0].name(), " and ", users[1].name(),
        " would share its Unix account, and could read each other's files and the server's keys; "
        "run it as root (in Docker, without --user) to keep users apart, ",
        kOrTrust));
  }
  std::map<uid_t, std::string> holders;
  for (const v1::User& user : users) {
    // Without an account a user runs no job.
    const absl::StatusOr<Account> account = AccountOf(user.name(), user.account());
    if (!account.ok()) continue;
    const auto [holder, is_first] = holders.emplace(account->uid, user.name());
    if (is_first) continue;
    return absl::FailedPreconditionError(absl::StrCat(
        "the jobs of ", holder->second, " and ", user.name(), " would share the Unix account '",
        Printable(account->name),
        "', and could read each other's files; give one of them another with --account, ",
        kOrTrust));
  }
  return absl::OkStatus();
}

absl::Status Accounts::CheckKey(const Path& key) const {
  const Account stranger{.uid = kNobody, .gid = kNobody};
  if (trusting_ || key.empty() ||
      !CanOpen(operator_ ? WithContainersGroups(stranger) : stranger, key, O_RDONLY)) {
    return absl::OkStatus();
  }
  return absl::FailedPreconditionError(
      absl::StrCat("every job could read the key ", Printable(key.native()),
                   "; make it root's alone with `chmod 600`, ", kOrTrust));
}

// Folders have other owners if one account has served the state folder, or after a copy that kept
// no owners. Those that show it change last, so the next start completes what was cut short.
absl::Status Accounts::HandOverFolders(const Store& store) const {
  std::map<std::string, Account> accounts;
  if (operator_) accounts[local_owner_] = *operator_;
  for (const v1::User& user : users_->List()) {
    const absl::StatusOr<Account> account = AccountOf(user.name(), user.account());
    if (operator_) RETURN_IF_ERROR(account.status());
    if (account.ok()) accounts[user.name()] = *account;
  }
  const auto is_misplaced = [&](const auto& entry) {
    const auto& [owner, account] = entry;
    return OwnerOf(layout_.homes() / owner).value_or(account.uid) != account.uid ||
           OwnerOf(layout_.cache(owner)).value_or(account.uid) != account.uid;
  };
  if (OwnerOf(layout_.jobs() / ".") == 0 && std::ranges::none_of(accounts, is_misplaced)) {
    return absl::OkStatus();
  }
  LOG(INFO) << "giving each user's folders to their Unix account";
  absl::Status status;
  RETURN_IF_ERROR(store.VisitJobs(std::nullopt, [&](const JobRecord& record) {
    const auto account = accounts.find(record.job().owner());
    const absl::StatusOr<JobId> id = ParseJobId(record.job().id());
    if (id.ok() && account != accounts.end()) {
      status = HandOverTree(layout_.job(*id), account->second);
    }
    return status.ok();
  }));
  RETURN_IF_ERROR(status);
  for (const auto& [owner, account] : accounts) {
    RETURN_IF_ERROR(HandOverTree(layout_.cache(owner), account));
    RETURN_IF_ERROR(HandOverTree(layout_.homes() / owner, account));
  }
  return absl::OkStatus();
}

absl::Status Accounts::ShareSocket() const {
  const Path socket = ServerSocket(layout_.home);
  return !operator_ || lchown(socket.c_str(), operator_->uid, operator_->gid) == 0
             ? absl::OkStatus()
             : ErrnoError("hand over", socket);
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
