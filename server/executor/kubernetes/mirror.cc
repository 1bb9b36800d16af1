#include "server/executor/kubernetes/mirror.h"

#include <algorithm>
#include <utility>

#include "base/process.h"
#include "base/status_macros.h"

namespace trainshed::server::kubernetes {
namespace {

constexpr absl::Duration kShortestPause = absl::Milliseconds(250);
constexpr absl::Duration kLongestPause = absl::Seconds(5);

}  // namespace

Mirror::Mirror(ApiAccess access, Kind kind, Query selector, Callbacks callbacks)
    : api_(std::move(access)),
      kind_(kind),
      selector_(std::move(selector)),
      callbacks_(std::move(callbacks)),
      thread_(&Mirror::Run, this) {}

Mirror::~Mirror() {
  closing_.Notify();
  do {
    api_.Interrupt();
  } while (!closed_.WaitForNotificationWithTimeout(absl::Milliseconds(20)));
  thread_.join();
}

void Mirror::Run() {
  absl::Duration pause = kShortestPause;
  do {
    const absl::Time start = MonotonicNow();
    absl::Status status = version_.empty() ? Relist() : absl::OkStatus();
    if (status.ok()) status = Watch();
    // A list is the one way to learn that the API is back, and what an expired watch has missed.
    if (!status.ok()) version_.clear();
    if (!status.ok() && !absl::IsOutOfRange(status)) callbacks_.current(status);
    pause = MonotonicNow() - start > 2 * kLongestPause ? kShortestPause
                                                       : std::min(2 * pause, kLongestPause);
  } while (!closing_.WaitForNotificationWithTimeout(pause));
  closed_.Notify();
}

absl::Status Mirror::Relist() {
  std::map<std::string, Json> missing = shown_;
  const auto visit = [&](const Json& object) {
    missing.erase(Text(object, "metadata.uid"));
    Show(object, /*gone=*/false);
  };
  ASSIGN_OR_RETURN(version_, api_.List(kind_, selector_, visit));
  for (const auto& [uid, object] : missing) Show(object, /*gone=*/true);
  callbacks_.current(absl::OkStatus());
  return absl::OkStatus();
}

absl::Status Mirror::Watch() {
  return api_.Watch(kind_, selector_, version_, [this](std::string_view type, const Json& object) {
    version_ = Text(object, "metadata.resourceVersion");
    if (type != "BOOKMARK") Show(object, type == "DELETED");
  });
}

void Mirror::Show(const Json& object, bool gone) {
  const std::string uid = Text(object, "metadata.uid");
  if (gone) {
    shown_.erase(uid);
  } else {
    for (const char* key : {"uid", "name", "labels"}) {
      shown_[uid]["metadata"][key] = At(At(object, "metadata"), key);
    }
  }
  callbacks_.changed(object, gone);
}

}  // namespace trainshed::server::kubernetes
