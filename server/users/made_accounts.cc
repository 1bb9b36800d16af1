#include "server/users/made_accounts.h"

#include <fcntl.h>
#include <grp.h>
#include <pwd.h>

#include <algorithm>
#include <set>

#include "absl/log/log.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_split.h"
#include "base/status_macros.h"
#include "base/text.h"
#include "server/config/settings.h"

namespace trainshed::server {
namespace {

absl::Status AppendLine(const Path& path, const std::string& line) {
  ASSIGN_OR_RETURN(const Fd file, OpenFile(path, O_WRONLY | O_APPEND));
  return WriteAll(file.get(), line + "\n");
}

// A number that the image or `--group-add` has would bring rights along.
bool IsInUse(uid_t number) {
  return getpwuid(number) != nullptr || getgrgid(number) != nullptr ||
         std::ranges::count(OwnGroups(), number) > 0;
}

}  // namespace

absl::StatusOr<std::unique_ptr<MadeAccounts>> MadeAccounts::Load(Layout layout, uid_t first) {
  std::unique_ptr<MadeAccounts> made(new MadeAccounts(std::move(layout), first));
  const Path file = made->File();
  ASSIGN_OR_RETURN(const std::string text, Exists(file) ? ReadFile(file) : std::string());
  const absl::MutexLock lock(made->mutex_);
  std::set<uid_t> seen;
  for (const std::string_view line : absl::StrSplit(text, '\n', absl::SkipWhitespace())) {
    const std::pair<std::string, std::string> parts = absl::StrSplit(line, absl::MaxSplits(' ', 1));
    int number = 0;
    if (!absl::SimpleAtoi(parts.second, &number) || number < kLowestMadeAccount ||
        !seen.insert(number).second || !made->numbers_.emplace(parts.first, number).second) {
      return absl::DataLossError(
          absl::StrCat(Printable(file.native()), ": '", Printable(line, 100),
                       "' is not a user and a number of their own; mend it, or remove the file to "
                       "have all accounts numbered anew"));
    }
  }
  for (const auto& [user, number] : made->numbers_) made->Enter(user, number);
  return made;
}

absl::StatusOr<Account> MadeAccounts::For(const std::string& user) {
  const absl::MutexLock lock(mutex_);
  if (!numbers_.contains(user)) {
    uid_t next = first_;
    std::string text;
    for (const auto& [name, number] : numbers_) {
      next = std::max(next, number + 1);
      absl::StrAppend(&text, name, " ", number, "\n");
    }
    while (IsInUse(next)) ++next;
    RETURN_IF_ERROR(ReplaceFile(File(), absl::StrCat(text, user, " ", next, "\n")));
    numbers_[user] = next;
    Enter(user, next);
  }
  const uid_t number = numbers_.at(user);
  return Account{.name = user, .uid = number, .gid = number, .groups = {number}};
}

void MadeAccounts::Enter(const std::string& user, uid_t number) {
  // Images have accounts such as `backup` and `ubuntu`.
  const auto name = [&](bool taken) { return taken ? absl::StrCat(user, "-", number) : user; };
  absl::Status status;
  if (getgrgid(number) == nullptr) {
    status = AppendLine("/etc/group",
                        absl::StrCat(name(getgrnam(user.c_str()) != nullptr), ":x:", number, ":"));
  }
  if (getpwuid(number) == nullptr) {
    status.Update(AppendLine(
        "/etc/passwd", absl::StrCat(name(getpwnam(user.c_str()) != nullptr), ":x:", number, ":",
                                    number, "::", (layout_.homes() / user).native(), ":/bin/sh")));
  }
  // In a read-only container the number alone keeps the user apart.
  if (!status.ok())
    LOG(WARNING) << "the account of " << user << " has no name: " << status.message();
}

}  // namespace trainshed::server
