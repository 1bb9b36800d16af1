// The store's records of sweeps.
#include <array>

#include "absl/strings/numbers.h"
#include "absl/strings/str_split.h"
#include "base/status_macros.h"
#include "server/store/keys.h"
#include "server/store/store.h"

namespace trainshed::server {
namespace {

absl::Status DamagedGroup() { return absl::DataLossError("the store holds a damaged group"); }

absl::StatusOr<GroupId> ToGroupId(const absl::StatusOr<std::string>& stored) {
  RETURN_IF_ERROR(stored.status());
  const std::optional<GroupId> id = ParseGroupId(*stored);
  return id ? absl::StatusOr<GroupId>(*id) : DamagedGroup();
}

}  // namespace

void Store::Batch::AddGroup(const GroupRecord& group) {
  UpdateGroup(group);
  changes_.emplace_back(keys::kLastGroup, group.group().id());
  if (const std::string& key = group.idempotency_keys(0); !key.empty()) {
    changes_.emplace_back(keys::GroupIdempotency(group.group().owner(), key), group.group().id());
  }
}

void Store::Batch::UpdateGroup(const GroupRecord& group) {
  changes_.emplace_back(keys::Group(GroupId{group.id()}), group.SerializeAsString());
}

void Store::Batch::RemoveGroup(const GroupRecord& group) {
  changes_.emplace_back(keys::Group(GroupId{group.id()}), std::nullopt);
  changes_.emplace_back(keys::GroupIdempotency(group.group().owner(), group.idempotency_keys(0)),
                        std::nullopt);
}

absl::StatusOr<GroupId> Store::LastGroupId() const {
  const absl::StatusOr<std::string> id = Get(keys::kLastGroup);
  return absl::IsNotFound(id.status()) ? GroupId{0} : ToGroupId(id);
}

absl::StatusOr<GroupRecord> Store::GetGroup(GroupId id) const {
  const absl::StatusOr<std::string> bytes = Get(keys::Group(id));
  if (absl::IsNotFound(bytes.status())) return NoSuchGroup(ToString(id));
  RETURN_IF_ERROR(bytes.status());
  GroupRecord group;
  if (!group.ParseFromString(*bytes) || group.idempotency_keys().empty()) return DamagedGroup();
  return group;
}

absl::StatusOr<GroupId> Store::FindGroupByKey(std::string_view owner, std::string_view key) const {
  return ToGroupId(Get(keys::GroupIdempotency(owner, key)));
}

absl::StatusOr<std::map<JobId, int>> Store::RunsOf(GroupId id) const {
  std::map<JobId, int> runs;
  RETURN_IF_ERROR(VisitValues(keys::RunsOf(ToString(id)), [&](std::string_view value) {
    const std::array<std::string_view, 2> words = absl::StrSplit(value, ' ');
    const absl::StatusOr<JobId> job = ParseJobId(words[0]);
    return job.ok() && absl::SimpleAtoi(words[1], &runs[*job]) ? absl::OkStatus() : DamagedGroup();
  }));
  return runs;
}

}  // namespace trainshed::server
