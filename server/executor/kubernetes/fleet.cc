#include "server/executor/kubernetes/fleet.h"

#include <algorithm>
#include <utility>

#include "absl/log/log.h"
#include "absl/strings/str_cat.h"
#include "base/process.h"
#include "base/status_macros.h"
#include "base/text.h"

namespace trainshed::server::kubernetes {
namespace {

constexpr absl::Duration kRetryDelay = absl::Seconds(2);
// A Job that was made and has not shown up by then may have come and gone between two watches.
constexpr absl::Duration kTimeToAppear = absl::Seconds(30);
constexpr absl::Duration kTimeToCatchUp = absl::Milliseconds(500);

std::string GroupOf(const Json& object) { return Text(At(object, "metadata.labels"), kNameLabel); }

template <typename Attempt>
void Stall(Attempt& attempt, std::string reason) {
  if (std::exchange(attempt.stall, reason) != reason) attempt.request.stalled(std::move(reason));
}

std::string With(std::string_view wait, std::string_view why) {
  return absl::StrCat(wait, why.empty() ? "" : ": ", why);
}

}  // namespace

Fleet::Fleet(const ApiAccess& access, Blueprint blueprint)
    : access_(access), blueprint_(std::move(blueprint)), api_(access) {
  currency_[Kind::kJob] = currency_[Kind::kPod] = absl::UnavailableError("connecting to its API");
}

void Fleet::Open() {
  const Query ours = {{"labelSelector", absl::StrCat(kServerLabel, "=", blueprint_.server)}};
  Follow(Kind::kJob, ours, &Fleet::TakeJob);
  Follow(Kind::kPod, ours, &Fleet::TakePod);
  Follow(Kind::kEvent, {{"fieldSelector", "type=Warning"}}, &Fleet::TakeEvent);
  thread_ = std::thread(&Fleet::Run, this);
}

void Fleet::Close() {
  if (!thread_.joinable()) return;
  Post([this] { closing_ = true; });
  api_.Interrupt();
  thread_.join();
  mirrors_.clear();
}

void Fleet::Start(PodRequest request) {
  Post([this, request = std::move(request)] {
    Group& group = Touch(request.plan.name);
    if (!group.attempt) group.attempt = Attempt{.request = request};
  });
}

void Fleet::Stop(std::string name) {
  Post([this, name = std::move(name)] {
    if (std::optional<Attempt>& attempt = Touch(name).attempt) attempt->stopping = true;
  });
}

void Fleet::Release(std::string name) {
  Post([this, name = std::move(name)] { Touch(name).attempt.reset(); });
}

void Fleet::Post(std::function<void()> task) {
  {
    const absl::MutexLock lock(mutex_);
    tasks_.push_back(std::move(task));
  }
  doorbell_.Ring();
}

void Fleet::Follow(Kind kind, Query selector, void (Fleet::*take)(const Json&, bool)) {
  Mirror::Callbacks callbacks{
      .changed = [this, take](const Json& object,
                              bool gone) { Post(std::bind_front(take, this, object, gone)); },
      .current =
          [this, kind](const absl::Status& status) {
            Post(std::bind_front(&Fleet::TakeCurrency, this, kind, status));
          }};
  mirrors_.push_back(
      std::make_unique<Mirror>(access_, kind, std::move(selector), std::move(callbacks)));
}

void Fleet::Run() {
  while (true) {
    std::vector<std::function<void()>> tasks;
    {
      const absl::MutexLock lock(mutex_);
      tasks.swap(tasks_);
    }
    for (const auto& task : tasks) task();
    if (closing_) return;
    absl::Time due = absl::InfiniteFuture();
    for (auto at = groups_.begin(); at != groups_.end();) {
      auto& [name, group] = *at;
      if (group.due <= MonotonicNow()) Advance(name, group);
      due = std::min(due, group.due);
      const bool empty = !group.attempt && !group.job_finished && group.pods.empty();
      at = empty ? groups_.erase(at) : std::next(at);
    }
    doorbell_.Wait(due - MonotonicNow());
  }
}

Fleet::Group& Fleet::Touch(const std::string& name) {
  Group& group = groups_[name];
  group.due = absl::InfinitePast();
  return group;
}

void Fleet::TakeJob(const Json& job, bool gone) {
  Group& group = Touch(Text(job, "metadata.name"));
  group.job_finished = std::ranges::any_of(At(job, "status.conditions"), [](const Json& condition) {
    const std::string type = Text(condition, "type");
    return (type == "Complete" || type == "Failed") && Text(condition, "status") == "True";
  });
  if (gone) group.job_finished.reset();
  if (!group.attempt) return;
  group.attempt->job_seen = true;
  group.attempt->job_uid = Text(job, "metadata.uid");
}

void Fleet::TakePod(const Json& pod, bool gone) {
  Group& group = Touch(GroupOf(pod));
  const PodStatus status = ReadPod(pod);
  if (group.attempt && pod.contains("status")) group.attempt->last_pod = status;
  if (gone) {
    group.pods.erase(status.name);
  } else {
    group.pods[status.name] = status;
  }
}

void Fleet::TakeEvent(const Json& event, bool gone) {
  const std::string kind = Text(event, "involvedObject.kind");
  std::string name = Text(event, "involvedObject.name");
  // A pod is named after its Job.
  if (kind == "Pod") name = name.substr(0, name.rfind('-'));
  // That one is in the pod's own status for as long as it holds.
  if (gone || !groups_.contains(name) || Text(event, "reason") == "FailedScheduling") return;
  Group& group = Touch(name);
  (kind == "Pod" ? group.pod_warning : group.job_warning) = Printable(Text(event, "message"), 600);
}

void Fleet::TakeCurrency(Kind kind, const absl::Status& status) {
  if (!status.ok()) LOG_EVERY_N_SEC(WARNING, 30) << "following Kubernetes: " << status.message();
  // Events only add detail.
  if (kind == Kind::kEvent) return;
  currency_[kind] = status;
  for (auto& [name, group] : groups_) group.due = absl::InfinitePast();
}

void Fleet::Advance(const std::string& name, Group& group) {
  group.due = absl::InfiniteFuture();
  if (group.attempt && group.attempt->ended) return;
  absl::Status status = currency_[Kind::kJob];
  status.Update(currency_[Kind::kPod]);
  if (status.ok()) {
    status = group.attempt ? Tend(group, *group.attempt) : Remove(name, group);
    if (status.ok()) return;
    LOG_EVERY_N_SEC(WARNING, 30) << "Kubernetes, of " << name << ": " << status.message();
    group.due = MonotonicNow() + kRetryDelay;
  }
  if (!group.attempt) return;
  // A job that is running needs no API.
  Attempt& attempt = *group.attempt;
  const bool runs = attempt.last_pod ? attempt.last_pod->started : attempt.request.had_pod;
  if (!runs || attempt.stopping) Stall(attempt, With("waiting for Kubernetes", status.message()));
}

absl::Status Fleet::Tend(Group& group, Attempt& attempt) {
  if (attempt.last_pod && !attempt.last_pod->node.empty() && attempt.node.empty()) {
    attempt.node = attempt.last_pod->node;
    attempt.request.placed(attempt.node);
  }
  if (attempt.stopping) RETURN_IF_ERROR(Remove(attempt.request.plan.name, group));
  for (const auto& [name, pod] : group.pods) {
    if (!pod.ended) return TendPod(group, attempt, pod);
  }
  const bool job_is_over = group.job_finished.value_or(attempt.job_seen || attempt.request.had_pod);
  if (attempt.stopping || attempt.last_pod || job_is_over) return Conclude(group, attempt);
  if (!group.job_finished) RETURN_IF_ERROR(Create(group, attempt));
  RETURN_IF_ERROR(EnsureSecret(attempt));
  Stall(attempt, With("waiting for Kubernetes to make its pod", group.job_warning));
  return absl::OkStatus();
}

absl::Status Fleet::TendPod(Group& group, Attempt& attempt, const PodStatus& pod) {
  if (!pod.started && !attempt.stopping) RETURN_IF_ERROR(EnsureSecret(attempt));
  Stall(attempt, With(pod.wait, pod.wait_is_vague ? group.pod_warning : ""));
  if (pod.pull == Pull::kFine || attempt.stopping) return absl::OkStatus();
  if (!attempt.pull_deadline) {
    attempt.pull_deadline = MonotonicNow() + blueprint_.settings.pull_timeout;
  }
  group.due = *attempt.pull_deadline;
  if (pod.pull == Pull::kFailing && MonotonicNow() < group.due) return absl::OkStatus();
  attempt.verdict = pod.verdict;
  attempt.stopping = true;
  group.due = absl::InfinitePast();
  return absl::OkStatus();
}

absl::Status Fleet::Create(Group& group, Attempt& attempt) {
  if (MonotonicNow() >= attempt.next_creation) {
    RETURN_IF_ERROR(attempt.request.prepare());
    RETURN_IF_ERROR(Ask([&] {
      const absl::StatusOr<Json> made =
          api_.Create(Kind::kJob, JobManifest(blueprint_, attempt.request.plan));
      if (made.ok()) attempt.job_uid = Text(*made, "metadata.uid");
      return absl::IsAlreadyExists(made.status()) ? absl::OkStatus() : made.status();
    }));
    attempt.has_secret = false;
    attempt.next_creation = MonotonicNow() + kTimeToAppear;
  }
  group.due = attempt.next_creation;
  return absl::OkStatus();
}

absl::Status Fleet::EnsureSecret(Attempt& attempt) {
  if (attempt.has_secret || attempt.job_uid.empty()) return absl::OkStatus();
  const Json secret = SecretManifest(blueprint_, attempt.request.plan, attempt.job_uid);
  const absl::Status made = Ask([&] { return api_.Create(Kind::kSecret, secret).status(); });
  attempt.has_secret = made.ok() || absl::IsAlreadyExists(made);
  return attempt.has_secret ? absl::OkStatus() : made;
}

absl::Status Fleet::Conclude(Group& group, Attempt& attempt) {
  std::optional<PodStatus>& pod = attempt.last_pod;
  // That a watch shows no pod proves nothing: it may be behind.
  if (!pod || !pod->ended) {
    bool alive = false;
    const Query its_own = {
        {"labelSelector", absl::StrCat(kNameLabel, "=", attempt.request.plan.name)}};
    const auto visit = [&](const Json& found) {
      PodStatus status = ReadPod(found);
      alive = alive || !status.ended;
      if (status.ended) pod = std::move(status);
    };
    RETURN_IF_ERROR(Ask([&] { return api_.List(Kind::kPod, its_own, visit).status(); }));
    if (alive) {
      group.due = MonotonicNow() + kTimeToCatchUp;
      return absl::OkStatus();
    }
  }
  attempt.ended = true;
  if (!attempt.verdict && pod) attempt.verdict = pod->verdict;
  attempt.request.ended(attempt.verdict.value_or(
      Lost(attempt.stopping ? "it was stopped before it could start" : "its Job was removed", "")));
  return absl::OkStatus();
}

absl::Status Fleet::Remove(const std::string& name, Group& group) {
  const auto remove = [&](Kind kind, const std::string& object, const Json& options) {
    if (group.deleted.contains(object)) return absl::OkStatus();
    RETURN_IF_ERROR(Ask([&] { return api_.Delete(kind, object, options); }));
    group.deleted.insert(object);
    return absl::OkStatus();
  };
  if (group.job_finished) {
    RETURN_IF_ERROR(remove(Kind::kJob, name, {{"propagationPolicy", "Background"}}));
  }
  // With 0 the API would forget the pod at once, without waiting for its processes.
  for (const auto& [pod, status] : group.pods) {
    RETURN_IF_ERROR(remove(Kind::kPod, pod, {{"gracePeriodSeconds", 1}}));
  }
  return absl::OkStatus();
}

absl::Status Fleet::Ask(absl::FunctionRef<absl::Status()> call) {
  if (MonotonicNow() < outage_end_) return outage_;
  absl::Status status = call();
  if (absl::IsUnavailable(status)) {
    outage_ = status;
    outage_end_ = MonotonicNow() + kRetryDelay / 2;
  }
  return status;
}

}  // namespace trainshed::server::kubernetes
