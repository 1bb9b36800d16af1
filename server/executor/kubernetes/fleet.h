#pragma once

#include <functional>
#include <map>
#include <memory>
#include <optional>
#include <set>
#include <string>
#include <thread>
#include <vector>

#include "absl/synchronization/mutex.h"
#include "base/doorbell.h"
#include "server/executor/kubernetes/api.h"
#include "server/executor/kubernetes/manifest.h"
#include "server/executor/kubernetes/mirror.h"
#include "server/executor/kubernetes/pod_status.h"

namespace trainshed::server::kubernetes {

// Keeps one server's Jobs in line with its attempts: it makes those that are missing, follows their
// pods, and removes every other. It stores nothing, so a new one adopts what an old one made.
// Thread-safe; no method waits for the API.
class Fleet {
 public:
  // One worker. Its functions are called on the fleet's thread, with no lock held.
  struct PodRequest {
    // The same for all workers of an attempt.
    PodPlan plan;
    int rank = 0;
    // A trainshed.v1.Assignment.
    std::string assignment;
    // It is known to have had a pod, so it never gets another.
    bool had_pod = false;
    // Comes before the Job is made, and is repeated after an error.
    std::function<absl::Status()> prepare;
    // What it waits for. Empty once it runs.
    std::function<void(std::string)> stalled;
    std::function<void(std::string node)> placed;
    // Called once, when no container of it is left.
    std::function<void(Verdict)> ended;
  };

  Fleet(const ApiAccess& access, Blueprint blueprint);
  ~Fleet() { Close(); }

  // Every attempt that is alive must have been started by now, or its Job is removed.
  void Open();
  // Leaves the pods running.
  void Close();

  // An attempt's Job is made once all of its workers have been started.
  void Start(PodRequest request);
  // These take the plan's name.
  void Stop(std::string name, int rank);
  void Release(std::string name);

 private:
  struct Worker {
    PodRequest request;
    std::optional<PodStatus> last_pod;
    std::optional<absl::Time> pull_deadline;
    bool stopping = false;
    // Why the fleet itself is stopping it.
    std::optional<Verdict> verdict;
    // As last reported.
    std::string node;
    std::string stall;
    bool ended = false;
  };

  struct Attempt {
    // By rank. Those that had ended under an earlier server are missing.
    std::map<int, Worker> workers;
    // Empty until its Job has been made or seen.
    std::string job_uid;
    absl::Time next_creation = absl::InfinitePast();
    bool job_seen = false;
    bool has_secret = false;
  };

  // All that goes by one name.
  struct Group {
    std::string name;
    Attempt attempt;
    // Unset: there is no Job. Otherwise whether Kubernetes is done with it.
    std::optional<bool> job_finished;
    // Why the Job makes no pods, if it is suspended.
    std::string suspension;
    // By rank, and then by name.
    std::map<int, std::map<std::string, PodStatus>> pods;
    // The latest warnings about the Job, and about one of its pods.
    std::string job_warning;
    std::string pod_warning;
    // The names of those that the API has agreed to delete.
    std::set<std::string> deleted;
    absl::Time due = absl::InfiniteFuture();
  };

  void Post(std::function<void()> task);
  void Follow(Kind kind, Query selector, void (Fleet::*take)(const Json&, bool));
  void Run();

  void TakeJob(const Json& job, bool gone);
  void TakePod(const Json& pod, bool gone);
  void TakeEvent(const Json& event, bool gone);
  void TakeCurrency(Kind kind, const absl::Status& status);
  Group& Touch(const std::string& name);
  void AdvanceBy(Group& group, absl::Time time);

  void Advance(Group& group);
  absl::Status Tend(Group& group, Worker& worker);
  absl::Status TendPod(Group& group, Worker& worker, const PodStatus& pod);
  absl::Status Create(Group& group, const PodRequest& request);
  absl::Status EnsureSecret(Attempt& attempt);
  absl::Status Conclude(Group& group, Worker& worker);
  // Deletes the pods of one rank, or else the Job with all of them.
  absl::Status Remove(Group& group, std::optional<int> rank);
  // Makes the call, unless another has just found the API away.
  absl::Status Ask(absl::FunctionRef<absl::Status()> call);

  const ApiAccess access_;
  const Blueprint blueprint_;
  Doorbell doorbell_;
  absl::Mutex mutex_;
  std::vector<std::function<void()>> tasks_ ABSL_GUARDED_BY(mutex_);
  std::vector<std::unique_ptr<Mirror>> mirrors_;

  // Only the fleet's thread touches these while it runs.
  Api api_;
  std::map<std::string, Group> groups_;
  // Each group that has a `due` time, so that news of one pod costs the others nothing.
  std::set<std::pair<absl::Time, std::string>> agenda_;
  // Whether what is known of Jobs, and of pods, is up to date.
  std::map<Kind, absl::Status> currency_;
  absl::Status outage_;
  absl::Time outage_end_ = absl::InfinitePast();
  bool closing_ = false;

  std::thread thread_;
};

}  // namespace trainshed::server::kubernetes
