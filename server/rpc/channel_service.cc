// Splices a client's call to a worker's. Each side is read again only once the other has taken the
// last message, so a channel holds one message each way and needs no thread.
#include <algorithm>
#include <map>

#include "absl/random/random.h"
#include "absl/strings/str_cat.h"
#include "base/status_macros.h"
#include "server/rpc/caller.h"
#include "server/rpc/hub_reactor.h"
#include "server/rpc/services.h"
#include "server/rpc/views.h"
#include "trainshed/v1/channel_service.grpc.pb.h"

namespace trainshed::server {

class ClientEnd;

// One lock serves, since nothing waits while holding it.
struct ChannelExchange {
  explicit ChannelExchange(Backend shared) : backend(std::move(shared)) {}

  const Backend backend;
  absl::Mutex mutex;
  // Those that have named their job and not finished, by channel.
  std::map<uint64_t, ClientEnd*> clients;
  absl::BitGen random;
};

constexpr int kMaxChannelsPerJob = 64;

absl::Status CheckTarget(const v1::ChannelTarget& target) {
  constexpr int kLastPort = 65535;
  if (target.has_port() && (target.port() < 1 || target.port() > kLastPort)) {
    return absl::InvalidArgumentError(absl::StrCat(target.port(), " is no port"));
  }
  if (static_cast<Bytes>(target.ByteSizeLong()) > KiB(128)) {
    return absl::InvalidArgumentError("the command is longer than 128 KiB");
  }
  const auto has_nul = [](std::string_view word) {
    return word.find('\0') != std::string_view::npos;
  };
  return std::ranges::any_of(target.exec().command(), has_nul)
             ? absl::InvalidArgumentError("the command holds a NUL byte")
             : absl::OkStatus();
}

// Makes `to` carry what `from` does, and nothing else.
template <typename From, typename To>
void PassOn(From& from, To& to) {
  to.Clear();
  to.set_data(std::move(*from.mutable_data()));
  if (from.has_event()) *to.mutable_event() = from.event();
}

using ClientReactor = grpc::ServerBidiReactor<v1::OpenChannelRequest, v1::OpenChannelResponse>;
using WorkerReactor = grpc::ServerBidiReactor<v1::AnswerChannelRequest, v1::AnswerChannelResponse>;

class WorkerEnd final : public WorkerReactor {
 public:
  WorkerEnd(ChannelExchange& exchange, AttemptId attempt) : exchange_(exchange), attempt_(attempt) {
    Receive();
  }

  // These need the exchange's lock.
  void Receive() { StartRead(&request_); }
  void Send(v1::OpenChannelRequest& message, bool closed) {
    PassOn(message, response_);
    response_.set_closed(closed);
    StartWrite(&response_);
  }
  void End(const absl::Status& status) {
    client_ = nullptr;
    if (!std::exchange(finished_, true)) Finish(ToGrpc(status));
  }

 private:
  void OnReadDone(bool ok) override;
  void OnWriteDone(bool ok) override;
  void OnCancel() override;
  void OnDone() override {
    // Whoever called End may still be inside it.
    {
      const absl::MutexLock lock(exchange_.mutex);
    }
    delete this;
  }
  void Break();

  ChannelExchange& exchange_;
  const AttemptId attempt_;
  ClientEnd* client_ = nullptr;
  bool finished_ = false;
  v1::AnswerChannelRequest request_;
  v1::AnswerChannelResponse response_;
};

class ClientEnd final : public ClientReactor, public StreamHub::Stream {
 public:
  static ClientEnd* Start(ChannelExchange& exchange, Principal principal) {
    const auto end = std::make_shared<ClientEnd>(exchange, std::move(principal));
    end->self_ = end;
    end->Receive();
    return end.get();
  }

  ClientEnd(ChannelExchange& exchange, Principal principal)
      : exchange_(exchange), principal_(std::move(principal)) {}

  // These need the exchange's lock.
  void Receive() { StartRead(&request_); }
  void Send(v1::AnswerChannelRequest& message) {
    PassOn(message, response_);
    StartWrite(&response_);
  }
  void Attach(WorkerEnd* worker) {
    worker_ = worker;
    response_.set_attempt(wanted_.number);
    StartWrite(&response_);
    worker_->Send(request_, /*closed=*/false);
  }
  void End(const absl::Status& status) {
    if (std::exchange(finished_, true)) return;
    if (worker_ != nullptr) std::exchange(worker_, nullptr)->End(status);
    exchange_.clients.erase(channel_);
    if (backend().channels->Take(wanted_, channel_)) backend().workers->Wake(wanted_.job);
    Finish(ToGrpc(status));
  }

 private:
  const Backend& backend() const { return exchange_.backend; }

  // Called whenever the job or a user changes.
  void Advance(bool closing) override {
    const absl::Status allowed = CheckRights();
    AttemptId wanted;
    {
      const absl::MutexLock lock(exchange_.mutex);
      if (!allowed.ok()) End(allowed);
      if (closing) End(absl::UnavailableError("the server is stopping"));
      // Once attached, it lasts as long as the worker's call, which carries the job's last words.
      if (finished_ || worker_ != nullptr) return;
      wanted = wanted_;
    }
    const absl::StatusOr<int> live = backend().coordinator->Wake({wanted, request_.target().rank()},
                                                                 request_.target().has_exec());
    const absl::MutexLock lock(exchange_.mutex);
    if (finished_ || worker_ != nullptr) return;
    if (!live.ok()) return End(live.status());
    if (*live == 0 || std::exchange(posted_, true)) return;
    wanted_.number = *live;
    backend().channels->Post(wanted_, channel_, request_.target());
    backend().workers->Wake(wanted_.job);
  }

  absl::Status CheckRights() {
    ASSIGN_OR_RETURN(const Principal principal, backend().users->Renew(principal_));
    if (owner_.empty()) {
      ASSIGN_OR_RETURN(const v1::Job job, ViewJob(backend(), principal, wanted_.job));
      owner_ = job.owner();
    }
    return principal.MaySee(owner_) ? absl::OkStatus() : NoSuchJob(ToString(wanted_.job));
  }

  void OnReadDone(bool ok) override {
    const absl::MutexLock lock(exchange_.mutex);
    if (finished_) return;
    if (!ok) request_.Clear();
    if (worker_ != nullptr) return worker_->Send(request_, /*closed=*/!ok);
    const absl::StatusOr<JobId> job = ParseJobId(request_.job_id());
    if (!job.ok()) return End(job.status());
    if (const absl::Status valid = CheckTarget(request_.target()); !valid.ok()) return End(valid);
    const auto same_job = [&](const auto& pair) { return pair.second->wanted_.job == *job; };
    if (std::ranges::count_if(exchange_.clients, same_job) >= kMaxChannelsPerJob) {
      return End(absl::ResourceExhaustedError(
          absl::StrCat("the job already has ", kMaxChannelsPerJob, " channels")));
    }
    wanted_ = {*job, request_.attempt()};
    // Random, since a worker must tell it from the channels of an earlier server.
    channel_ = absl::Uniform<uint64_t>(exchange_.random) | 1;
    exchange_.clients[channel_] = this;
    backend().workers->Add(*job, self_);
  }

  void OnWriteDone(bool ok) override {
    const absl::MutexLock lock(exchange_.mutex);
    if (!ok) End(absl::CancelledError());
    if (worker_ != nullptr) worker_->Receive();
  }

  void OnCancel() override {
    const absl::MutexLock lock(exchange_.mutex);
    End(absl::CancelledError());
  }

  void OnDone() override {
    std::shared_ptr<ClientEnd> self;
    const absl::MutexLock lock(exchange_.mutex);
    self.swap(self_);
    backend().workers->Remove(wanted_.job, this);
  }

  ChannelExchange& exchange_;
  const Principal principal_;
  // The job's. Only the hub's thread touches it.
  std::string owner_;
  std::shared_ptr<ClientEnd> self_;
  AttemptId wanted_;
  uint64_t channel_ = 0;
  bool posted_ = false;
  WorkerEnd* worker_ = nullptr;
  bool finished_ = false;
  v1::OpenChannelRequest request_;
  v1::OpenChannelResponse response_;
};

void WorkerEnd::OnReadDone(bool ok) {
  const absl::MutexLock lock(exchange_.mutex);
  if (finished_) return;
  if (!ok) return Break();
  if (client_ != nullptr) {
    return request_.closed() ? client_->End(absl::OkStatus()) : client_->Send(request_);
  }
  if (!exchange_.backend.channels->Take(attempt_, request_.channel())) {
    return End(absl::NotFoundError("no client waits on that channel"));
  }
  client_ = exchange_.clients.at(request_.channel());
  if (request_.refusal().empty()) return client_->Attach(this);
  client_->End(absl::FailedPreconditionError(request_.refusal()));
  End(absl::OkStatus());
}

void WorkerEnd::OnWriteDone(bool ok) {
  const absl::MutexLock lock(exchange_.mutex);
  if (!ok) Break();
  if (client_ != nullptr && !response_.closed()) client_->Receive();
}

void WorkerEnd::OnCancel() {
  const absl::MutexLock lock(exchange_.mutex);
  Break();
}

void WorkerEnd::Break() {
  const absl::Status status = absl::AbortedError("the job's end of the channel has gone");
  client_ != nullptr ? client_->End(status) : End(status);
}

namespace {

class ChannelService final : public v1::ChannelService::CallbackService {
 public:
  ChannelService(const Backend& backend, std::shared_ptr<ChannelExchange> exchange)
      : backend_(backend), exchange_(std::move(exchange)) {}

  using Service::AnswerChannel;
  using Service::OpenChannel;

  ClientReactor* OpenChannel(grpc::CallbackServerContext* context) override {
    const absl::StatusOr<Caller> caller = IdentifyUser(backend_, *context);
    if (!caller.ok()) return new Refusal<ClientReactor>(caller.status());
    return ClientEnd::Start(*exchange_, *caller);
  }

  WorkerReactor* AnswerChannel(grpc::CallbackServerContext* context) override {
    const absl::StatusOr<Caller> caller = IdentifyWorker(backend_, *context);
    if (!caller.ok()) return new Refusal<WorkerReactor>(caller.status());
    return new WorkerEnd(*exchange_, caller->worker.value().attempt);
  }

 private:
  const Backend& backend_;
  const std::shared_ptr<ChannelExchange> exchange_;
};

}  // namespace

std::shared_ptr<ChannelExchange> MakeChannelExchange(const Backend& backend) {
  return std::make_shared<ChannelExchange>(backend);
}

std::unique_ptr<grpc::Service> MakeChannelService(const Backend* backend,
                                                  std::shared_ptr<ChannelExchange> exchange) {
  return std::make_unique<ChannelService>(*backend, std::move(exchange));
}

}  // namespace trainshed::server
