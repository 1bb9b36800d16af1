// Decides when a gang, which is an attempt with several pods, may ask Kubernetes for nodes, and
// when it gives them back.
//
// Kubernetes places pods one by one, so two gangs could each hold part of what the other needs.
// Here only one gang at a time keeps a part while it waits for the rest. Beside it, one more may
// have a brief trial, in case the cluster has room for all of that one at once.
#pragma once

#include <map>
#include <string>
#include <vector>

#include "scheduler/state.h"

namespace trainshed::scheduler {

// Whether nodes that could take each pod of `large` could take one of `small` too, and both do or
// do not have GPUs.
bool HasNoLargerPods(const Attempt& small, int small_cpus, const Attempt& large, int large_cpus);

class Gangs {
 public:
  // `state` must outlive this object. `timeout` is how long a gang keeps only some of its nodes.
  Gangs(State* state, absl::Duration timeout) : state_(*state), timeout_(timeout) {}

  // Why the attempt may not be handed to Kubernetes now, as a phrase for users. Else empty.
  std::string Obstacle(const Job& job, const Attempt& attempt) const;

  // These three follow every attempt, and ignore what is no gang.
  void Open(Entry& entry);
  void Count(Entry& entry, const GangCounted& count);
  void Close(const Entry& entry);

  // One is called before each pass over the queue, and the other after it.
  void GiveBackLateGangs();
  void EndPass();

 private:
  // What a gang asked for. Where it found too little, so would any that is no smaller.
  struct Shape {
    Attempt attempt;
    int cpus = 0;

    bool FitsWithin(const Job& job, const Attempt& other) const;
  };

  // A gang whose workers have not all claimed yet.
  struct Gathering {
    Entry* entry = nullptr;
    // When it was handed over, got its first node, or got its last.
    absl::Time since;
  };

  bool AnyIsQueued() const;
  absl::Duration TrialTime() const;
  void GiveBack(Entry& entry, const std::string& reason);

  State& state_;
  const absl::Duration timeout_;
  std::map<JobId, Gathering> gathering_;
  // Those that lack a node. The first keeps what it gets, and any other is on trial.
  std::vector<JobId> unplaced_;
  // Each list is emptied once every gang that it lets through has had its turn.
  std::vector<Shape> waited_in_vain_;
  std::vector<Shape> tried_in_vain_;
  absl::Time last_wait_end_ = absl::InfinitePast();
  // From then on another trial may find more room.
  absl::Time next_trials_ = absl::InfinitePast();
};

}  // namespace trainshed::scheduler
