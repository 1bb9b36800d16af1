#pragma once

#include <optional>

#include "base/account.h"
#include "trainshed/v1/worker_service.pb.h"

namespace trainshed::worker {

// The account that a worker must take on, if any.
inline std::optional<Account> AccountOf(const v1::Assignment& assignment) {
  if (!assignment.has_account()) return std::nullopt;
  const v1::Account& account = assignment.account();
  return Account{account.name(),
                 account.uid(),
                 account.gid(),
                 {account.groups().begin(), account.groups().end()}};
}

}  // namespace trainshed::worker
