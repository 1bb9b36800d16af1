#include <algorithm>
#include <utility>

#include "absl/strings/str_cat.h"
#include "base/status_macros.h"
#include "server/jobs/log_cursor.h"
#include "server/jobs/log_tail.h"
#include "server/jobs/resume.h"
#include "server/jobs/spec.h"
#include "server/rpc/caller.h"
#include "server/rpc/hub_reactor.h"
#include "server/rpc/services.h"
#include "server/rpc/views.h"
#include "server/users/catalog.h"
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

// To wait for another user's job would be to learn of it.
absl::Status CheckAfter(const Backend& backend, const Caller& caller, const v1::JobSpec& spec) {
  const std::vector<std::string> inputs = InputJobs(spec);
  for (const std::string& text : AwaitedJobs(spec)) {
    const absl::StatusOr<JobId> id = ParseJobId(text);
    const absl::StatusOr<v1::Job> job = id.ok() ? backend.coordinator->Get(*id) : id.status();
    if (job.ok() && !caller.MaySee(job->owner())) return NoSuchJob(job->id());
    if (job.ok() && job->owner() != caller.name && std::ranges::count(inputs, text) > 0) {
      return absl::PermissionDeniedError(
          absl::StrCat("only its owner's jobs may read the results of job ", text));
    }
  }
  return absl::OkStatus();
}

// A job that is run again has no client to pipe it anything. Given nothing, a command that read its
// input the first time might well succeed at the wrong work.
absl::Status CheckReadNoInput(const v1::Job& job) {
  if (std::ranges::none_of(job.attempts(), &v1::Attempt::input_bytes)) return absl::OkStatus();
  return absl::FailedPreconditionError(
      absl::StrCat("job ", job.id(),
                   " read input that was piped to it, which is not kept; pipe it to a new run"));
}

class JobService final
    : public v1::JobService::WithCallbackMethod_FollowJob<v1::JobService::Service> {
 public:
  explicit JobService(const Backend& backend) : backend_(backend) {}

  grpc::Status SubmitJob(grpc::ServerContext* context, const v1::SubmitJobRequest* request,
                         v1::SubmitJobResponse* response) override {
    return Serve(context, [&](const Caller& caller) -> absl::Status {
      RETURN_IF_ERROR(CheckAfter(backend_, caller, request->spec()));
      ASSIGN_OR_RETURN(v1::JobSpec spec, ApplyCatalog(*backend_.catalog, caller, request->spec()));
      spec.clear_code();
      spec.clear_resume_from();
      spec.set_default_python(request->spec().python().empty() && !spec.python().empty());
      spec.set_checkpoint_key(CheckpointKeyOf(spec));
      ASSIGN_OR_RETURN(*response->mutable_job(),
                       backend_.intake->Submit({caller.name, std::move(spec),
                                                request->idempotency_key(), caller.deadline}));
      return absl::OkStatus();
    });
  }

  grpc::Status RerunJob(grpc::ServerContext* context, const v1::RerunJobRequest* request,
                        v1::RerunJobResponse* response) override {
    return ServeJob(context, request->id(), [&](const Caller& caller, JobId id) -> absl::Status {
      ASSIGN_OR_RETURN(const v1::Job job, backend_.coordinator->Get(id));
      if (!HasEnded(job)) {
        return absl::FailedPreconditionError(absl::StrCat("job ", job.id(), " has not ended"));
      }
      ASSIGN_OR_RETURN(v1::JobSpec spec, backend_.store->GetSpec(id));
      RETURN_IF_ERROR(CheckReadNoInput(job));
      spec.clear_piped_input();
      spec.clear_after();
      spec.clear_code();
      // In place it runs today's code, of which Git has not been asked.
      if (spec.has_workdir()) spec.clear_checkout();
      RETURN_IF_ERROR(ApplyCatalog(*backend_.catalog, caller, spec).status());
      ASSIGN_OR_RETURN(*response->mutable_job(),
                       backend_.intake->Submit({job.owner(), std::move(spec),
                                                request->idempotency_key(), caller.deadline}));
      return absl::OkStatus();
    });
  }

  grpc::Status ResumeJob(grpc::ServerContext* context, const v1::ResumeJobRequest* request,
                         v1::ResumeJobResponse* response) override {
    return ServeJob(context, request->id(), [&](const Caller& caller, JobId id) -> absl::Status {
      ASSIGN_OR_RETURN(const JobRecord record, backend_.store->GetJob(id));
      const v1::Job& job = record.job();
      if (!HasEnded(job)) {
        return absl::FailedPreconditionError(absl::StrCat("job ", job.id(), " has not ended"));
      }
      if (job.owner() != caller.name) {
        return absl::PermissionDeniedError(
            absl::StrCat("only its owner may resume job ", job.id()));
      }
      ASSIGN_OR_RETURN(v1::JobSpec spec, backend_.store->GetSpec(id));
      ASSIGN_OR_RETURN(spec, SpecToResume(std::move(spec), *request));
      if (request->changes().command().empty()) RETURN_IF_ERROR(CheckReadNoInput(job));
      spec.clear_piped_input();
      spec.set_resume_from(backend_.files->ResumePoint(record));
      RETURN_IF_ERROR(CheckAfter(backend_, caller, spec));
      ASSIGN_OR_RETURN(spec, ApplyCatalog(*backend_.catalog, caller, std::move(spec)));
      ASSIGN_OR_RETURN(*response->mutable_job(),
                       backend_.intake->Submit({caller.name, std::move(spec),
                                                request->idempotency_key(), caller.deadline}));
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
    return ServeJob(context, request->id(), [&](const Caller& caller, JobId id) -> absl::Status {
      ASSIGN_OR_RETURN(*response->mutable_job(),
                       backend_.coordinator->Cancel(id, request->force(), caller.deadline));
      return absl::OkStatus();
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
    return ServeJob(context, request->id(), [&](const Caller& caller, JobId id) {
      return backend_.janitor->Remove(id, request->force(), caller.deadline);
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

  const Backend& backend_;
};

}  // namespace

std::unique_ptr<grpc::Service> MakeJobService(const Backend* backend) {
  return std::make_unique<JobService>(*backend);
}

}  // namespace trainshed::server
