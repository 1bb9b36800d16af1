#include "server/executor/local/executor.h"

#include <fcntl.h>
#include <poll.h>
#include <sys/stat.h>
#include <unistd.h>

#include <functional>
#include <map>
#include <optional>
#include <thread>

#include "absl/log/log.h"
#include "absl/strings/escaping.h"
#include "absl/strings/str_cat.h"
#include "absl/synchronization/mutex.h"
#include "base/digest.h"
#include "base/doorbell.h"
#include "base/home.h"
#include "base/process.h"
#include "base/spawn.h"
#include "base/spool_layout.h"
#include "base/status_macros.h"
#include "base/text.h"
#include "server/executor/local/cgroup_root.h"
#include "server/executor/local/worker_process.h"
#include "server/users/ownership.h"
#include "trainshed/v1/worker_service.pb.h"

namespace trainshed::server {
namespace {

constexpr int kRandomMarkerBits = 40;
// Workers sent to deliver what a dead one left.
constexpr int kMaxReplacements = 3;
// Loading the next worker waits this long, so as not to slow the job that has just been started.
constexpr absl::Duration kSpareDelay = absl::Milliseconds(10);
// It does not wait when jobs start this close together, since the next one would.
constexpr absl::Duration kRush = absl::Milliseconds(50);
constexpr absl::Duration kStallRetry = absl::Milliseconds(500);

uint64_t LeadingBits(const std::string& hex, int bits) {
  return std::stoull(hex.substr(0, 16), nullptr, 16) >> (64 - bits);
}

absl::Status CheckPath(std::string_view what, const Path& path, bool must_be_folder) {
  struct stat info{};
  const bool found = stat(path.c_str(), &info) == 0;
  if (found && (!must_be_folder || S_ISDIR(info.st_mode))) return absl::OkStatus();
  const absl::Status error = absl::ErrnoToStatus(
      found ? ENOTDIR : errno, absl::StrCat("cannot use ", what, " ", Printable(path.native())));
  return absl::FailedPreconditionError(error.message());
}

class LocalExecutor final : public Executor {
 public:
  explicit LocalExecutor(LocalExecutorOptions options)
      : options_(std::move(options)), factory_(options_.worker_program) {}
  ~LocalExecutor() override { Close(); }

  void Open(Listener* listener) override {
    listener_ = listener;
    thread_ = std::thread([this] { Run(); });
  }

  void Close() override {
    if (!thread_.joinable()) return;
    Post([this] { closing_ = true; });
    thread_.join();
    DropSpare();
  }

  absl::Status Check(const std::string& owner, const v1::JobSpec& spec) const override {
    if (!spec.image().empty()) {
      return absl::FailedPreconditionError(
          "this server runs jobs on its own host, so they cannot have an --image");
    }
    ASSIGN_OR_RETURN(const Accounts::Place place, options_.accounts->PlaceOf(owner));
    const AccountRights rights(place.account);
    if (spec.has_workdir()) RETURN_IF_ERROR(CheckPath("the working folder", spec.workdir(), true));
    if (spec.python().starts_with('/'))
      RETURN_IF_ERROR(CheckPath("the Python", spec.python(), false));
    for (const v1::Mount& mount : spec.mounts()) {
      if (!mount.job().empty()) continue;
      RETURN_IF_ERROR(CheckPath("the mount's source", mount.server_path(), false));
    }
    return absl::OkStatus();
  }

  void Start(WorkerId id, const v1::Job& job, const std::string& /*node*/,
             std::string credential) override {
    Post([this, id, owner = job.owner(), credential = std::move(credential)] {
      Tracked& tracked = workers_[id];
      tracked.owner = owner;
      tracked.credential = credential;
      tracked.starts_again = tracked.released;
    });
  }

  bool StartsPromptly() const override { return true; }
  void Complete(v1::ClaimAttemptResponse& /*response*/) const override {}

  void Stop(WorkerId id) override {
    Post([this, id] {
      if (const auto found = workers_.find(id); found != workers_.end()) {
        found->second.killing = true;
        found->second.due = absl::InfinitePast();
      }
    });
  }

  void Release(WorkerId id) override {
    Post([this, id] {
      Tracked& tracked = workers_[id];
      tracked.killing = tracked.released = true;
      tracked.starts_again = false;
      tracked.due = absl::InfinitePast();
    });
  }

  absl::Status StartNotifier(const std::string& owner,
                             const v1::Notification& notification) override {
    ASSIGN_OR_RETURN(const Accounts::Place place, options_.accounts->PlaceOf(owner));
    v1::Assignment assignment;
    assignment.set_cache(options_.layout.cache(owner).native());
    *assignment.mutable_notification() = notification;
    if (place.account) RETURN_IF_ERROR(AssignAccount(*place.account, assignment));
    ASSIGN_OR_RETURN(const Fd nowhere, OpenFile("/dev/null", O_WRONLY));
    // In a variable, since every user of the machine can read a command's arguments.
    std::vector<std::string> variables = {absl::StrCat(
        spool::kNotifyVariable, "=", absl::Base64Escape(assignment.SerializeAsString()))};
    for (const char* name : {"ASAN_OPTIONS", "UBSAN_OPTIONS"}) {
      if (const char* value = std::getenv(name))
        variables.push_back(absl::StrCat(name, "=", value));
    }
    // It takes on the account by itself, which need not be able to read its libraries.
    return SpawnAs({options_.worker_program, spool::kNotifyFlag}, std::move(variables),
                   nowhere.get(), std::nullopt)
        .status();
  }

  void ReleaseNotifier(const std::string& /*job*/) override {}

  absl::StatusOr<std::vector<WorkerId>> List() const override {
    ASSIGN_OR_RETURN(const std::vector<std::string> names, ListFolder(options_.layout.spools()));
    std::vector<WorkerId> workers;
    for (const std::string& name : names) {
      if (const std::optional<WorkerId> id = ParseWorkerId(name)) workers.push_back(*id);
    }
    return workers;
  }

  std::map<pid_t, WorkerId> Locate(const std::vector<pid_t>& processes) const override {
    std::map<pid_t, WorkerId> located;
    if (processes.empty()) return located;
    std::map<uint64_t, WorkerId> by_marker;
    for (const WorkerId id : List().value_or(std::vector<WorkerId>())) {
      if (const std::optional<uint64_t> marker = MarkerOf(SpoolOf(id))) by_marker[*marker] = id;
    }
    for (const pid_t process : processes) {
      const auto found = by_marker.find(ReadMarker(process).value_or(0));
      if (found != by_marker.end()) located[process] = found->second;
    }
    return located;
  }

  std::vector<v1::Protection> Protections() const override {
    const bool confined = !options_.cgroup.empty();
    const bool tells_kinds = FindNumber(ReadProcFile(getpid(), "status"), "RssAnon").has_value();
    return {
        Protect("watchdog", true,
                tells_kinds ? "samples the anonymous and shared memory of each job's whole process "
                              "tree, every 1 to 100 ms"
                            : "samples all the resident memory of each job's processes, every 1 to "
                              "100 ms; this kernel does not tell its kinds apart, so mapped files "
                              "count, and pages that forks share count for each"),
        Protect("cgroup", confined,
                confined ? absl::StrCat("the kernel also enforces budgets, below ",
                                        Printable(options_.cgroup.native()))
                         : "no cgroup v2 subtree is delegated, so a very fast allocation can "
                           "briefly pass its budget; see --cgroup"),
        Protect("cleanup", true,
                "each job's processes die with it, daemons included, even if its worker is "
                "killed"),
        Protect("accounts", options_.accounts->separate(), options_.accounts->Describe())};
  }

 private:
  // A worker that has been started, and not yet cleared away.
  struct Tracked {
    std::string owner;
    std::string credential;
    std::optional<WorkerProcess> process;
    int replacements = 0;
    bool killing = false;
    bool stalled = false;
    bool gone = false;
    bool released = false;
    // It only prepared its attempt, whose next worker has the same name and waits for its folder.
    bool starts_again = false;
    // When to look at it again, if its worker does not hang up first.
    absl::Time due = absl::InfinitePast();
    absl::Duration kill_interval = absl::Milliseconds(2);
  };

  void Post(std::function<void()> task) {
    {
      const absl::MutexLock lock(mutex_);
      tasks_.push_back(std::move(task));
    }
    doorbell_.Ring();
  }

  std::vector<std::function<void()>> TakeTasks() {
    const absl::MutexLock lock(mutex_);
    return std::exchange(tasks_, {});
  }

  void Run() {
    while (!closing_) {
      Wait();
      for (const auto& task : TakeTasks()) task();
      std::erase_if(workers_, [this](auto& pair) {
        return pair.second.due <= MonotonicNow() && !Advance(pair.first, pair.second);
      });
      if (spare_due_ <= MonotonicNow()) {
        // Failing here loses nothing: the next start tries again, and reports why.
        EnsureSpare().IgnoreError();
        spare_due_ = absl::InfiniteFuture();
      }
    }
  }

  void Wait() {
    std::vector<pollfd> watched;
    absl::Time due = spare_due_;
    for (const auto& [id, tracked] : workers_) {
      watched.push_back({.fd = tracked.process ? tracked.process->descriptor() : -1});
      due = std::min(due, tracked.due);
    }
    doorbell_.Wait(due - MonotonicNow(), absl::MakeSpan(watched));
    for (auto polled = watched.begin(); auto& [id, tracked] : workers_) {
      if ((polled++)->revents != 0) tracked.due = absl::InfinitePast();
    }
  }

  // Takes the worker one step on, from whatever its folder shows. False once nothing is left of
  // it.
  bool Advance(WorkerId id, Tracked& tracked) {
    tracked.due = absl::InfiniteFuture();
    const Path spool = SpoolOf(id);
    if (!tracked.gone) {
      if (Exists(spool)) {
        Tend(id, tracked);
      } else if (tracked.killing) {
        ReportGone(id, tracked, "it was stopped before it could start");
      } else {
        Launch(id, tracked);
      }
    }
    if (!tracked.gone || !tracked.released) return true;
    if (const absl::Status removed = RemoveTree(spool); !removed.ok()) LOG(WARNING) << removed;
    if (!tracked.starts_again) return false;
    tracked = {.owner = tracked.owner, .credential = tracked.credential};
    return true;
  }

  void Launch(WorkerId id, Tracked& tracked) {
    const absl::Status status = HandToSpare(id, tracked);
    const bool stalled = absl::IsResourceExhausted(status) || absl::IsUnavailable(status);
    if (stalled || tracked.stalled) {
      listener_->OnStalled(id, stalled ? absl::StrCat("waiting to start: ", status.message()) : "");
    }
    tracked.stalled = stalled;
    if (stalled) {
      tracked.due = MonotonicNow() + kStallRetry;
    } else if (!status.ok()) {
      ReportGone(id, tracked, status.message());
    }
  }

  absl::Status HandToSpare(WorkerId id, Tracked& tracked) {
    // Otherwise the scraps that each failed job leaves would start the next, and fail the whole
    // queue.
    RETURN_IF_ERROR(options_.reserve->CheckRoom(0));
    RETURN_IF_ERROR(EnsureSpare());
    v1::Assignment assignment;
    assignment.set_server_socket(ServerSocket(options_.layout.home).native());
    assignment.set_credential(tracked.credential);
    assignment.set_job_dir(options_.layout.job(id.attempt.job).native());
    assignment.set_cgroup(CgroupOf(id).native());
    ASSIGN_OR_RETURN(const Accounts::Place place, options_.accounts->PlaceOf(tracked.owner));
    assignment.set_home(place.home.native());
    assignment.set_cache(options_.layout.cache(tracked.owner).native());
    ASSIGN_OR_RETURN(*assignment.mutable_shared_writes(),
                     MakeSharedWrites(tracked.owner, place.account));
    if (place.account) {
      // No path leads the account to the spool, so only its worker can write there.
      RETURN_IF_ERROR(Accounts::MakeFolderFor(*place.account, SpareSpool()));
      RETURN_IF_ERROR(AssignAccount(*place.account, assignment));
    }
    RETURN_IF_ERROR(
        WriteFile(SpareSpool() / spool::kAssignmentFile, assignment.SerializeAsString()));
    // The one step that makes the attempt exist, so a crash leaves it whole or not at all.
    if (rename(SpareSpool().c_str(), SpoolOf(id).c_str()) != 0)
      return ErrnoError("make", SpoolOf(id));
    tracked.process = std::exchange(spare_, std::nullopt);
    tracked.process.value().Go();
    const absl::Time now = MonotonicNow();
    const bool rush = now - std::exchange(last_start_, now) < kRush;
    spare_due_ = rush ? now : now + kSpareDelay;
    return absl::OkStatus();
  }

  absl::StatusOr<std::string> MakeSharedWrites(const std::string& owner,
                                               const std::optional<Account>& account) const {
    const Path folder = options_.layout.shared_writes();
    const Path path = folder / absl::BytesToHexString(owner);
    RETURN_IF_ERROR(MakeFolders(folder));
    ASSIGN_OR_RETURN(const Fd file, OpenFile(path, O_WRONLY | O_CREAT));
    if (account &&
        (chmod(folder.c_str(), 0711) != 0 || fchown(file.get(), account->uid, account->gid) != 0)) {
      return ErrnoError("hand over", path);
    }
    return path.native();
  }

  absl::Status AssignAccount(const Account& account, v1::Assignment& assignment) const {
    for (const Path& folder :
         {Path(assignment.job_dir()), Path(assignment.home()), Path(assignment.cache())}) {
      if (!folder.empty()) RETURN_IF_ERROR(Accounts::MakeFolderFor(account, folder));
    }
    assignment.set_server_socket(options_.layout.worker_socket().native());
    v1::Account& proto = *assignment.mutable_account();
    proto.set_name(account.name);
    proto.set_uid(account.uid);
    proto.set_gid(account.gid);
    proto.mutable_groups()->Assign(account.groups.begin(), account.groups.end());
    return absl::OkStatus();
  }

  void Tend(WorkerId id, Tracked& tracked) {
    const Path spool = SpoolOf(id);
    if (!tracked.process) {
      absl::StatusOr<WorkerProcess> adopted = WorkerProcess::Adopt(spool);
      // Failing to look is no proof that the worker is gone.
      if (!adopted.ok() && !absl::IsNotFound(adopted.status())) return LookAgainSoon(tracked);
      if (adopted.ok()) tracked.process = *std::move(adopted);
    }
    if (tracked.process && tracked.process->Alive()) {
      if (!tracked.killing) return;
      KillMarkedProcesses(spool);
      return LookAgainSoon(tracked);
    }
    tracked.process.reset();
    const bool finished = !Exists(spool / spool::kAssignmentFile);
    const bool tree_gone = finished || KillMarkedProcesses(spool) == 0;
    const bool cgroup_gone = options_.cgroup.empty() || RemoveCgroup(CgroupOf(id));
    if (!tree_gone || !cgroup_gone) return LookAgainSoon(tracked);
    if (finished || tracked.released || tracked.replacements == kMaxReplacements) {
      return ReportGone(id, tracked, "it exited without reporting a result");
    }
    Replace(id, tracked);
  }

  void Replace(WorkerId id, Tracked& tracked) {
    LOG(WARNING) << "the worker of attempt " << ToString(id) << " is gone; sending another";
    ++tracked.replacements;
    tracked.killing = false;
    if (const absl::Status moved = Reassign(SpoolOf(id), tracked.owner); !moved.ok()) {
      return ReportGone(id, tracked, moved.message());
    }
    absl::StatusOr<WorkerProcess> worker = WorkerProcess::Spawn(factory_, SpoolOf(id));
    if (!worker.ok()) return ReportGone(id, tracked, worker.status().message());
    worker->Go();
    tracked.process = *std::move(worker);
  }

  // An assignment from a server that did not keep users apart names no account, so its next worker
  // would stay root.
  absl::Status Reassign(const Path& spool, const std::string& owner) const {
    if (!options_.accounts->separate()) return absl::OkStatus();
    ASSIGN_OR_RETURN(const std::string bytes, ReadFile(spool / spool::kAssignmentFile));
    v1::Assignment assignment;
    if (!assignment.ParseFromString(bytes)) return absl::DataLossError("its assignment is damaged");
    const absl::StatusOr<Accounts::Place> place = options_.accounts->PlaceOf(owner);
    if (!place.ok()) return assignment.has_account() ? absl::OkStatus() : place.status();
    const std::optional<Account>& account = place->account;
    if (!account) return absl::OkStatus();
    RETURN_IF_ERROR(HandOverTree(spool, *account));
    if (assignment.account().uid() == account->uid) return absl::OkStatus();
    ASSIGN_OR_RETURN(*assignment.mutable_shared_writes(), MakeSharedWrites(owner, account));
    assignment.set_home(place->home.native());
    assignment.set_cache(options_.layout.cache(owner).native());
    RETURN_IF_ERROR(AssignAccount(*account, assignment));
    return ReplaceFile(spool / spool::kAssignmentFile, assignment.SerializeAsString());
  }

  static void LookAgainSoon(Tracked& tracked) {
    tracked.due = MonotonicNow() + tracked.kill_interval;
    tracked.kill_interval = std::min(tracked.kill_interval * 1.5, absl::Seconds(1));
  }

  void ReportGone(WorkerId id, Tracked& tracked, std::string_view detail) {
    tracked.gone = true;
    if (!tracked.released) listener_->OnEnded(id, WorkerLostResult(detail));
  }

  absl::Status EnsureSpare() {
    if (spare_ && spare_->Alive()) return absl::OkStatus();
    DropSpare();
    RETURN_IF_ERROR(WorkerProcess::MakeSpool(SpareSpool(), options_.markers.NewMarker()));
    ASSIGN_OR_RETURN(spare_, WorkerProcess::Spawn(factory_, SpareSpool()));
    return absl::OkStatus();
  }

  void DropSpare() {
    spare_.reset();
    RemoveTree(SpareSpool()).IgnoreError();
  }

  Path SpareSpool() const { return options_.layout.spools() / "spare"; }
  Path SpoolOf(WorkerId id) const { return options_.layout.spools() / ToString(id); }
  Path CgroupOf(WorkerId id) const {
    return options_.cgroup.empty() ? Path() : options_.cgroup / ("job-" + ToString(id));
  }

  const LocalExecutorOptions options_;
  Doorbell doorbell_;
  absl::Mutex mutex_;
  std::vector<std::function<void()>> tasks_ ABSL_GUARDED_BY(mutex_);

  // Only the executor's thread touches these while it runs.
  Listener* listener_ = nullptr;
  WorkerFactory factory_;
  std::map<WorkerId, Tracked> workers_;
  std::optional<WorkerProcess> spare_;
  absl::Time spare_due_ = absl::InfinitePast();
  absl::Time last_start_ = absl::InfinitePast();
  bool closing_ = false;

  std::thread thread_;
};

}  // namespace

// 62 bits in all, with the top one set, so that no limit that a person chose is ever a marker.
MarkerFamily::MarkerFamily(std::string_view seed)
    : prefix_(1U << 21 | LeadingBits(Digest(absl::StrCat("marker:", seed)), 21)) {}

uint64_t MarkerFamily::NewMarker() const {
  return prefix_ << kRandomMarkerBits | LeadingBits(RandomToken(), kRandomMarkerBits);
}

bool MarkerFamily::Includes(pid_t process) const {
  return ReadMarker(process).value_or(0) >> kRandomMarkerBits == prefix_;
}

absl::StatusOr<std::unique_ptr<Executor>> MakeLocalExecutor(LocalExecutorOptions options) {
  RETURN_IF_ERROR(MakeFolders(options.layout.spools()));
  return std::make_unique<LocalExecutor>(std::move(options));
}

}  // namespace trainshed::server
