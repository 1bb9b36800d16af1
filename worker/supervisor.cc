#include "worker/supervisor.h"

#include <unistd.h>

#include <atomic>
#include <cstdlib>
#include <future>

#include "absl/log/log.h"
#include "absl/strings/str_cat.h"
#include "base/pod_layout.h"
#include "base/process.h"
#include "base/rpc/time.h"
#include "base/spool_layout.h"
#include "base/status_macros.h"
#include "worker/attempt.h"
#include "worker/files/results.h"
#include "worker/link/channel_bridge.h"
#include "worker/link/log_shipper.h"

namespace trainshed::worker {
namespace {

// The worker's own files in the spool folder. Every later release must be able to deliver them.
constexpr char kLogFile[] = "log";
// Made before the command starts.
constexpr char kLaunchedFile[] = "launched";
// A trainshed.v1.AttemptResult.
constexpr char kResultFile[] = "result";

// With all on disk, a finished worker waits no longer for a server. The next sends one to deliver.
constexpr absl::Duration kWaitToDeliver = absl::Seconds(2);
constexpr int kDeliveryTries = 3;
// After that, results that the disk has no room for are fetched from the job's folder instead.
constexpr absl::Duration kWaitForRoom = absl::Minutes(1);

std::optional<Account> AccountOf(const v1::Assignment& assignment) {
  if (!assignment.has_account()) return std::nullopt;
  const v1::Account& account = assignment.account();
  return Account{account.name(),
                 account.uid(),
                 account.gid(),
                 {account.groups().begin(), account.groups().end()}};
}

v1::AttendRequest NothingInUse(const v1::AttemptResult& result) {
  v1::AttendRequest usage;
  usage.set_peak_host_bytes(result.peak_host_bytes());
  for (const Bytes peak : result.peak_gpu_bytes()) usage.add_gpus()->set_peak_bytes(peak);
  *usage.mutable_warnings() = result.warnings();
  return usage;
}

class Supervisor {
 public:
  Supervisor(Path spool, const Fd& warden) : spool_(std::move(spool)), warden_(warden) {}

  absl::Status Run() {
    ASSIGN_OR_RETURN(const std::string bytes, ReadFile(spool_ / spool::kAssignmentFile));
    if (!assignment_.ParseFromString(bytes))
      return absl::DataLossError("the assignment is damaged");
    ASSIGN_OR_RETURN(link_, ServerLink::Open(assignment_, [this](absl::Duration away) {
                       return CheckPatience(away);
                     }));
    const std::string claimant = Claimant();
    // From here on, a link that the job plants leads only where the job could go itself.
    account_ = AccountOf(assignment_);
    if (account_) RETURN_IF_ERROR(ActAs(*account_));
    ASSIGN_OR_RETURN(claim_response_, link_->Claim(claimant));
    workspace_ = LocateWorkspace(assignment_.job_dir(), claim_response_.spec());
    workspace_.home = assignment_.home();
    workspace_.shared_writes = assignment_.shared_writes();
    if (claim_response_.placed_elsewhere()) RETURN_IF_ERROR(SettleInPod());
    ASSIGN_OR_RETURN(log_, LogSpool::Open(spool_ / kLogFile));
    bridge_ = std::make_unique<ChannelBridge>(link_.get(), workspace_.folders.channel());
    control_ = std::make_unique<ControlChannel>(
        link_.get(), claim_response_.orders(), [this](const v1::AttendResponse& orders) {
          bridge_->Answer({orders.channels().begin(), orders.channels().end()});
        });
    std::future<absl::Status> shipping =
        std::async(std::launch::async, [this] { return ShipLog(*log_, *link_); });

    const bool mine = claim_response_.granted() && !Exists(spool_ / kLaunchedFile) &&
                      !Exists(spool_ / kResultFile);
    AttemptFiles files(&claim_response_, &workspace_, log_.get());
    const std::optional<v1::AttemptResult> saved = mine ? std::nullopt : ReadSavedResult();
    v1::AttemptResult result =
        saved ? *saved
        : mine
            ? RunCommand(files)
            : WorkerLostResult(
                  "it was killed or the machine restarted, and the job's processes went with it");
    Chore chore = Chore::AfterCommand(control_.get(), NothingInUse(result),
                                      FromProto(claim_response_.spec().stop_grace()));
    if (!saved) {
      files.Settle(result, chore);
      Save(result);
    }
    log_->Close();
    bridge_->Drain();
    RETURN_IF_ERROR(shipping.get());
    result.set_log_bytes(log_->size());
    return Deliver(std::move(result), chore);
  }

 private:
  // After a reboot the folder may have lost its mark of a launch, so a claim does not outlive a
  // boot.
  std::string Claimant() const {
    return absl::StrCat(BootId(), "/", ReadFile(spool_ / spool::kMarkerFile).value_or(""));
  }

  absl::Status SettleInPod() {
    // It has none of the other pod's files, and a report of its own would pass for the result.
    if (!claim_response_.granted())
      return absl::PermissionDeniedError("another pod has this attempt");
    workspace_.folders.local = pod::kOwnFolder;
    for (int index = 0; index < claim_response_.gpus_size(); ++index) {
      claim_response_.mutable_gpus(index)->set_id(absl::StrCat(index));
    }
    return absl::OkStatus();
  }

  absl::Status CheckPatience(absl::Duration away) const {
    if (!Exists(spool_ / spool::kAssignmentFile)) {
      return absl::PermissionDeniedError("the state folder has been removed");
    }
    // A pod's spool goes with it, so no other worker could deliver.
    if (assignment_.has_server_address()) return absl::OkStatus();
    if (!saved_ || away < kWaitToDeliver || !log_->IsOnDisk()) return absl::OkStatus();
    const RootRights rights;
    for (const Path& path : {spool_ / kLogFile, spool_ / kResultFile,
                             spool_ / spool::kAssignmentFile, spool_, spool_ / ".."}) {
      if (!Sync(path).ok()) return absl::OkStatus();
    }
    return absl::UnavailableError("the server is away, so the next one will collect the result");
  }

  v1::AttemptResult RunCommand(AttemptFiles& files) {
    return RunAttempt({.claim_response = &claim_response_,
                       .workspace = &workspace_,
                       .files = &files,
                       .cgroup = assignment_.cgroup(),
                       .account = account_,
                       .link = link_.get(),
                       .control = control_.get(),
                       .spool = log_.get(),
                       .warden = warden_.get(),
                       .before_launch = [this] { return WriteFile(spool_ / kLaunchedFile, ""); }});
  }

  // On a full disk it is not saved, and this process stays until it has been delivered.
  void Save(const v1::AttemptResult& result) {
    const Path partial = spool_ / absl::StrCat(kResultFile, ".new");
    saved_ = WriteFile(partial, result.SerializeAsString()).ok() &&
             rename(partial.c_str(), (spool_ / kResultFile).c_str()) == 0;
  }

  std::optional<v1::AttemptResult> ReadSavedResult() const {
    v1::AttemptResult result;
    const bool whole = result.ParseFromString(ReadFile(spool_ / kResultFile).value_or("")) &&
                       result.cause() != v1::CAUSE_UNSPECIFIED;
    return whole ? std::optional(std::move(result)) : std::nullopt;
  }

  absl::Status Deliver(v1::AttemptResult result, Chore& chore) const {
    absl::Status status;
    // The server may have dropped a blob or the end of the log since it took them.
    for (int tries = 0; tries < kDeliveryTries; ++tries) {
      if (tries > 0) RETURN_IF_ERROR(ShipLog(*log_, *link_));
      ASSIGN_OR_RETURN(
          *result.mutable_results(),
          SendResults(workspace_, claim_response_.spec(), link_->blobs(),
                      result.cause() == v1::CAUSE_NONE ? kWaitForRoom : absl::ZeroDuration(),
                      chore));
      status = link_->ReportResult(result);
      if (!absl::IsFailedPrecondition(status)) break;
    }
    return status;
  }

  const Path spool_;
  const Fd& warden_;
  v1::Assignment assignment_;
  std::optional<Account> account_;
  std::unique_ptr<ServerLink> link_;
  v1::ClaimAttemptResponse claim_response_;
  Workspace workspace_;
  std::unique_ptr<LogSpool> log_;
  std::unique_ptr<ChannelBridge> bridge_;
  std::unique_ptr<ControlChannel> control_;
  std::atomic<bool> saved_ = false;
};

}  // namespace

void Supervise(const Path& spool, const Fd& warden) {
  WarmUpRpc();
  // A server that exits leaves its spare worker with no input, and nothing to do.
  if (char go = 0; read(STDIN_FILENO, &go, 1) != 1) std::_Exit(EXIT_SUCCESS);
  Supervisor supervisor(spool, warden);
  const absl::Status status = supervisor.Run();
  const bool over = status.ok() || absl::IsPermissionDenied(status);
  if (over) unlink((spool / spool::kAssignmentFile).c_str());
  if (!status.ok()) LOG(WARNING) << "a worker gives up: " << status.message();
  // The next attempt waits for this process to be gone, and closing connections politely takes
  // time.
  std::_Exit(over ? EXIT_SUCCESS : EXIT_FAILURE);
}

}  // namespace trainshed::worker
