// Who may use the server, and their tokens.
#pragma once

#include <map>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "absl/functional/function_ref.h"
#include "absl/status/statusor.h"
#include "absl/synchronization/mutex.h"
#include "scheduler/config.h"
#include "server/store/store.h"

namespace trainshed::server {

// Whom a request is from.
struct Principal {
  std::string name;
  bool admin = false;
  // The token that proved it. Empty for the server's own user on its Unix socket, and for workers.
  std::string token_id;

  bool MaySee(std::string_view owner) const { return admin || owner == name; }
};

scheduler::Quota ToQuota(const v1::Quota& quota);

// A change is in the store before it takes effect. Thread-safe.
class Users {
 public:
  struct Added {
    v1::User user;
    // Empty if none was asked for.
    std::string token;
  };

  // `store` must outlive the result.
  static absl::StatusOr<std::unique_ptr<Users>> Load(Store* store);

  // UNAUTHENTICATED unless it is a token that was issued and has not been revoked.
  absl::StatusOr<Principal> Authenticate(std::string_view token) const;
  // For what outlasts one call: the principal as they are now, or UNAUTHENTICATED.
  absl::StatusOr<Principal> Renew(const Principal& principal) const;

  // As in user_service.proto. `admit` may refuse a valid request, and no user changes meanwhile.
  absl::StatusOr<Added> Add(const v1::AddUserRequest& request,
                            absl::FunctionRef<absl::Status()> admit);
  absl::StatusOr<int> Revoke(const v1::RevokeUserRequest& request);
  std::vector<v1::User> List() const;
  std::optional<v1::User> Find(const std::string& name) const;

 private:
  explicit Users(Store* store) : store_(store) {}

  absl::Status Save(const store::v1::UserRecord& record);
  void Index(const store::v1::UserRecord& record);
  std::optional<store::v1::UserRecord> RecordOf(const std::string& name) const;

  Store* const store_;
  // Held over a whole change, sync included, so that `mutex_` and callers never wait for a disk.
  absl::Mutex changing_;
  mutable absl::Mutex mutex_;
  std::map<std::string, store::v1::UserRecord> records_ ABSL_GUARDED_BY(mutex_);
  std::map<std::string, std::string, std::less<>> names_by_token_id_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace trainshed::server
