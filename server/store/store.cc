#include "server/store/store.h"

#include <array>
#include <limits>
#include <set>

#include "absl/log/log.h"
#include "absl/strings/match.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_cat.h"
#include "base/digest.h"
#include "base/status_macros.h"
#include "base/text.h"
#include "rocksdb/cache.h"
#include "rocksdb/db.h"
#include "rocksdb/listener.h"
#include "rocksdb/table.h"
#include "server/store/keys.h"

namespace trainshed::server {
namespace {

absl::Status FromRocks(const rocksdb::Status& status) {
  if (status.ok()) return absl::OkStatus();
  if (status.IsNotFound()) return absl::NotFoundError("");
  const std::string detail = Printable(status.ToString());
  // RocksDB has no code for a quota, and drops the one for a full disk when it saves its options.
  if (status.IsNoSpace() || absl::StrContains(detail, "No space left") ||
      absl::StrContains(detail, "quota exceeded")) {
    return absl::ResourceExhaustedError(absl::StrCat("the server's disk is full (", detail, ")"));
  }
  if (status.IsCorruption()) return absl::DataLossError("the store is damaged: " + detail);
  return absl::InternalError("the store failed: " + detail);
}

template <typename Message>
absl::StatusOr<Message> Parse(std::string_view bytes) {
  Message message;
  if (message.ParseFromString(bytes)) return message;
  return absl::DataLossError(absl::StrCat("the store holds a damaged ", message.GetTypeName()));
}

// RocksDB would poll for free space at its own pace, and then call Resume(). See Store::Recover.
class ManualRecovery : public rocksdb::EventListener {
 public:
  void OnErrorRecoveryBegin(rocksdb::BackgroundErrorReason /*reason*/, rocksdb::Status /*error*/,
                            bool* auto_recovery) override {
    *auto_recovery = false;
  }
};

rocksdb::Options SmallAndStrict() {
  rocksdb::Options options;
  options.write_buffer_size = MiB(4);
  options.max_bytes_for_level_base = MiB(32);
  options.target_file_size_base = MiB(4);
  options.max_open_files = 256;
  options.max_file_opening_threads = 1;
  options.allow_fallocate = false;
  options.stats_dump_period_sec = 0;
  options.stats_persist_period_sec = 0;
  options.info_log_level = rocksdb::WARN_LEVEL;
  options.keep_log_file_num = 2;
  // Only an unacknowledged last write can be torn. The default would also drop, in silence,
  // everything after damage in the middle.
  options.wal_recovery_mode = rocksdb::WALRecoveryMode::kTolerateCorruptedTailRecords;
  options.listeners.push_back(std::make_shared<ManualRecovery>());
  rocksdb::BlockBasedTableOptions table;
  table.block_cache = rocksdb::NewLRUCache(MiB(4));
  options.table_factory.reset(rocksdb::NewBlockBasedTableFactory(table));
  return options;
}

// Keeps an iterator to the keys with a prefix that ends in a slash, so that it never steps over the
// removed keys of a neighbouring range.
struct Range {
  explicit Range(std::string_view prefix) : first(prefix), end(prefix) {
    ++end.back();
    options.iterate_lower_bound = &(lower = first);
    options.iterate_upper_bound = &(upper = end);
  }
  Range(const Range&) = delete;
  Range& operator=(const Range&) = delete;

  std::string first;
  std::string end;
  rocksdb::Slice lower;
  rocksdb::Slice upper;
  rocksdb::ReadOptions options;
};

std::array<std::string, 2> EndedPrefixes(const v1::Job& job) {
  return {keys::Ended(std::nullopt, job.state()), keys::Ended(job.owner(), job.state())};
}

StoreProgress ProgressOf(rocksdb::DB& db) {
  StoreProgress progress{.sequence = db.GetLatestSequenceNumber()};
  db.GetIntProperty(rocksdb::DB::Properties::kMinLogNumberToKeep, &progress.first_log);
  return progress;
}

// It only reads, since opening for writes removes whatever files a damaged store has forgotten.
absl::Status CheckWhole(const Layout& layout) {
  std::unique_ptr<rocksdb::DB> db;
  const rocksdb::Status opened =
      rocksdb::DB::OpenForReadOnly(SmallAndStrict(), layout.store().native(), &db);
  if (opened.IsCorruption() || opened.IsNotFound() || opened.IsPathNotFound() ||
      opened.IsInvalidArgument()) {
    return absl::DataLossError(absl::StrCat(
        "the store is damaged: ", Printable(opened.ToString()), "; restore ",
        Printable(layout.home.native()), " from a backup, or move it aside to start with no jobs"));
  }
  RETURN_IF_ERROR(FromRocks(opened));
  const std::optional<StoreProgress> marked = ReadCommitMark(layout.commit_mark());
  if (!marked || !ProgressOf(*db).IsBehind(*marked)) return absl::OkStatus();
  return absl::DataLossError(absl::StrCat(
      "the store is damaged: it lacks changes that were once committed; restore ",
      Printable(layout.home.native()), " from a backup, or remove ",
      Printable(layout.commit_mark().native()),
      " to go on without them, which also removes the files of the jobs that were lost"));
}

// The state folder may be new too, and so may those above it. Not all can be read, or synced.
void SyncParents(const Path& folder) {
  for (Path above = folder; above.has_relative_path();) {
    above = above.parent_path();
    Sync(above).IgnoreError();
  }
}

}  // namespace

absl::Status CheckFormat(const Layout& layout) {
  if (!Exists(layout.format())) return absl::OkStatus();
  ASSIGN_OR_RETURN(const std::string text, ReadFile(layout.format()));
  int version = 0;
  if (!absl::SimpleAtoi(text, &version) || version < 1) {
    return absl::DataLossError(
        absl::StrCat(Printable(layout.format().native()), " does not hold a format version"));
  }
  if (version <= kFormatVersion) return absl::OkStatus();
  return absl::FailedPreconditionError(
      absl::StrCat(Printable(layout.home.native()), " has format ", version,
                   ", and Trainshed " TRAINSHED_VERSION, " reads up to ", kFormatVersion,
                   "; use a newer release, or another TRAINSHED_HOME"));
}

bool HasEnded(const v1::Job& job) {
  return job.state() != v1::JOB_STATE_QUEUED && job.state() != v1::JOB_STATE_RUNNING;
}

void Store::Batch::UpdateJob(const JobRecord& record) {
  const JobId id{record.id()};
  changes_.emplace_back(keys::Of(keys::kJobs, id), record.SerializeAsString());
  if (!HasEnded(record.job())) return;
  changes_.emplace_back(keys::Of(keys::kLiveJobs, id), std::nullopt);
  if (const std::string& notification = record.job().notification(); !notification.empty()) {
    changes_.emplace_back(keys::Of(keys::kUnnotified, id), notification == kNotificationPending
                                                               ? std::optional(ToString(id))
                                                               : std::nullopt);
  }
  for (const std::string& prefix : EndedPrefixes(record.job())) {
    changes_.emplace_back(keys::Of(prefix, id), ToString(id));
  }
}

void Store::Batch::RemoveJob(const JobRecord& record) {
  const auto [all, own] = EndedPrefixes(record.job());
  const std::string users = keys::UsersOf(record.environment());
  for (const std::string_view prefix : std::to_array<std::string_view>(
           {keys::kJobs, keys::kSpecs, keys::kUnnotified, all, own, users})) {
    changes_.emplace_back(keys::Of(prefix, JobId{record.id()}), std::nullopt);
  }
  if (!record.idempotency_key().empty()) {
    changes_.emplace_back(keys::Idempotency(record.job().owner(), record.idempotency_key()),
                          std::nullopt);
  }
  if (const v1::JobSpec& spec = record.job().spec(); spec.has_run()) {
    changes_.emplace_back(keys::Of(keys::RunsOf(spec.run().group()), JobId{record.id()}),
                          std::nullopt);
  }
}

void Store::Batch::SaveProfile(const store::v1::Profile& profile) {
  changes_.emplace_back(absl::StrCat(keys::kProfiles, profile.key()), profile.SerializeAsString());
}

void Store::Batch::RemoveProfile(std::string_view key) {
  changes_.emplace_back(absl::StrCat(keys::kProfiles, key), std::nullopt);
}

void Store::Batch::SaveUser(const store::v1::UserRecord& user) {
  changes_.emplace_back(absl::StrCat(keys::kUsers, user.user().name()), user.SerializeAsString());
}

absl::StatusOr<std::unique_ptr<Store>> Store::Open(const Layout& layout, std::string local_owner) {
  RETURN_IF_ERROR(CheckFormat(layout));
  const bool is_new = !Exists(layout.format());
  if (!is_new || ReadCommitMark(layout.commit_mark())) RETURN_IF_ERROR(CheckWhole(layout));
  if (is_new) SyncParents(layout.home);
  rocksdb::Options options = SmallAndStrict();
  // A store that has gone missing must be reported, never replaced by an empty one.
  options.create_if_missing = is_new;
  std::unique_ptr<rocksdb::DB> db;
  RETURN_IF_ERROR(FromRocks(rocksdb::DB::Open(options, layout.store().native(), &db)));
  std::unique_ptr<Store> store(new Store(layout, std::move(db)));
  RETURN_IF_ERROR(store->LoadOrMakeIdentity(std::move(local_owner)));
  const absl::Status format = store->Get(keys::kFormat).status();
  if (!absl::IsNotFound(format)) RETURN_IF_ERROR(format);
  // Before a migration, so that no earlier release opens one that is half done.
  if (is_new || !format.ok()) {
    RETURN_IF_ERROR(ReplaceFile(layout.format(), absl::StrCat(kFormatVersion, "\n")));
  }
  if (!format.ok()) RETURN_IF_ERROR(store->Migrate());
  RETURN_IF_ERROR(store->CheckEnvironments());
  return store;
}

Store::Store(const Layout& layout, std::unique_ptr<rocksdb::DB> db)
    : folder_(layout.store()),
      mark_(layout.commit_mark()),
      environments_(layout.environments()),
      db_(std::move(db)) {}

Store::~Store() = default;

absl::Status Store::LoadOrMakeIdentity(std::string local_owner) {
  const absl::StatusOr<std::string> stored = Get(keys::kIdentity);
  if (!absl::IsNotFound(stored.status())) {
    RETURN_IF_ERROR(stored.status());
    ASSIGN_OR_RETURN(identity_, Parse<store::v1::Identity>(*stored));
    return absl::OkStatus();
  }
  identity_.set_secret(RandomToken());
  identity_.set_local_owner(std::move(local_owner));
  Batch batch;
  batch.changes_.emplace_back(keys::kIdentity, identity_.SerializeAsString());
  batch.changes_.emplace_back(keys::kFormat, absl::StrCat(kFormatVersion));
  return Commit(batch);
}

absl::Status Store::Commit(const Batch& batch) {
  rocksdb::WriteBatch writes;
  for (const auto& [key, value] : batch.changes_) {
    RETURN_IF_ERROR(FromRocks(value ? writes.Put(key, *value) : writes.Delete(key)));
  }
  rocksdb::WriteOptions synced;
  synced.sync = true;
  const auto write = [&]() -> absl::Status {
    ASSIGN_OR_RETURN(const auto db, Db());
    RETURN_IF_ERROR(FromRocks(db->Write(synced, &writes)));
    mark_.Note(ProgressOf(*db));
    return absl::OkStatus();
  };
  if (write().ok()) return absl::OkStatus();
  RETURN_IF_ERROR(Recover());
  return write();
}

absl::StatusOr<std::shared_ptr<rocksdb::DB>> Store::Db() const {
  const absl::MutexLock lock(mutex_);
  if (db_ == nullptr) return absl::UnavailableError("the store is closed after a failure");
  return db_;
}

absl::Status Store::Recover() {
  const absl::MutexLock lock(mutex_);
  if (db_.use_count() > 1) return absl::UnavailableError("the store is about to be reopened");
  // Not Resume(), which can wait for ever on its own flush if the disk fills again meanwhile.
  db_.reset();
  std::unique_ptr<rocksdb::DB> db;
  const rocksdb::Status opened = rocksdb::DB::Open(SmallAndStrict(), folder_.native(), &db);
  if (!opened.ok()) {
    rocksdb::DB::OpenForReadOnly(SmallAndStrict(), folder_.native(), &db).PermitUncheckedError();
  }
  db_ = std::move(db);
  return FromRocks(opened);
}

absl::Status Store::AddJob(JobRecord& record, v1::JobSpec spec) {
  return AddJobs({&record, 1}, std::move(spec), [](size_t, v1::JobSpec&) {}, {});
}

absl::Status Store::AddJobs(std::span<JobRecord> records, v1::JobSpec spec,
                            absl::FunctionRef<void(size_t, v1::JobSpec&)> adapt, Batch batch) {
  ASSIGN_OR_RETURN(const std::string environment, environments_.Take(spec));
  for (size_t index = 0; JobRecord& record : records) {
    const JobId id{record.id()};
    v1::JobSpec own = spec;
    adapt(index++, own);
    PutSpec(record, own, environment, batch);
    batch.UpdateJob(record);
    batch.changes_.emplace_back(keys::Of(keys::kLiveJobs, id), ToString(id));
    if (!record.idempotency_key().empty()) {
      batch.changes_.emplace_back(keys::Idempotency(record.job().owner(), record.idempotency_key()),
                                  ToString(id));
    }
    if (own.has_run()) {
      batch.changes_.emplace_back(keys::Of(keys::RunsOf(own.run().group()), id),
                                  absl::StrCat(ToString(id), " ", own.run().point()));
    }
  }
  batch.changes_.emplace_back(keys::kLastJob, absl::StrCat(records.back().id()));
  // A commit that failed may yet be on disk, so its environment stays until the next start.
  return Commit(batch);
}

void Store::PutSpec(JobRecord& record, const v1::JobSpec& spec, const std::string& environment,
                    Batch& batch) {
  const JobId id{record.id()};
  record.set_environment(environment);
  batch.changes_.emplace_back(keys::Of(keys::kSpecs, id), spec.SerializeAsString());
  if (!environment.empty())
    batch.changes_.emplace_back(keys::Of(keys::UsersOf(environment), id), "");
}

void Store::DropEnvironment(const JobRecord& record) {
  if (record.environment().empty()) return;
  const std::string prefix = keys::UsersOf(record.environment());
  const absl::StatusOr<std::string> user = FirstKey(prefix, prefix);
  absl::Status status = user.status();
  if (user.ok() && user->empty()) status = environments_.Remove(record.environment());
  // The next start tries again.
  if (!status.ok()) LOG(WARNING) << "cannot erase a job's variables: " << status.message();
}

absl::Status Store::CheckEnvironments() {
  ASSIGN_OR_RETURN(const std::vector<std::string> files, environments_.List());
  std::set<std::string> unused(files.begin(), files.end());
  for (std::string start(keys::kEnvironments);;) {
    ASSIGN_OR_RETURN(const std::string key, FirstKey(keys::kEnvironments, start));
    if (key.empty()) break;
    const std::string name = Path(key).parent_path().filename();
    if (unused.erase(name) == 0) {
      return absl::DataLossError(absl::StrCat("the store is damaged: it lacks environments/", name,
                                              "; restore the state folder from a backup"));
    }
    start = keys::Of(keys::UsersOf(name), JobId{std::numeric_limits<int64_t>::max()});
  }
  for (const std::string& name : unused) RETURN_IF_ERROR(environments_.Remove(name));
  return absl::OkStatus();
}

absl::Status Store::EraseOldValues() {
  ASSIGN_OR_RETURN(const auto db, Db());
  RETURN_IF_ERROR(FromRocks(db->Flush({})));  // Retires the write-ahead log.
  rocksdb::CompactRangeOptions options;
  options.bottommost_level_compaction = rocksdb::BottommostLevelCompaction::kForce;
  return FromRocks(db->CompactRange(options, nullptr, nullptr));
}

absl::StatusOr<std::string> Store::FirstKey(std::string_view prefix, std::string_view start) const {
  ASSIGN_OR_RETURN(const auto db, Db());
  const Range range(prefix);
  const std::unique_ptr<rocksdb::Iterator> at(db->NewIterator(range.options));
  at->Seek(start);
  RETURN_IF_ERROR(FromRocks(at->status()));
  return at->Valid() ? at->key().ToString() : "";
}

absl::StatusOr<std::string> Store::Get(const std::string& key) const {
  std::string value;
  ASSIGN_OR_RETURN(const auto db, Db());
  RETURN_IF_ERROR(FromRocks(db->Get({}, key, &value)));
  return value;
}

absl::StatusOr<JobRecord> Store::GetJob(JobId id) const {
  const absl::StatusOr<std::string> bytes = Get(keys::Of(keys::kJobs, id));
  if (absl::IsNotFound(bytes.status())) return NoSuchJob(ToString(id));
  return bytes.ok() ? Parse<JobRecord>(*bytes) : bytes.status();
}

absl::StatusOr<v1::JobSpec> Store::GetSpec(JobId id) const {
  const absl::StatusOr<std::string> bytes = Get(keys::Of(keys::kSpecs, id));
  if (absl::IsNotFound(bytes.status())) return NoSuchJob(ToString(id));
  RETURN_IF_ERROR(bytes.status());
  ASSIGN_OR_RETURN(v1::JobSpec spec, Parse<v1::JobSpec>(*bytes));
  ASSIGN_OR_RETURN(const JobRecord record, GetJob(id));
  RETURN_IF_ERROR(environments_.Read(record.environment(), spec));
  return spec;
}

absl::StatusOr<JobId> Store::FindByIdempotencyKey(std::string_view owner,
                                                  std::string_view key) const {
  ASSIGN_OR_RETURN(const std::string id, Get(keys::Idempotency(owner, key)));
  return ParseJobId(id);
}

absl::StatusOr<JobId> Store::LastJobId() const {
  const absl::StatusOr<std::string> id = Get(keys::kLastJob);
  if (absl::IsNotFound(id.status())) return JobId{0};
  return id.ok() ? ParseJobId(*id) : id.status();
}

absl::Status Store::VisitValues(std::string_view prefix,
                                absl::FunctionRef<absl::Status(std::string_view)> visit) const {
  ASSIGN_OR_RETURN(const auto db, Db());
  const std::unique_ptr<rocksdb::Iterator> at(db->NewIterator({}));
  for (at->Seek(prefix); at->Valid() && at->key().starts_with(prefix); at->Next()) {
    RETURN_IF_ERROR(visit(at->value().ToStringView()));
  }
  return FromRocks(at->status());
}

absl::StatusOr<std::vector<JobRecord>> Store::LiveJobs() const { return JobsIn(keys::kLiveJobs); }

absl::StatusOr<std::vector<JobRecord>> Store::UnnotifiedJobs() const {
  return JobsIn(keys::kUnnotified);
}

absl::StatusOr<std::vector<JobRecord>> Store::JobsIn(std::string_view index) const {
  std::vector<JobRecord> records;
  RETURN_IF_ERROR(VisitValues(index, [&](std::string_view value) -> absl::Status {
    ASSIGN_OR_RETURN(const JobId id, ParseJobId(value));
    ASSIGN_OR_RETURN(records.emplace_back(), GetJob(id));
    return absl::OkStatus();
  }));
  return records;
}

absl::StatusOr<std::vector<store::v1::Profile>> Store::Profiles() const {
  std::vector<store::v1::Profile> profiles;
  RETURN_IF_ERROR(VisitValues(keys::kProfiles, [&](std::string_view value) -> absl::Status {
    ASSIGN_OR_RETURN(profiles.emplace_back(), Parse<store::v1::Profile>(value));
    return absl::OkStatus();
  }));
  return profiles;
}

absl::StatusOr<std::vector<store::v1::UserRecord>> Store::Users() const {
  std::vector<store::v1::UserRecord> users;
  RETURN_IF_ERROR(VisitValues(keys::kUsers, [&](std::string_view value) -> absl::Status {
    ASSIGN_OR_RETURN(users.emplace_back(), Parse<store::v1::UserRecord>(value));
    return absl::OkStatus();
  }));
  return users;
}

absl::StatusOr<std::vector<JobId>> Store::EndedJobs(std::optional<std::string_view> owner,
                                                    v1::JobState state, JobId newest,
                                                    size_t limit) const {
  ASSIGN_OR_RETURN(const auto db, Db());
  const Range range(keys::Ended(owner, state));
  const std::unique_ptr<rocksdb::Iterator> at(db->NewIterator(range.options));
  std::vector<JobId> ids;
  for (at->SeekForPrev(keys::Of(range.first, newest)); at->Valid() && ids.size() < limit;
       at->Prev()) {
    ASSIGN_OR_RETURN(ids.emplace_back(), ParseJobId(at->value().ToStringView()));
  }
  RETURN_IF_ERROR(FromRocks(at->status()));
  return ids;
}

absl::StatusOr<bool> Store::HasSiblings(const JobRecord& record) const {
  ASSIGN_OR_RETURN(const auto db, Db());
  const Range range(keys::RunsOf(record.job().spec().run().group()));
  const std::unique_ptr<rocksdb::Iterator> at(db->NewIterator(range.options));
  // Runs are removed from the newest down, so this side has no removed keys to step over.
  at->SeekForPrev(keys::Of(range.first, JobId{record.id() - 1}));
  if (!at->Valid() && at->status().ok()) at->Seek(keys::Of(range.first, JobId{record.id() + 1}));
  RETURN_IF_ERROR(FromRocks(at->status()));
  return at->Valid();
}

absl::Status Store::VisitJobs(std::optional<JobId> newest,
                              absl::FunctionRef<bool(JobRecord)> visit) const {
  rocksdb::ReadOptions scan;
  scan.fill_cache = false;
  ASSIGN_OR_RETURN(const auto db, Db());
  const std::unique_ptr<rocksdb::Iterator> at(db->NewIterator(scan));
  at->SeekForPrev(
      keys::Of(keys::kJobs, newest.value_or(JobId{std::numeric_limits<int64_t>::max()})));
  for (; at->Valid() && at->key().starts_with(keys::kJobs); at->Prev()) {
    ASSIGN_OR_RETURN(JobRecord record, Parse<JobRecord>(at->value().ToStringView()));
    if (!visit(std::move(record))) break;
  }
  return FromRocks(at->status());
}

}  // namespace trainshed::server
