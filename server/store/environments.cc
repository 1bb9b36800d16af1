#include "server/store/environments.h"

#include "absl/strings/str_cat.h"
#include "base/digest.h"
#include "base/status_macros.h"
#include "base/text.h"

namespace trainshed::server {
namespace {

constexpr size_t kMostRecent = 256;

}  // namespace

absl::StatusOr<std::string> Environments::Take(v1::JobSpec& spec) {
  v1::JobSpec secrets;
  secrets.mutable_environment()->Swap(spec.mutable_environment());
  secrets.mutable_notify()->swap(*spec.mutable_notify());
  if (spec.has_packages()) secrets.set_allocated_packages(spec.release_packages());
  if (!spec.checkout().diff().empty()) {
    secrets.mutable_checkout()->mutable_diff()->swap(*spec.mutable_checkout()->mutable_diff());
  }
  const std::string bytes = secrets.SerializeAsString();
  if (bytes.empty()) return "";
  const std::string digest = Digest(bytes);
  if (const auto found = recent_.find(digest); found != recent_.end()) return found->second;
  if (!Exists(folder_)) {
    RETURN_IF_ERROR(MakeFolders(folder_));
    RETURN_IF_ERROR(Sync(folder_.parent_path()));
  }
  const std::string name = RandomToken();
  RETURN_IF_ERROR(ReplaceFile(folder_ / name, bytes));
  if (recent_.size() == kMostRecent) recent_.clear();
  return recent_[digest] = name;
}

absl::Status Environments::Read(const std::string& name, v1::JobSpec& spec) const {
  if (name.empty()) return absl::OkStatus();
  ASSIGN_OR_RETURN(const std::string bytes, ReadFile(folder_ / name));
  if (!bytes.empty() && spec.MergeFromString(bytes)) return absl::OkStatus();
  return absl::DataLossError(absl::StrCat(Printable((folder_ / name).native()), " is damaged"));
}

absl::Status Environments::Remove(const std::string& name) {
  std::erase_if(recent_, [&](const auto& pair) { return pair.second == name; });
  return RemoveTree(folder_ / name);
}

absl::StatusOr<std::vector<std::string>> Environments::List() const {
  return Exists(folder_) ? ListFolder(folder_) : std::vector<std::string>();
}

}  // namespace trainshed::server
