#include <utility>

#include "absl/strings/str_cat.h"
#include "base/status_macros.h"
#include "server/jobs/log_cursor.h"
#include "server/jobs/log_tail.h"
#include "server/rpc/caller.h"
#include "server/rpc/hub_reactor.h"
#include "server/rpc/services.h"
#include "server/rpc/submits.h"
#include "server/rpc/views.h"
#include "trainshed/v1/job_service.grpc.pb.h"

namespace trainshed::server {
namespace {

// How often a drain looks whether its caller is still there.
constexpr absl::Duration kCallerCheck = absl::Milliseconds(20);

using FollowReactor = grpc::ServerWriteReactor<v1::FollowJobResponse>;

// A job that waits for another is not hung.
void NoteIfWaiting(const Backend& backend, const Caller& caller, const v1::Job& job) {
  if (caller.inside && ToString(*caller.inside) != job.id() && !HasEnded(job)) {
    backend.coordinator->NoteWaiting(*caller.inside, caller.name);
  }
}

class Follower final : public HubReactor<FollowReactor, v1::FollowJobResponse> {
 public:
  Follower(const Backend& backend, Caller caller, JobId id, const v1::FollowJobRequest& request)
      : HubReactor(backend.followers, id),
        backend_(backend),
        caller_(std::move(caller)),
        cursor_(backend.logs, id, request) {}

 private:
  absl::StatusOr<std::optional<v1::FollowJobResponse>> Produce() override {
    ASSIGN_OR_RETURN(const Principal principal, backend_.users->Renew(caller_));
    ASSIGN_OR_RETURN(v1::Job view, ViewJob(backend_, principal, job()));
    if (!std::exchange(counted_, true)) backend_.coordinator->CountFollowers(job(), +1);
    NoteIfWaiting(backend_, caller_, view);
    return cursor_.Next(std::move(view));
  }

  bool IsDone() const override { return cursor_.done(); }

  void OnEnded() override {
    if (counted_) backend_.coordinator->CountFollowers(job(), -1);
  }

  const Backend& backend_;
  const Caller caller_;
  LogCursor cursor_;
  bool counted_ = false;
};

using WaitReactor = grpc::ServerWriteReactor<v1::WaitGroupResponse>;

class GroupWaiter final : public HubReactor<WaitReactor, v1::WaitGroupResponse> {
 public:
  GroupWaiter(const Backend& backend, Caller caller, GroupId id)
      : HubReactor(backend.followers, WakeKeyOf(id)),
        backend_(backend),
        caller_(std::move(caller)),
        id_(id) {}

 private:
  absl::StatusOr<std::optional<v1::WaitGroupResponse>> Produce() override {
    ASSIGN_OR_RETURN(const Principal principal, backend_.users->Renew(caller_));
    RETURN_IF_ERROR(FindGroup(backend_, principal, ToString(id_)).status());
    if (backend_.coordinator->HasLiveRuns(id_)) {
      if (caller_.inside) backend_.coordinator->NoteWaiting(*caller_.inside, caller_.name);
      return std::nullopt;
    }
    v1::WaitGroupResponse response;
    ASSIGN_OR_RETURN(*response.mutable_group(), ViewGroup(backend_, principal, ToString(id_)));
    done_ = response.group().queued() + response.group().running() == 0;
    return done_ ? std::optional(std::move(response)) : std::nullopt;
  }

  bool IsDone() const override { return done_; }

  const Backend& backend_;
  const Caller caller_;
  const GroupId id_;
  bool done_ = false;
};

class JobService final
    : public v1::JobService::WithCallbackMethod_FollowJob<
          v1::JobService::WithCallbackMethod_WaitGroup<v1::JobService::Service>> {
 public:
  explicit JobService(const Backend& backend) : backend_(backend) {}

  grpc::Status SubmitJob(grpc::ServerContext* context, const v1::SubmitJobRequest* request,
                         v1::SubmitJobResponse* response) override {
    return Serve(context, [&](const Caller& caller) -> absl::Status {
      ASSIGN_OR_RETURN(*response->mutable_job(), SubmitOneJob(backend_, caller, *request));
      return absl::OkStatus();
    });
  }

  grpc::Status SubmitSweep(grpc::ServerContext* context, const v1::SubmitSweepRequest* request,
                           v1::SubmitSweepResponse* response) override {
    return Serve(context, [&](const Caller& caller) -> absl::Status {
      ASSIGN_OR_RETURN(const GroupId id, SubmitGroup(backend_, caller, *request));
      ASSIGN_OR_RETURN(*response->mutable_group(), ViewGroup(backend_, caller, ToString(id)));
      return absl::OkStatus();
    });
  }

  grpc::Status GetGroup(grpc::ServerContext* context, const v1::GetGroupRequest* request,
                        v1::GetGroupResponse* response) override {
    return Serve(context, [&](const Caller& caller) -> absl::Status {
      ASSIGN_OR_RETURN(*response->mutable_group(), ViewGroup(backend_, caller, request->id()));
      if (caller.inside) backend_.coordinator->NoteWaiting(*caller.inside, caller.name);
      return absl::OkStatus();
    });
  }

  using Service::WaitGroup;
  WaitReactor* WaitGroup(grpc::CallbackServerContext* context,
                         const v1::WaitGroupRequest* request) override {
    const absl::StatusOr<Caller> caller = IdentifyUser(backend_, *context);
    if (!caller.ok()) return new Refusal<WaitReactor>(caller.status());
    const std::optional<GroupId> id = ParseGroupId(request->id());
    if (!id) return new Refusal<WaitReactor>(NoSuchGroup(request->id()));
    const auto waiter = std::make_shared<GroupWaiter>(backend_, *caller, *id);
    backend_.followers->Add(WakeKeyOf(*id), waiter);
    return waiter.get();
  }

  grpc::Status RerunJob(grpc::ServerContext* context, const v1::RerunJobRequest* request,
                        v1::RerunJobResponse* response) override {
    return ServeJob(context, request->id(), [&](const Caller& caller, JobId id) -> absl::Status {
      ASSIGN_OR_RETURN(*response->mutable_job(), RerunOneJob(backend_, caller, id, *request));
      return absl::OkStatus();
    });
  }

  grpc::Status ResumeJob(grpc::ServerContext* context, const v1::ResumeJobRequest* request,
                         v1::ResumeJobResponse* response) override {
    return ServeEither(
        context, request->id(),
        [&](const Caller& caller, JobId id) -> absl::Status {
          ASSIGN_OR_RETURN(*response->mutable_job(), ResumeOneJob(backend_, caller, id, *request));
          return absl::OkStatus();
        },
        [&](const Caller& caller, const GroupRecord& group) -> absl::Status {
          RETURN_IF_ERROR(ResumeGroup(backend_, caller, group, *request));
          ASSIGN_OR_RETURN(*response->mutable_group(), ViewGroup(backend_, caller, request->id()));
          return absl::OkStatus();
        });
  }

  grpc::Status GetJob(grpc::ServerContext* context, const v1::GetJobRequest* request,
                      v1::GetJobResponse* response) override {
    return Serve(context, [&](const Caller& caller) -> absl::Status {
      ASSIGN_OR_RETURN(*response->mutable_job(), ViewJob(backend_, caller, request->id()));
      NoteIfWaiting(backend_, caller, response->job());
      if (!request->with_diff() || !response->job().spec().has_checkout()) return absl::OkStatus();
      ASSIGN_OR_RETURN(const v1::JobSpec spec,
                       backend_.store->GetSpec(ParseJobId(request->id()).value()));
      *response->mutable_job()->mutable_spec()->mutable_checkout() = spec.checkout();
      return absl::OkStatus();
    });
  }

  grpc::Status ListJobs(grpc::ServerContext* context, const v1::ListJobsRequest* request,
                        v1::ListJobsResponse* response) override {
    return Serve(context, [&](const Caller& caller) -> absl::Status {
      ASSIGN_OR_RETURN(*response, ViewJobs(backend_, caller, *request));
      return absl::OkStatus();
    });
  }

  using Service::FollowJob;
  FollowReactor* FollowJob(grpc::CallbackServerContext* context,
                           const v1::FollowJobRequest* request) override {
    const absl::StatusOr<Caller> caller = IdentifyUser(backend_, *context);
    const absl::StatusOr<JobId> id = caller.ok() ? ParseJobId(request->id()) : caller.status();
    if (!id.ok()) return new Refusal<FollowReactor>(id.status());
    const auto follower = std::make_shared<Follower>(backend_, *caller, *id, *request);
    backend_.followers->Add(*id, follower);
    return follower.get();
  }

  grpc::Status FindLogTail(grpc::ServerContext* context, const v1::FindLogTailRequest* request,
                           v1::FindLogTailResponse* response) override {
    return ServeJob(context, request->id(),
                    [&](const Caller& /*caller*/, JobId id) -> absl::Status {
                      ASSIGN_OR_RETURN(const v1::Job job, backend_.coordinator->Get(id));
                      ASSIGN_OR_RETURN(*response->mutable_start(),
                                       server::FindLogTail(*backend_.logs, id, job, *request));
                      return absl::OkStatus();
                    });
  }

  grpc::Status CancelJob(grpc::ServerContext* context, const v1::CancelJobRequest* request,
                         v1::CancelJobResponse* response) override {
    Coordinator& coordinator = *backend_.coordinator;
    return ServeEither(
        context, request->id(),
        [&](const Caller& caller, JobId id) -> absl::Status {
          RETURN_IF_ERROR(coordinator.Cancel({id}, request->force(), caller.deadline));
          ASSIGN_OR_RETURN(*response->mutable_job(), coordinator.Get(id));
          return absl::OkStatus();
        },
        [&](const Caller& caller, const GroupRecord& group) {
          return coordinator.Cancel(coordinator.LiveRuns(GroupId{group.id()}), request->force(),
                                    caller.deadline);
        });
  }

  grpc::Status UpdateJob(grpc::ServerContext* context, const v1::UpdateJobRequest* request,
                         v1::UpdateJobResponse* response) override {
    Coordinator& coordinator = *backend_.coordinator;
    return ServeEither(
        context, request->id(),
        [&](const Caller& caller, JobId id) -> absl::Status {
          RETURN_IF_ERROR(coordinator.Update({id}, *request, caller.deadline));
          ASSIGN_OR_RETURN(*response->mutable_job(), coordinator.Get(id));
          if (!HasEnded(response->job())) return absl::OkStatus();
          return absl::FailedPreconditionError(absl::StrCat("job ", request->id(), " has ended"));
        },
        [&](const Caller& caller, const GroupRecord& group) {
          const std::vector<JobId> runs = coordinator.LiveRuns(GroupId{group.id()});
          if (runs.empty()) return absl::FailedPreconditionError(request->id() + " has ended");
          return coordinator.Update(runs, *request, caller.deadline);
        });
  }

  grpc::Status InterruptJob(grpc::ServerContext* context, const v1::InterruptJobRequest* request,
                            v1::InterruptJobResponse* /*response*/) override {
    return ServeJob(context, request->id(), [&](const Caller& /*caller*/, JobId id) {
      backend_.coordinator->Interrupt(id);
      return absl::OkStatus();
    });
  }

  grpc::Status RemoveJob(grpc::ServerContext* context, const v1::RemoveJobRequest* request,
                         v1::RemoveJobResponse* /*response*/) override {
    return ServeEither(
        context, request->id(),
        [&](const Caller& caller, JobId id) {
          return backend_.janitor->Remove(id, request->force(), caller.deadline);
        },
        [&](const Caller& caller, const GroupRecord& group) {
          return backend_.janitor->RemoveGroup(GroupId{group.id()}, request->force(),
                                               caller.deadline);
        });
  }

  grpc::Status MarkFetched(grpc::ServerContext* context, const v1::MarkFetchedRequest* request,
                           v1::MarkFetchedResponse* /*response*/) override {
    return ServeJob(context, request->id(), [&](const Caller& caller, JobId id) {
      return backend_.coordinator->MarkFetched(id, request->manifest(), caller.deadline);
    });
  }

  grpc::Status ListDevices(grpc::ServerContext* context, const v1::ListDevicesRequest* /*request*/,
                           v1::ListDevicesResponse* response) override {
    return Serve(context, [&](const Caller& caller) {
      for (v1::Device& device : ViewDevices(backend_, caller))
        *response->add_devices() = std::move(device);
      return absl::OkStatus();
    });
  }

  grpc::Status GetServer(grpc::ServerContext* context, const v1::GetServerRequest* request,
                         v1::GetServerResponse* response) override {
    return Serve(context, [&](const Caller& caller) {
      *response->mutable_server() = ViewServer(backend_, caller, request->check_logout());
      return absl::OkStatus();
    });
  }

  grpc::Status StopServer(grpc::ServerContext* context, const v1::StopServerRequest* request,
                          v1::StopServerResponse* /*response*/) override {
    const absl::Status allowed = IdentifyAdmin(backend_, *context).status();
    if (!allowed.ok()) return ToGrpc(allowed);
    request->drain() ? backend_.coordinator->BeginDrain() : backend_.stop();
    while (request->drain() && request->wait() &&
           !backend_.coordinator->AwaitDrained(kCallerCheck)) {
      if (!context->IsCancelled()) continue;
      backend_.coordinator->EndDrain();
      return grpc::Status::CANCELLED;
    }
    return grpc::Status::OK;
  }

 private:
  grpc::Status Serve(const grpc::ServerContext* context,
                     absl::FunctionRef<absl::Status(const Caller&)> handle) const {
    const absl::StatusOr<Caller> caller = IdentifyUser(backend_, *context);
    return ToGrpc(caller.ok() ? handle(*caller) : caller.status());
  }

  grpc::Status ServeJob(const grpc::ServerContext* context, std::string_view job,
                        absl::FunctionRef<absl::Status(const Caller&, JobId)> handle) const {
    return Serve(context, [&](const Caller& caller) -> absl::Status {
      ASSIGN_OR_RETURN(const JobId id, ParseJobId(job));
      RETURN_IF_ERROR(ViewJob(backend_, caller, id).status());
      return handle(caller, id);
    });
  }

  grpc::Status ServeEither(
      const grpc::ServerContext* context, std::string_view id,
      absl::FunctionRef<absl::Status(const Caller&, JobId)> handle_job,
      absl::FunctionRef<absl::Status(const Caller&, const GroupRecord&)> handle_group) const {
    if (!ParseGroupId(id)) return ServeJob(context, id, handle_job);
    return Serve(context, [&](const Caller& caller) -> absl::Status {
      ASSIGN_OR_RETURN(const GroupRecord group, FindGroup(backend_, caller, id));
      return handle_group(caller, group);
    });
  }

  const Backend& backend_;
};

}  // namespace

std::unique_ptr<grpc::Service> MakeJobService(const Backend* backend) {
  return std::make_unique<JobService>(*backend);
}

}  // namespace trainshed::server
