#include "worker/gang/barrier.h"

#include <fcntl.h>
#include <poll.h>
#include <sys/file.h>

#include <array>
#include <cstdlib>

#include "absl/functional/function_ref.h"
#include "absl/time/clock.h"
#include "base/pod_layout.h"
#include "base/rpc/time.h"
#include "base/status_macros.h"
#include "worker/gang/launchers.h"
#include "worker/process/collectives.h"

namespace trainshed::worker {
namespace {

// New orders end a wait at once, but a lock must be tried again.
constexpr absl::Duration kPause = absl::Milliseconds(50);

absl::Status WaitUntil(const AttemptContext& context, Chore& chore,
                       absl::FunctionRef<bool()> done) {
  while (!done()) {
    RETURN_IF_ERROR(chore.Step(0));
    std::array<pollfd, 1> warden = {{{.fd = context.warden, .events = POLLIN}}};
    context.control->doorbell().Wait(kPause, absl::MakeSpan(warden));
    if (warden[0].revents != 0) return absl::AbortedError("its pod was told to end");
  }
  return absl::OkStatus();
}

// Some volumes have no locks, and there the server's word must do.
bool TryToLock(const Fd& file, int kind) {
  return flock(file.get(), kind | LOCK_NB) == 0 || errno != EWOULDBLOCK;
}

absl::StatusOr<v1::MeetingPoint> ChooseMeetingPoint(Invocation& invocation) {
  const char* address = std::getenv(pod::kAddressVariable);
  const std::optional<int> port = ChoosePort(invocation.environment, invocation.port_claim);
  if (address == nullptr || !port)
    return absl::InternalError("its pod has no address with a free port");
  v1::MeetingPoint point;
  point.set_address(address);
  point.set_port(*port);
  return point;
}

}  // namespace

absl::StatusOr<Fd> AwaitTurnToPrepare(const AttemptContext& context, Chore& chore) {
  const JobFolders& folders = context.workspace->folders;
  const bool leads = context.claim_response->rank() == 0;
  if (!leads) {
    RETURN_IF_ERROR(WaitUntil(
        context, chore, [&] { return context.control->orders().gang().has_meeting_point(); }));
  }
  ASSIGN_OR_RETURN(Fd lock, OpenFile(folders.ranks_lock(), O_RDWR | O_CREAT, 0666));
  chore.Begin("waiting for a rank of an earlier attempt to end");
  RETURN_IF_ERROR(
      WaitUntil(context, chore, [&] { return TryToLock(lock, leads ? LOCK_EX : LOCK_SH); }));
  if (!leads) return lock;
  RETURN_IF_ERROR(RemoveTree(folders.journals()));
  RETURN_IF_ERROR(MakeFolders(folders.journals()));
  return Fd();
}

absl::Status AwaitOtherRanks(const AttemptContext& context, Chore& chore, Invocation& invocation) {
  std::optional<v1::MeetingPoint> own;
  if (context.claim_response->rank() == 0) {
    ASSIGN_OR_RETURN(own, ChooseMeetingPoint(invocation));
  }
  context.control->ReportToGang([&](v1::GangReport& report) {
    report.set_ready(true);
    if (own) *report.mutable_meeting_point() = *own;
  });
  RETURN_IF_ERROR(
      WaitUntil(context, chore, [&] { return context.control->orders().gang().start(); }));
  TellLaunchers(*context.claim_response, context.control->orders().gang().meeting_point(),
                context.workspace->workdir, invocation);
  return chore.Step(0);
}

v1::AttemptResult ShareEnding(const AttemptContext& context, v1::AttemptResult own) {
  const int rank = context.claim_response->rank();
  if (rank > 0) context.files->trace().CopyJournal(context.workspace->folders.journal(rank));
  if (!own.has_failure_time()) *own.mutable_failure_time() = ToProto(absl::Now());
  context.control->ReportToGang([&](v1::GangReport& report) { *report.mutable_ending() = own; });
  while (rank == 0 && !context.control->disowned()) {
    if (const v1::GangOrders orders = context.control->orders().gang(); orders.has_verdict()) {
      return orders.verdict();
    }
    context.control->doorbell().Wait(absl::InfiniteDuration());
  }
  return own;
}

}  // namespace trainshed::worker
