#pragma once

#include <optional>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "base/folder.h"
#include "base/job_folders.h"
#include "server/store/blob_store.h"
#include "server/store/layout.h"
#include "server/store/store.h"
#include "server/users/accounts.h"
#include "trainshed/v1/file_service.pb.h"
#include "trainshed/v1/worker_service.pb.h"

namespace trainshed::server {

// Finds and opens a job's files, among the blobs and in its folders, as file_service.proto has
// them. It reads a job's folders with the job's own rights. Thread-safe.
class JobFiles {
 public:
  // The pointers must outlive this object. `accounts` is null where jobs do not run on this host.
  JobFiles(Layout layout, const Store* store, const BlobStore* blobs, const Accounts* accounts)
      : layout_(std::move(layout)), store_(store), blobs_(blobs), accounts_(accounts) {}

  // With `now`, those of a job that has not ended are read from its folders too.
  absl::StatusOr<v1::ListFilesResponse> ListResults(const JobRecord& record,
                                                    bool now = false) const;
  // With `attempt` 0, as they are now.
  absl::StatusOr<v1::ListFilesResponse> ListCheckpoints(const JobRecord& record, int attempt) const;
  absl::StatusOr<v1::ListFilesResponse> ListAttempt(const JobRecord& record, int attempt) const;
  // Fills in each file's `replaces`.
  void AddEarlierForms(const JobRecord& record, int attempt, v1::ListFilesResponse& listing) const;

  // Marks the files that a live job has `open`, or was writing when an attempt died.
  void MarkUnfinished(const JobRecord& record, const v1::OpenFiles& open,
                      v1::ListFilesResponse& listing) const;
  // A file that is handed out while its job runs may change again. The first of these remembers its
  // form, and the second adds those to `replaces`, so that the next fetch sees no edit in them.
  void NoteHandedOut(const JobRecord& record, const v1::ManifestEntry& entry) const;
  void AddHandedOutForms(const JobRecord& record, v1::ListFilesResponse& listing) const;

  // What the job starts with from other jobs.
  absl::StatusOr<v1::ListFilesResponse> ListInherited(const JobRecord& record) const;
  // The jobs that those files may come from, earliest first.
  std::vector<JobRecord> SourcesOf(const JobRecord& record) const;
  // The job that has the files to resume this one from: itself, unless it never got any.
  std::string ResumePoint(const JobRecord& record) const;

  // For a file that is not a blob.
  absl::StatusOr<Fd> Open(const JobRecord& record, const v1::FileLocation& location) const;

  // The work, other than stored results, that would be lost with an ended job, as the rest of a
  // sentence about that job. Empty if there is none.
  std::string WorkAtStake(const JobRecord& record) const;

 private:
  absl::StatusOr<std::optional<Account>> AccountOf(const JobRecord& record) const;
  JobFolders FoldersOf(const JobRecord& record) const { return {layout_.job(JobId{record.id()})}; }
  // The file or folder that a location's path starts from. Needs the job's rights.
  absl::StatusOr<Fd> OpenRoot(const JobRecord& record, v1::FileArea area, int attempt) const;
  // Adds what is in an area, with `prefix` before each path.
  absl::Status AddArea(const JobRecord& record, v1::FileArea area, int attempt,
                       const std::string& prefix, v1::ListFilesResponse& listing) const;
  absl::StatusOr<v1::Manifest> ManifestOf(const JobRecord& record, const std::string& digest) const;
  absl::Status InheritResults(const JobRecord& heir, const JobRecord& source, bool resumes,
                              v1::ListFilesResponse& listing) const;
  absl::Status InheritCheckpoints(const JobRecord& heir, const JobRecord& source,
                                  v1::ListFilesResponse& listing) const;

  const Layout layout_;
  const Store* const store_;
  const BlobStore* const blobs_;
  const Accounts* const accounts_;
};

// Leaves only the files that ListFilesRequest.only names.
absl::Status KeepOnly(const std::vector<std::string>& patterns, v1::ListFilesResponse& listing);

// The checkpoint folder's path below the job's working folder, with a slash at its end unless it is
// that folder itself. Nothing if it is elsewhere.
std::optional<std::string> CheckpointPrefix(const v1::JobSpec& spec);

}  // namespace trainshed::server
