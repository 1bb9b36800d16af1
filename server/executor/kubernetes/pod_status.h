// What a pod's status means for its attempt.
#pragma once

#include <string>

#include "absl/time/time.h"
#include "base/cause.h"
#include "server/executor/kubernetes/json.h"

namespace trainshed::server::kubernetes {

// Why an attempt ended, as far as Kubernetes knows.
struct Verdict {
  Cause cause = Cause::kWorkerLost;
  std::string summary;
  std::string advice;
  // Kubernetes' own words. Empty if it saw nothing amiss.
  std::string evidence;
  absl::Duration run_time;
};

// `how` is a clause, such as "its pod was deleted".
Verdict Lost(std::string_view how, std::string evidence);

enum class Pull {
  kFine,
  // Pulling the job's image has failed, but may yet work.
  kFailing,
  kHopeless,
};

struct PodStatus {
  std::string name;
  // Empty until it is placed.
  std::string node;
  // The job's container has been started.
  bool started = false;
  // None of its containers runs, or ever will.
  bool ended = false;
  // It is to go. Only its node can confirm that it has.
  bool deleted = false;
  // What it waits for. Empty while the job's container runs.
  std::string wait;
  // `wait` gives no cause, so an event may say more.
  bool wait_is_vague = false;
  Pull pull = Pull::kFine;
  // What to say if it goes no further than this.
  Verdict verdict;
};

PodStatus ReadPod(const Json& pod);

}  // namespace trainshed::server::kubernetes
