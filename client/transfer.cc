#include "client/transfer.h"

#include <algorithm>
#include <atomic>
#include <set>
#include <thread>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "base/rpc/manifest.h"
#include "base/status_macros.h"
#include "base/text.h"
#include "client/upload_plan.h"

namespace trainshed {
namespace {

// The server syncs each file, so files sent one by one would often wait for its disk.
constexpr size_t kParallelSends = 4;
constexpr size_t kSkippedPathsNamed = 10;

void ReportSkipped(const UploadPlan& plan, const Notify& notify) {
  if (!plan.ignored.empty()) {
    std::vector<std::string> named;
    for (const std::string& path : plan.ignored) {
      if (named.size() < kSkippedPathsNamed) named.push_back(Printable(path, 100));
    }
    const size_t others = plan.ignored.size() - named.size();
    notify(absl::StrCat("skipped ", absl::StrJoin(named, ", "),
                        others == 0 ? "" : absl::StrCat(" and ", others, " more")));
  }
  const size_t named = std::min(plan.unsendable.size(), kSkippedPathsNamed);
  for (size_t i = 0; i < named; ++i) notify("skipped " + plan.unsendable[i]);
  if (named < plan.unsendable.size()) {
    notify(absl::StrCat("skipped ", plan.unsendable.size() - named, " more that cannot be sent"));
  }
}

absl::Status SendFiles(const BlobClient& blobs, const Path& root,
                       const std::vector<const v1::ManifestEntry*>& files) {
  std::vector<absl::Status> outcomes(std::min(kParallelSends, files.size()));
  std::atomic<size_t> next = 0;
  {
    std::vector<std::jthread> senders;
    senders.reserve(outcomes.size());
    for (absl::Status& outcome : outcomes) {
      senders.emplace_back([&] {
        for (size_t i = next++; i < files.size(); i = next++) {
          outcome = blobs.SendFile(*files[i], root / files[i]->path());
          if (!outcome.ok()) next = files.size();
        }
      });
    }
  }
  for (const absl::Status& outcome : outcomes) RETURN_IF_ERROR(outcome);
  return absl::OkStatus();
}

}  // namespace

absl::StatusOr<std::string> UploadFolder(const Client& client, const Path& root,
                                         const v1::JobSpec& spec, const Notify& notify) {
  ASSIGN_OR_RETURN(const v1::ServerInfo server, client.GetServer());
  std::vector<std::string> mounted;
  for (const v1::Mount& mount : spec.mounts()) mounted.push_back(mount.name());
  ASSIGN_OR_RETURN(
      const UploadPlan plan,
      PlanUpload(root, mounted, server.limits().max_upload_bytes(), spec.checkpoint_dir()));
  std::vector<std::string> digests;
  for (const v1::ManifestEntry& entry : plan.manifest.entries()) {
    if (entry.has_digest()) digests.push_back(entry.digest());
  }
  const BlobClient blobs = client.Blobs();
  ASSIGN_OR_RETURN(const std::vector<std::string> missing, blobs.FindMissing(digests));

  std::set<std::string_view> unclaimed(missing.begin(), missing.end());
  std::vector<const v1::ManifestEntry*> changed;
  Bytes changed_bytes = 0;
  for (const v1::ManifestEntry& entry : plan.manifest.entries()) {
    if (unclaimed.erase(entry.digest()) == 0) continue;
    changed.push_back(&entry);
    changed_bytes += entry.size_bytes();
  }
  notify(absl::StrCat("the upload holds ", Count(std::ssize(digests), "file"), " (",
                      FormatSize(TotalSize(plan.manifest)), "); ",
                      changed.empty() ? "the server has all of it"
                                      : absl::StrCat("sending ", Count(std::ssize(changed), "file"),
                                                     " (", FormatSize(changed_bytes), ")")));
  ReportSkipped(plan, notify);
  ASSIGN_OR_RETURN(const BlobClient::Entries large,
                   blobs.SendSmallFiles(changed, [&](const v1::ManifestEntry& entry) {
                     return root / entry.path();
                   }));
  RETURN_IF_ERROR(SendFiles(blobs, root, large));
  return blobs.SendManifest(plan.manifest);
}

}  // namespace trainshed
