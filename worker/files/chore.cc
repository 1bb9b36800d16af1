#include "worker/files/chore.h"

#include <algorithm>

#include "absl/strings/str_cat.h"
#include "base/process.h"

namespace trainshed::worker {
namespace {

// Work that is over by then is not worth a word, nor worth cutting short.
constexpr absl::Duration kMoment = absl::Seconds(2);
constexpr absl::Duration kReportInterval = absl::Seconds(1);

}  // namespace

Chore Chore::BeforeCommand(ControlChannel* control) {
  Chore chore(control);
  chore.usage_.set_phase(v1::PHASE_PREPARING);
  return chore;
}

Chore Chore::AfterCommand(ControlChannel* control, v1::AttendRequest usage, absl::Duration grace) {
  Chore chore(control);
  chore.usage_ = std::move(usage);
  chore.grace_ = grace;
  control->Publish(chore.usage_, /*urgent=*/false);
  return chore;
}

void Chore::Begin(std::string activity) {
  activity_ = std::move(activity);
  done_ = 0;
  next_report_ = std::min(next_report_, MonotonicNow() + kMoment);
}

absl::Status Chore::Step(Bytes size) {
  done_ += size;
  const absl::Time now = MonotonicNow();
  if (now >= next_report_) {
    next_report_ = now + kReportInterval;
    usage_.set_activity(absl::StrCat(
        activity_, done_ == 0 ? "" : absl::StrCat(" (", done_ / MiB(1), " MiB so far)")));
    control_->Publish(usage_, /*urgent=*/true);
  }
  const v1::AttendResponse orders = control_->orders();
  if (orders.has_stop() && !grace_) return absl::CancelledError();
  if (orders.stop().cancelled()) {
    const absl::Duration grace = orders.stop().graceful() ? grace_.value_or(kMoment) : kMoment;
    deadline_ = std::min(deadline_, now + std::max(grace, kMoment));
  }
  return now < deadline_ ? absl::OkStatus() : absl::CancelledError("the job was cancelled");
}

void Chore::End() {
  next_report_ = absl::InfiniteFuture();
  if (usage_.activity().empty()) return;
  usage_.clear_activity();
  control_->Publish(usage_, /*urgent=*/true);
}

}  // namespace trainshed::worker
