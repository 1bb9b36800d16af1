#include "worker/link/control_channel.h"

#include <utility>

namespace trainshed::worker {
namespace {

constexpr absl::Duration kHeartbeat = absl::Milliseconds(500);

}  // namespace

ControlChannel::ControlChannel(const ServerLink* link, v1::AttendResponse orders,
                               v1::AttendRequest usage, Observer observer)
    : link_(link),
      observer_(std::move(observer)),
      orders_(std::move(orders)),
      usage_(std::move(usage)),
      listener_(&ControlChannel::Listen, this) {}

ControlChannel::~ControlChannel() {
  {
    const absl::MutexLock lock(mutex_);
    closing_ = true;
    if (attendance_ != nullptr) attendance_->Cancel();
  }
  listener_.join();
}

v1::AttendResponse ControlChannel::orders() const {
  const absl::MutexLock lock(mutex_);
  return orders_;
}

bool ControlChannel::connected() const {
  const absl::MutexLock lock(mutex_);
  return connected_;
}

bool ControlChannel::disowned() const {
  const absl::MutexLock lock(mutex_);
  return disowned_;
}

void ControlChannel::Publish(const v1::AttendRequest& usage, bool urgent) {
  const absl::MutexLock lock(mutex_);
  usage_ = usage;
  urgent_ = urgent_ || urgent;
}

void ControlChannel::ReportToGang(absl::FunctionRef<void(v1::GangReport&)> change) {
  const absl::MutexLock lock(mutex_);
  change(gang_ ? *gang_ : gang_.emplace());
  urgent_ = true;
}

void ControlChannel::Listen() {
  while (true) {
    const absl::Status broken = AttendOnce();
    {
      const absl::MutexLock lock(mutex_);
      if (closing_) return;
    }
    if (!link_->AwaitRetry(broken).ok()) break;
  }
  const absl::MutexLock lock(mutex_);
  disowned_ = true;
  orders_.mutable_stop()->Clear();
  orders_.mutable_stop()->set_cancelled(true);
  doorbell_.Ring();
}

absl::Status ControlChannel::AttendOnce() {
  const std::unique_ptr<AttendCall> attendance = link_->Attend();
  {
    const absl::MutexLock lock(mutex_);
    attendance_ = attendance.get();
    urgent_ = true;
    if (closing_) attendance->Cancel();
  }
  std::thread speaker([&] { Speak(*attendance); });
  for (v1::AttendResponse orders; attendance->Read(orders);) {
    std::optional<v1::OpenFiles> answer = observer_(orders);
    const absl::MutexLock lock(mutex_);
    urgent_ = urgent_ || answer.has_value();
    if (answer) open_files_ = *std::move(answer);
    orders_ = orders;
    connected_ = true;
    doorbell_.Ring();
  }
  {
    const absl::MutexLock lock(mutex_);
    attendance_ = nullptr;
    connected_ = false;
  }
  speaker.join();
  return attendance->Finish();
}

void ControlChannel::Speak(AttendCall& attendance) {
  const auto due = [this]() ABSL_SHARED_LOCKS_REQUIRED(mutex_) {
    return urgent_ || attendance_ == nullptr;
  };
  v1::AttendRequest usage;
  do {
    const absl::MutexLock lock(mutex_);
    mutex_.AwaitWithTimeout(absl::Condition(&due), kHeartbeat);
    if (attendance_ == nullptr) return;
    urgent_ = false;
    usage = usage_;
    if (gang_) *usage.mutable_gang() = *gang_;
    if (orders_.files_question() != 0) *usage.mutable_open_files() = open_files_;
  } while (attendance.Write(usage));
}

}  // namespace trainshed::worker
