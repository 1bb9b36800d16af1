// The server's durable records, in RocksDB.
#pragma once

#include <map>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "absl/functional/function_ref.h"
#include "absl/status/statusor.h"
#include "absl/synchronization/mutex.h"
#include "server/store/commit_mark.h"
#include "server/store/environments.h"
#include "server/store/ids.h"
#include "server/store/layout.h"
#include "trainshed/store/v1/records.pb.h"

namespace rocksdb {
class DB;
}

namespace trainshed::server {

using JobRecord = store::v1::JobRecord;
using GroupRecord = store::v1::GroupRecord;

// The version of everything in the state folder, not only of the records.
inline constexpr int kFormatVersion = 2;

// FAILED_PRECONDITION if a newer release wrote the state folder. It changes nothing.
absl::Status CheckFormat(const Layout& layout);

bool HasEnded(const v1::Job& job);
// Job.notification, until the outcome is known.
inline constexpr char kNotificationPending[] = "pending";

// Thread-safe. A damaged record is DATA_LOSS, never skipped.
class Store {
 public:
  // Changes that are committed together or not at all.
  class Batch {
   public:
    void UpdateJob(const JobRecord& record);
    void RemoveJob(const JobRecord& record);
    void AddGroup(const GroupRecord& group);
    void UpdateGroup(const GroupRecord& group);
    void RemoveGroup(const GroupRecord& group);
    void SaveProfile(const store::v1::Profile& profile);
    void RemoveProfile(std::string_view key);
    void SaveUser(const store::v1::UserRecord& user);

    bool empty() const { return changes_.empty(); }

   private:
    friend class Store;

    // No value means a removal.
    std::vector<std::pair<std::string, std::optional<std::string>>> changes_;
  };

  // Makes the store on first use, with `local_owner` in its identity. One that has lost a file or
  // a commit is DATA_LOSS, and is left as it is. One of an earlier format is migrated.
  static absl::StatusOr<std::unique_ptr<Store>> Open(const Layout& layout, std::string local_owner);
  ~Store();

  const store::v1::Identity& identity() const { return identity_; }

  // Returns once the batch is synced. A full disk or quota is RESOURCE_EXHAUSTED. After any error
  // the store goes on as soon as the cause has gone.
  absl::Status Commit(const Batch& batch);

  // No two calls of these may overlap.
  // Commits a new job, and completes its record. `spec` is the whole spec, with its secrets.
  absl::Status AddJob(JobRecord& record, v1::JobSpec spec);
  // The same for several, in one commit with `batch`. They have the secrets of `spec`, and `adapt`
  // makes the rest of it each one's own.
  absl::Status AddJobs(std::span<JobRecord> records, v1::JobSpec spec,
                       absl::FunctionRef<void(size_t, v1::JobSpec&)> adapt, Batch batch);
  // For a job that has been removed: erases its variables, unless another job has the same.
  void DropEnvironment(const JobRecord& record);

  absl::StatusOr<JobRecord> GetJob(JobId id) const;
  absl::StatusOr<v1::JobSpec> GetSpec(JobId id) const;
  // NOT_FOUND if no job has the key.
  absl::StatusOr<JobId> FindByIdempotencyKey(std::string_view owner, std::string_view key) const;
  // The highest ever given, even if that job has been removed. 0 at first.
  absl::StatusOr<JobId> LastJobId() const;
  absl::StatusOr<GroupId> LastGroupId() const;
  absl::StatusOr<GroupRecord> GetGroup(GroupId id) const;
  absl::StatusOr<GroupId> FindGroupByKey(std::string_view owner, std::string_view key) const;
  // Each of the group's runs, with its point.
  absl::StatusOr<std::map<JobId, int>> RunsOf(GroupId id) const;
  // Whether the group that the job is in has another run.
  absl::StatusOr<bool> HasSiblings(const JobRecord& record) const;
  absl::StatusOr<std::vector<JobRecord>> LiveJobs() const;
  // Those that have ended, and whose notification is pending.
  absl::StatusOr<std::vector<JobRecord>> UnnotifiedJobs() const;
  absl::StatusOr<std::vector<store::v1::Profile>> Profiles() const;
  absl::StatusOr<std::vector<store::v1::UserRecord>> Users() const;
  // The jobs from `newest` down that ended in `state`, at most `limit`: one owner's, or everyone's.
  absl::StatusOr<std::vector<JobId>> EndedJobs(std::optional<std::string_view> owner,
                                               v1::JobState state, JobId newest,
                                               size_t limit) const;
  // Visits the jobs from `newest` down, as they stood at the call, until `visit` returns false.
  absl::Status VisitJobs(std::optional<JobId> newest,
                         absl::FunctionRef<bool(JobRecord)> visit) const;

 private:
  Store(const Layout& layout, std::unique_ptr<rocksdb::DB> db);

  absl::StatusOr<std::shared_ptr<rocksdb::DB>> Db() const;
  // After one failure RocksDB refuses every write, until this succeeds.
  absl::Status Recover();
  absl::Status LoadOrMakeIdentity(std::string local_owner);
  absl::Status Migrate();
  // Rewrites every file, so that values which have been replaced are really gone.
  absl::Status EraseOldValues();
  // Removes the environments that no job has. DATA_LOSS if one that a job has is missing.
  absl::Status CheckEnvironments();
  // The spec's secrets have been taken into the file `environment`.
  static void PutSpec(JobRecord& record, const v1::JobSpec& spec, const std::string& environment,
                      Batch& batch);
  // The first key from `start` on that has the prefix. Empty if there is none.
  absl::StatusOr<std::string> FirstKey(std::string_view prefix, std::string_view start) const;
  absl::StatusOr<std::string> Get(const std::string& key) const;
  // The jobs whose IDs are the values below a prefix.
  absl::StatusOr<std::vector<JobRecord>> JobsIn(std::string_view index) const;
  absl::Status VisitValues(std::string_view prefix,
                           absl::FunctionRef<absl::Status(std::string_view)> visit) const;

  const Path folder_;
  const CommitMark mark_;
  Environments environments_;
  mutable absl::Mutex mutex_;
  // Each use holds a share, so that Recover can tell when there is none.
  std::shared_ptr<rocksdb::DB> db_ ABSL_GUARDED_BY(mutex_);
  store::v1::Identity identity_;
};

}  // namespace trainshed::server
