#include "server/executor/kubernetes/fleet.h"

#include <algorithm>
#include <utility>

#include "absl/log/log.h"
#include "absl/strings/numbers.h"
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

std::string LabelOf(const Json& object, const char* name) {
  // Its name may have dots, which a path would take apart.
  const Json& labels = At(object, "metadata.labels");
  const auto found = labels.find(name);
  return found != labels.end() && found->is_string() ? found->get<std::string>() : "";
}

int RankOf(const Json& pod) {
  int rank = 0;
  return absl::SimpleAtoi(LabelOf(pod, kRankLabel), &rank) ? rank : 0;
}

template <typename Worker>
void Stall(Worker& worker, std::string reason) {
  if (std::exchange(worker.stall, reason) != reason) worker.request.stalled(std::move(reason));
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
    Touch(request.plan.name).attempt.workers.try_emplace(request.rank, Worker{.request = request});
  });
}

void Fleet::Stop(std::string name, int rank) {
  Post([this, name = std::move(name), rank] {
    std::map<int, Worker>& workers = Touch(name).attempt.workers;
    if (const auto found = workers.find(rank); found != workers.end())
      found->second.stopping = true;
  });
}

void Fleet::Release(std::string name) {
  Post([this, name = std::move(name)] { Touch(name).attempt = {}; });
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
    const absl::Time now = MonotonicNow();
    while (!agenda_.empty() && agenda_.begin()->first <= now) {
      const auto found = groups_.find(agenda_.extract(agenda_.begin()).value().second);
      Group& group = found->second;
      group.due = absl::InfiniteFuture();
      Advance(group);
      if (!group.attempt.workers.empty() || group.job_finished || !group.pods.empty()) continue;
      agenda_.erase({group.due, group.name});
      groups_.erase(found);
    }
    doorbell_.Wait(agenda_.empty() ? absl::InfiniteDuration()
                                   : agenda_.begin()->first - MonotonicNow());
  }
}

Fleet::Group& Fleet::Touch(const std::string& name) {
  Group& group = groups_[name];
  group.name = name;
  AdvanceBy(group, absl::InfinitePast());
  return group;
}

void Fleet::AdvanceBy(Group& group, absl::Time time) {
  if (time >= group.due) return;
  agenda_.erase({std::exchange(group.due, time), group.name});
  agenda_.emplace(time, group.name);
}

void Fleet::TakeJob(const Json& job, bool gone) {
  Group& group = Touch(Text(job, "metadata.name"));
  group.job_finished = std::ranges::any_of(At(job, "status.conditions"), [](const Json& condition) {
    const std::string type = Text(condition, "type");
    return (type == "Complete" || type == "Failed") && Text(condition, "status") == "True";
  });
  if (gone) group.job_finished.reset();
  const std::string queue = Printable(LabelOf(job, kKueueLabel));
  group.suspension = At(job, "spec.suspend") != true ? ""
                     : queue.empty() ? "waiting for its Job in Kubernetes, which is suspended"
                                     : "waiting for Kueue to admit it from the queue " + queue;
  group.attempt.job_seen = true;
  group.attempt.job_uid = Text(job, "metadata.uid");
}

void Fleet::TakePod(const Json& pod, bool gone) {
  Group& group = Touch(LabelOf(pod, kNameLabel));
  const int rank = RankOf(pod);
  const PodStatus status = ReadPod(pod);
  const auto worker = group.attempt.workers.find(rank);
  if (worker != group.attempt.workers.end() && pod.contains("status")) {
    worker->second.last_pod = status;
  }
  std::map<std::string, PodStatus>& pods = group.pods[rank];
  if (gone) {
    pods.erase(status.name);
  } else {
    pods[status.name] = status;
  }
  if (pods.empty()) group.pods.erase(rank);
}

void Fleet::TakeEvent(const Json& event, bool gone) {
  const std::string kind = Text(event, "involvedObject.kind");
  std::string name = Text(event, "involvedObject.name");
  // A pod is named after its Job, with its rank if it has one, and then random letters.
  for (int parts = 0; kind == "Pod" && parts < 2 && !groups_.contains(name); ++parts) {
    name = name.substr(0, name.rfind('-'));
  }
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
  for (auto& [name, group] : groups_) AdvanceBy(group, absl::InfinitePast());
}

void Fleet::Advance(Group& group) {
  absl::Status current = currency_[Kind::kJob];
  current.Update(currency_[Kind::kPod]);
  const auto retry_after = [&](absl::Status status) {
    if (status.ok()) return status;
    LOG_EVERY_N_SEC(WARNING, 30) << "Kubernetes, of " << group.name << ": " << status.message();
    AdvanceBy(group, MonotonicNow() + kRetryDelay);
    return status;
  };
  if (group.attempt.workers.empty() && current.ok()) {
    retry_after(Remove(group, std::nullopt)).IgnoreError();
  }
  // After one error, the other workers need not each repeat the call.
  absl::Status status = current;
  for (auto& [rank, worker] : group.attempt.workers) {
    if (worker.ended) continue;
    if (status.ok()) status = retry_after(Tend(group, worker));
    // A job that is running needs no API.
    const bool runs = worker.last_pod ? worker.last_pod->started : worker.request.had_pod;
    if (!status.ok() && (!runs || worker.stopping)) {
      Stall(worker, With("waiting for Kubernetes", status.message()));
    }
  }
}

absl::Status Fleet::Tend(Group& group, Worker& worker) {
  const PodRequest& request = worker.request;
  if (worker.last_pod && !worker.last_pod->node.empty() && worker.node.empty()) {
    worker.node = worker.last_pod->node;
    request.placed(worker.node);
  }
  if (worker.stopping) {
    RETURN_IF_ERROR(
        Remove(group, request.plan.pods == 1 ? std::nullopt : std::optional(request.rank)));
  }
  if (const auto pods = group.pods.find(request.rank); pods != group.pods.end()) {
    for (const auto& [name, pod] : pods->second) {
      if (!pod.ended) return TendPod(group, worker, pod);
    }
  }
  const bool job_is_over = group.job_finished.value_or(group.attempt.job_seen);
  if (worker.stopping || worker.last_pod || request.had_pod || job_is_over) {
    return Conclude(group, worker);
  }
  if (!group.job_finished) RETURN_IF_ERROR(Create(group, request));
  RETURN_IF_ERROR(EnsureSecret(group.attempt));
  Stall(worker, group.suspension.empty()
                    ? With("waiting for Kubernetes to make its pod", group.job_warning)
                    : group.suspension);
  return absl::OkStatus();
}

absl::Status Fleet::TendPod(Group& group, Worker& worker, const PodStatus& pod) {
  if (!pod.started && !worker.stopping) RETURN_IF_ERROR(EnsureSecret(group.attempt));
  Stall(worker, With(pod.wait, pod.wait_is_vague ? group.pod_warning : ""));
  if (pod.pull == Pull::kFine || worker.stopping) return absl::OkStatus();
  if (!worker.pull_deadline) {
    worker.pull_deadline = MonotonicNow() + blueprint_.settings.pull_timeout;
  }
  if (pod.pull == Pull::kFailing && MonotonicNow() < *worker.pull_deadline) {
    AdvanceBy(group, *worker.pull_deadline);
    return absl::OkStatus();
  }
  worker.verdict = pod.verdict;
  worker.stopping = true;
  AdvanceBy(group, absl::InfinitePast());
  return absl::OkStatus();
}

absl::Status Fleet::Create(Group& group, const PodRequest& request) {
  Attempt& attempt = group.attempt;
  const auto is_new = [](const auto& pair) {
    return !pair.second.request.had_pod && !pair.second.ended;
  };
  if (std::ssize(attempt.workers) < request.plan.pods) return absl::OkStatus();
  if (MonotonicNow() >= attempt.next_creation) {
    if (!std::ranges::all_of(attempt.workers, is_new)) return absl::OkStatus();
    RETURN_IF_ERROR(request.prepare());
    RETURN_IF_ERROR(Ask([&] {
      const absl::StatusOr<Json> made =
          api_.Create(Kind::kJob, JobManifest(blueprint_, request.plan));
      if (made.ok()) attempt.job_uid = Text(*made, "metadata.uid");
      return absl::IsAlreadyExists(made.status()) ? absl::OkStatus() : made.status();
    }));
    attempt.has_secret = false;
    attempt.next_creation = MonotonicNow() + kTimeToAppear;
  }
  AdvanceBy(group, attempt.next_creation);
  return absl::OkStatus();
}

absl::Status Fleet::EnsureSecret(Attempt& attempt) {
  const PodPlan& plan = attempt.workers.begin()->second.request.plan;
  if (attempt.has_secret || attempt.job_uid.empty() || std::ssize(attempt.workers) < plan.pods) {
    return absl::OkStatus();
  }
  std::vector<std::string> assignments;
  assignments.reserve(attempt.workers.size());
  for (const auto& [rank, worker] : attempt.workers) {
    assignments.push_back(worker.request.assignment);
  }
  const Json secret = SecretManifest(blueprint_, plan, assignments, attempt.job_uid);
  const absl::Status made = Ask([&] { return api_.Create(Kind::kSecret, secret).status(); });
  attempt.has_secret = made.ok() || absl::IsAlreadyExists(made);
  return attempt.has_secret ? absl::OkStatus() : made;
}

absl::Status Fleet::Conclude(Group& group, Worker& worker) {
  std::optional<PodStatus>& pod = worker.last_pod;
  // That a watch shows no pod proves nothing: it may be behind.
  if (!pod || !pod->ended) {
    bool alive = false;
    std::string selector = absl::StrCat(kNameLabel, "=", group.name);
    if (worker.request.plan.pods > 1) {
      absl::StrAppend(&selector, ",", kRankLabel, "=", worker.request.rank);
    }
    const auto visit = [&](const Json& found) {
      PodStatus status = ReadPod(found);
      alive = alive || !status.ended;
      if (status.ended) pod = std::move(status);
    };
    RETURN_IF_ERROR(
        Ask([&] { return api_.List(Kind::kPod, {{"labelSelector", selector}}, visit).status(); }));
    if (alive) {
      AdvanceBy(group, MonotonicNow() + kTimeToCatchUp);
      return absl::OkStatus();
    }
  }
  worker.ended = true;
  if (!worker.verdict && pod) worker.verdict = pod->verdict;
  worker.request.ended(worker.verdict.value_or(
      Lost(worker.stopping ? "it was stopped before it could start" : "its Job was removed", "")));
  return absl::OkStatus();
}

absl::Status Fleet::Remove(Group& group, std::optional<int> rank) {
  const auto remove = [&](Kind kind, const std::string& object, const Json& options) {
    if (group.deleted.contains(object)) return absl::OkStatus();
    RETURN_IF_ERROR(Ask([&] { return api_.Delete(kind, object, options); }));
    group.deleted.insert(object);
    return absl::OkStatus();
  };
  if (group.job_finished && !rank) {
    RETURN_IF_ERROR(remove(Kind::kJob, group.name, {{"propagationPolicy", "Background"}}));
  }
  for (const auto& [its_rank, pods] : group.pods) {
    if (its_rank != rank.value_or(its_rank)) continue;
    // With 0 the API would forget the pod at once, without waiting for its processes.
    for (const auto& [pod, status] : pods) {
      RETURN_IF_ERROR(remove(Kind::kPod, pod, {{"gracePeriodSeconds", 1}}));
    }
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
