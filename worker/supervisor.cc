#include "worker/supervisor.h"

#include <unistd.h>

#include <atomic>
#include <cstdlib>
#include <future>

#include "absl/log/log.h"
#include "absl/strings/str_cat.h"
#include "base/pod_layout.h"
#include "base/process.h"
#include "base/rpc/results.h"
#include "base/rpc/time.h"
#include "base/spool_layout.h"
#include "base/status_macros.h"
#include "worker/assignment.h"
#include "worker/deliver.h"
#include "worker/gang/barrier.h"
#include "worker/link/channel_bridge.h"
#include "worker/link/log_shipper.h"
#include "worker/run.h"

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

v1::AttemptResult PrepareAndRun(const AttemptContext& context) {
  absl::StatusOr<Prepared> prepared = Prepare(context);
  if (!prepared.ok()) return NeverStarted(prepared.status());
  return prepared->ending ? *prepared->ending : RunCommand(context, *std::move(prepared));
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
    v1::ClaimAttemptRequest claim;
    claim.set_claimant(Claimant());
    if (assignment_.has_start_time()) *claim.mutable_start_time() = assignment_.start_time();
    // From here on, a link that the job plants leads only where the job could go itself.
    account_ = AccountOf(assignment_);
    if (account_) RETURN_IF_ERROR(ActAs(*account_));
    ASSIGN_OR_RETURN(claim_response_, link_->Claim(claim));
    workspace_ = LocateWorkspace(assignment_.job_dir(), claim_response_.spec());
    workspace_.home = assignment_.home();
    workspace_.shared_writes = assignment_.shared_writes();
    workspace_.cache = {assignment_.cache()};
    if (claim_response_.placed_elsewhere()) RETURN_IF_ERROR(SettleInPod());
    ASSIGN_OR_RETURN(log_, LogSpool::Open(spool_ / kLogFile, claim_response_.log_bytes()));
    bridge_ = std::make_unique<ChannelBridge>(link_.get(), workspace_.folders.channel(), &door_);
    const bool mine = claim_response_.granted() && !Exists(spool_ / kLaunchedFile) &&
                      !Exists(spool_ / kResultFile);
    v1::AttendRequest first_usage;
    first_usage.set_phase(mine ? v1::PHASE_PREPARING : v1::PHASE_DELIVERING);
    control_ = std::make_unique<ControlChannel>(link_.get(), claim_response_.orders(), first_usage,
                                                [this](const v1::AttendResponse& orders) {
                                                  bridge_->Answer(orders);
                                                  return door_.AnswerAboutFiles(orders);
                                                });
    std::future<absl::Status> shipping =
        std::async(std::launch::async, [this] { return ShipLog(*log_, *link_); });

    AttemptFiles files(&claim_response_, &workspace_, log_.get());
    const AttemptContext context = ContextWith(files);
    const std::optional<v1::AttemptResult> saved =
        mine ? std::nullopt : ReadSavedResult(spool_ / kResultFile);
    v1::AttemptResult result =
        saved ? *saved
        : mine
            ? PrepareAndRun(context)
            : WorkerLostResult(
                  "it was killed or the machine restarted, and the job's processes went with it");
    Chore chore = Chore::AfterCommand(control_.get(), UsageWhileDelivering(result),
                                      FromProto(claim_response_.spec().stop_grace()));
    if (claim_response_.workers() > 1) result = ShareEnding(context, std::move(result));
    if (!saved) {
      if (claim_response_.rank() == 0) files.Settle(result, chore);
      // If it cannot be saved, this process stays until it has been delivered.
      saved_ = SaveResult(spool_ / kResultFile, result);
    }
    log_->Close();
    bridge_->Drain();
    RETURN_IF_ERROR(shipping.get());
    return Deliver(context, std::move(result), chore);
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
    if (claim_response_.rank() > 0) claim_response_.mutable_spec()->clear_piped_input();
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

  AttemptContext ContextWith(AttemptFiles& files) {
    return {.claim_response = &claim_response_,
            .workspace = &workspace_,
            .files = &files,
            .cgroup = assignment_.cgroup(),
            .account = account_,
            .link = link_.get(),
            .control = control_.get(),
            .spool = log_.get(),
            .door = &door_,
            .warden = warden_.get(),
            .before_launch = [this] { return WriteFile(spool_ / kLaunchedFile, ""); }};
  }

  const Path spool_;
  const Fd& warden_;
  v1::Assignment assignment_;
  std::optional<Account> account_;
  std::unique_ptr<ServerLink> link_;
  v1::ClaimAttemptResponse claim_response_;
  Workspace workspace_;
  JobDoor door_{&workspace_};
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
