#include "server/users/users.h"

#include <openssl/crypto.h>

#include <algorithm>

#include "absl/strings/ascii.h"
#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/strip.h"
#include "absl/time/clock.h"
#include "base/digest.h"
#include "base/rpc/time.h"
#include "base/status_macros.h"
#include "base/text.h"

namespace trainshed::server {
namespace {

// A token is tsd_ID_SECRET. The secret is random, so a plain hash of it cannot be searched.
constexpr std::string_view kTokenPrefix = "tsd_";
constexpr size_t kTokenIdSize = 12;
constexpr size_t kMaxNameSize = 32;
constexpr size_t kMaxAccountSize = 256;
constexpr int kMaxTokens = 100;

absl::Status Refusal() {
  return absl::UnauthenticatedError(
      "the server does not know this token, or it has been revoked; ask an admin for a new one");
}

// A name is also that of a folder, and part of a Kubernetes manifest.
bool IsUserName(std::string_view name) {
  return !name.empty() && name.size() <= kMaxNameSize &&
         (absl::ascii_islower(name.front()) || name.front() == '_') &&
         std::ranges::all_of(name, [](char character) {
           return absl::ascii_islower(character) || absl::ascii_isdigit(character) ||
                  absl::StrContains("._-", character);
         });
}

absl::Status CheckUserRequest(const v1::AddUserRequest& request) {
  if (!IsUserName(request.name())) {
    return absl::InvalidArgumentError(absl::StrCat(
        "'", Printable(request.name(), 100), "' cannot be a user's name: use up to ", kMaxNameSize,
        " of a-z, 0-9, '.', '_' and '-', starting with a letter or '_'"));
  }
  if (request.account().size() > kMaxAccountSize ||
      Printable(request.account()) != request.account()) {
    return absl::InvalidArgumentError(
        absl::StrCat("'", Printable(request.account(), 100), "' cannot be a Unix account"));
  }
  const scheduler::Quota quota = ToQuota(request.quota());
  if (std::min<int64_t>({quota.running_jobs, quota.gpus, quota.host, quota.queued_jobs}) < 0) {
    return absl::InvalidArgumentError("a quota cannot be negative; 0 is no limit");
  }
  return absl::OkStatus();
}

}  // namespace

scheduler::Quota ToQuota(const v1::Quota& quota) {
  return {quota.running_jobs(), quota.gpus(), quota.host_memory_bytes(), quota.queued_jobs()};
}

absl::StatusOr<std::unique_ptr<Users>> Users::Load(Store* store) {
  ASSIGN_OR_RETURN(const std::vector<store::v1::UserRecord> records, store->Users());
  std::unique_ptr<Users> users(new Users(store));
  for (const store::v1::UserRecord& record : records) users->Index(record);
  return users;
}

absl::StatusOr<Principal> Users::Authenticate(std::string_view token) const {
  // Someone who calls the API by hand may pass the whole access code.
  token = token.substr(0, token.find('.'));
  const std::string id(absl::StripPrefix(token, kTokenPrefix).substr(0, kTokenIdSize));
  const std::string digest = Digest(token);
  const absl::MutexLock lock(mutex_);
  const auto name = names_by_token_id_.find(id);
  if (name == names_by_token_id_.end()) return Refusal();
  const store::v1::UserRecord& record = records_.at(name->second);
  const std::string& expected = record.token_digests().at(id);
  if (expected.size() != digest.size() ||
      CRYPTO_memcmp(expected.data(), digest.data(), digest.size()) != 0) {
    return Refusal();
  }
  return Principal{name->second, record.user().admin(), id};
}

absl::StatusOr<Principal> Users::Renew(const Principal& principal) const {
  if (principal.token_id.empty()) return principal;
  const absl::MutexLock lock(mutex_);
  const auto name = names_by_token_id_.find(principal.token_id);
  if (name == names_by_token_id_.end()) return Refusal();
  return Principal{name->second, records_.at(name->second).user().admin(), principal.token_id};
}

absl::StatusOr<Users::Added> Users::Add(const v1::AddUserRequest& request,
                                        absl::FunctionRef<absl::Status()> admit) {
  RETURN_IF_ERROR(CheckUserRequest(request));
  const absl::MutexLock lock(changing_);
  RETURN_IF_ERROR(admit());
  store::v1::UserRecord record = RecordOf(request.name()).value_or(store::v1::UserRecord());
  v1::User& user = *record.mutable_user();
  user.set_name(request.name());
  if (request.has_admin()) user.set_admin(request.admin());
  if (request.has_account()) user.set_account(request.account());
  user.mutable_quota()->MergeFrom(request.quota());
  std::string secret;
  if (!request.no_token()) {
    if (user.tokens_size() >= kMaxTokens) {
      return absl::FailedPreconditionError(
          absl::StrCat(user.name(), " has ", kMaxTokens, " tokens; revoke some first"));
    }
    v1::Token& token = *user.add_tokens();
    token.set_id(RandomToken().substr(0, kTokenIdSize));
    *token.mutable_create_time() = ToProto(absl::Now());
    secret = absl::StrCat(kTokenPrefix, token.id(), "_", RandomToken());
    (*record.mutable_token_digests())[token.id()] = Digest(secret);
  }
  RETURN_IF_ERROR(Save(record));
  return Added{user, std::move(secret)};
}

absl::StatusOr<int> Users::Revoke(const v1::RevokeUserRequest& request) {
  const absl::MutexLock lock(changing_);
  std::optional<store::v1::UserRecord> record = RecordOf(request.name());
  if (!record) {
    return absl::NotFoundError(
        absl::StrCat("there is no user '", Printable(request.name(), 100), "'"));
  }
  v1::User& user = *record->mutable_user();
  const std::vector<v1::Token> before(user.tokens().begin(), user.tokens().end());
  user.clear_tokens();
  for (const v1::Token& token : before) {
    if (request.token_id().empty() || token.id() == request.token_id()) {
      record->mutable_token_digests()->erase(token.id());
    } else {
      *user.add_tokens() = token;
    }
  }
  const int revoked = static_cast<int>(before.size()) - user.tokens_size();
  if (revoked == 0 && !request.token_id().empty()) {
    return absl::NotFoundError(absl::StrCat(user.name(), " has no token with that ID"));
  }
  RETURN_IF_ERROR(Save(*record));
  return revoked;
}

std::vector<v1::User> Users::List() const {
  const absl::MutexLock lock(mutex_);
  std::vector<v1::User> users;
  users.reserve(records_.size());
  for (const auto& [name, record] : records_) users.push_back(record.user());
  return users;
}

std::optional<v1::User> Users::Find(const std::string& name) const {
  const std::optional<store::v1::UserRecord> record = RecordOf(name);
  return record ? std::optional(record->user()) : std::nullopt;
}

std::optional<store::v1::UserRecord> Users::RecordOf(const std::string& name) const {
  const absl::MutexLock lock(mutex_);
  const auto found = records_.find(name);
  return found == records_.end() ? std::nullopt : std::optional(found->second);
}

absl::Status Users::Save(const store::v1::UserRecord& record) {
  Store::Batch batch;
  batch.SaveUser(record);
  RETURN_IF_ERROR(store_->Commit(batch));
  Index(record);
  return absl::OkStatus();
}

void Users::Index(const store::v1::UserRecord& record) {
  const std::string& name = record.user().name();
  const absl::MutexLock lock(mutex_);
  for (const auto& [id, digest] : records_[name].token_digests()) names_by_token_id_.erase(id);
  for (const auto& [id, digest] : record.token_digests()) names_by_token_id_[id] = name;
  records_[name] = record;
}

}  // namespace trainshed::server
