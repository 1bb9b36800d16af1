// The keys of the store. docs/architecture.md lists what each holds.
#pragma once

#include <string>
#include <string_view>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "server/store/ids.h"

namespace trainshed::server::keys {

inline constexpr char kIdentity[] = "identity";
inline constexpr char kFormat[] = "format";
inline constexpr char kLastJob[] = "last-job";
inline constexpr char kLastGroup[] = "last-group";
inline constexpr std::string_view kJobs = "job/";
inline constexpr std::string_view kLiveJobs = "live/";
inline constexpr std::string_view kSpecs = "spec/";
inline constexpr std::string_view kUnnotified = "unnotified/";
inline constexpr std::string_view kProfiles = "profile/";
inline constexpr std::string_view kUsers = "user/";
inline constexpr std::string_view kEnvironments = "environment/";

// Keys with one prefix sort by job.
inline std::string Of(std::string_view prefix, JobId id) {
  return absl::StrFormat("%s%019d", prefix, static_cast<int64_t>(id));
}

inline std::string Idempotency(std::string_view owner, std::string_view key) {
  return absl::StrCat("key/", owner.size(), "/", owner, key);
}

inline std::string Group(GroupId id) { return absl::StrCat("group/", ToString(id)); }

inline std::string GroupIdempotency(std::string_view owner, std::string_view key) {
  return "group-" + Idempotency(owner, key);
}

// The prefix of a group's runs.
inline std::string RunsOf(std::string_view group) { return absl::StrCat("run/", group, "/"); }

// The prefix of the jobs that ended in this state: one owner's, or with none everyone's.
inline std::string Ended(std::optional<std::string_view> owner, int state) {
  return absl::StrCat("ended/", owner ? absl::StrCat(owner->size(), "/", *owner) : "all", "/",
                      state, "/");
}

// The prefix of the jobs whose variables are in this file.
inline std::string UsersOf(std::string_view environment) {
  return absl::StrCat(kEnvironments, environment, "/");
}

}  // namespace trainshed::server::keys
