#include "absl/strings/str_cat.h"
#include "absl/time/clock.h"
#include "base/rpc/time.h"
#include "base/status_macros.h"
#include "server/rpc/caller.h"
#include "server/rpc/hub_reactor.h"
#include "server/rpc/services.h"
#include "server/store/memory_history.h"
#include "trainshed/v1/worker_service.grpc.pb.h"

namespace trainshed::server {
namespace {

using AttendReactor = grpc::ServerBidiReactor<v1::AttendRequest, v1::AttendResponse>;

class Attendant final : public HubReactor<AttendReactor, v1::AttendResponse> {
 public:
  Attendant(const Backend& backend, WorkerId worker)
      : HubReactor(backend.workers, worker.attempt.job),
        coordinator_(backend.coordinator),
        channels_(backend.channels),
        worker_(worker),
        history_(
            MemoryHistoryFile(backend.layout, worker),
            [reserve = backend.reserve](Bytes size) { return reserve->CheckRoom(size).ok(); }) {
    StartRead(&usage_);
  }

  void OnReadDone(bool ok) override {
    if (!ok) return Break();
    coordinator_->ReportUsage(worker_, usage_);
    history_.Add(usage_, absl::Now());
    StartRead(&usage_);
  }

 private:
  absl::StatusOr<std::optional<v1::AttendResponse>> Produce() override {
    ASSIGN_OR_RETURN(v1::AttendResponse orders, coordinator_->Orders(worker_));
    history_.SetBudgets(orders);
    for (v1::TargetedChannel& waiting : channels_->WaitingFor(worker_)) {
      if (waiting.target().kind_case() == v1::ChannelTarget::KIND_NOT_SET) {
        orders.add_channels(waiting.channel());
      } else {
        *orders.add_targeted() = std::move(waiting);
      }
    }
    const std::string bytes = orders.SerializeAsString();
    if (std::exchange(last_sent_, bytes) == bytes) return std::nullopt;
    return orders;
  }

  void OnEnded() override { history_.Finish(); }

  Coordinator* const coordinator_;
  const ChannelBoard* const channels_;
  const WorkerId worker_;
  MemoryRecorder history_;
  v1::AttendRequest usage_;
  std::string last_sent_;
};

class WorkerService final
    : public v1::WorkerService::WithCallbackMethod_Attend<v1::WorkerService::Service> {
 public:
  explicit WorkerService(const Backend& backend) : backend_(backend) {}

  grpc::Status ClaimAttempt(grpc::ServerContext* context, const v1::ClaimAttemptRequest* request,
                            v1::ClaimAttemptResponse* response) override {
    return Serve(context, [&](const Caller&, WorkerId worker) -> absl::Status {
      if (request->claimant().empty()) return absl::InvalidArgumentError("the claimant is empty");
      ASSIGN_OR_RETURN(*response, backend_.coordinator->Claim(worker, *request));
      response->set_max_log_bytes(backend_.info.limits().max_log_bytes());
      response->set_max_kept_bytes(backend_.max_kept);
      response->set_max_cache_bytes(backend_.max_cache);
      *response->mutable_park_timeout() = ToProto(backend_.park_timeout);
      response->set_log_bytes(backend_.logs->Size(worker));
      const absl::Duration wait = scheduler::GpuWaitLimit(
          backend_.pause_limit, response->spec().retry().on_demand(), response->gpus_size());
      if (wait != absl::InfiniteDuration()) *response->mutable_gpu_wait_limit() = ToProto(wait);
      return absl::OkStatus();
    });
  }

  using Service::Attend;
  AttendReactor* Attend(grpc::CallbackServerContext* context) override {
    const absl::StatusOr<Caller> caller = IdentifyWorker(backend_, *context);
    if (!caller.ok()) return new Refusal<AttendReactor>(caller.status());
    const WorkerId worker = caller->worker.value();
    const auto attendant = std::make_shared<Attendant>(backend_, worker);
    backend_.workers->Add(worker.attempt.job, attendant);
    return attendant.get();
  }

  grpc::Status AppendLog(grpc::ServerContext* context, const v1::AppendLogRequest* request,
                         v1::AppendLogResponse* response) override {
    return Serve(context, [&](const Caller&, WorkerId worker) -> absl::Status {
      const absl::StatusOr<LogStore::Extent> extent = Append(worker, *request);
      backend_.coordinator->OnStalled(
          worker, extent.ok() ? "" : "waiting to store its output, as the server's disk is full");
      RETURN_IF_ERROR(extent.status());
      response->set_size_bytes(extent->size);
      response->set_synced_bytes(extent->synced);
      backend_.followers->Wake(worker.attempt.job);
      return absl::OkStatus();
    });
  }

  grpc::Status ReportResult(grpc::ServerContext* context, const v1::ReportResultRequest* request,
                            v1::ReportResultResponse* /*response*/) override {
    return Serve(context, [&](const Caller& caller, WorkerId worker) {
      return AcceptResult(caller.name, worker, request->result());
    });
  }

 private:
  grpc::Status Serve(const grpc::ServerContext* context,
                     absl::FunctionRef<absl::Status(const Caller&, WorkerId)> handle) const {
    const absl::StatusOr<Caller> caller = IdentifyWorker(backend_, *context);
    return ToGrpc(caller.ok() ? handle(*caller, caller->worker.value()) : caller.status());
  }

  absl::StatusOr<LogStore::Extent> Append(WorkerId worker,
                                          const v1::AppendLogRequest& request) const {
    const auto append = [&] {
      return backend_.logs->Append(worker, request.offset(), request.data());
    };
    if (!request.ended()) {
      RETURN_IF_ERROR(backend_.reserve->CheckRoom(std::ssize(request.data())));
      return append();
    }
    // The last words of a job that filled the disk are what explains its end.
    absl::StatusOr<LogStore::Extent> extent = append();
    while (absl::IsResourceExhausted(extent.status()) &&
           backend_.reserve->Spend(DiskReserve::Share::kHalf)) {
      extent = append();
    }
    return extent;
  }

  absl::Status AcceptResult(const std::string& owner, WorkerId worker,
                            const v1::AttemptResult& result) const {
    if (result.cause() == v1::CAUSE_UNSPECIFIED || !v1::Cause_IsValid(result.cause())) {
      return absl::InvalidArgumentError("the result has no known cause");
    }
    if (const Bytes size = backend_.logs->Size(worker); size < result.log_bytes()) {
      return absl::FailedPreconditionError(absl::StrCat("the log has only ", size, " bytes"));
    }
    RETURN_IF_ERROR(backend_.logs->Seal(worker));
    std::shared_lock<std::shared_mutex> pin;
    if (const std::string& manifest = result.results().manifest(); !manifest.empty()) {
      if (!IsDigest(manifest)) return absl::InvalidArgumentError("the manifest is not a digest");
      pin = backend_.blobs->Pin();
      RETURN_IF_ERROR(backend_.blobs->ReadWholeManifest({owner, manifest}).status());
    }
    return backend_.coordinator->ReportResult(worker, result);
  }

  const Backend& backend_;
};

}  // namespace

std::unique_ptr<grpc::Service> MakeWorkerService(const Backend* backend) {
  return std::make_unique<WorkerService>(*backend);
}

}  // namespace trainshed::server
