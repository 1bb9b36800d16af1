// Shares the host's CPUs among the jobs that are bound by them.
#pragma once

#include "scheduler/host/host.h"

namespace trainshed::scheduler {

struct CpuOffer {
  // It is known to be bound by the CPU, and running jobs keep all of them busy.
  bool waits = false;
  // How many CPUs those jobs keep busy.
  double load = 0;
  // These two are as in Attempt::threads and Run::expected_cpus.
  int threads = 0;
  double expected = 0;
};

// For an attempt with no GPU, and with a host budget of `budget`.
CpuOffer CpuOfferFor(const Host& host, const Entry& entry, Bytes budget);

}  // namespace trainshed::scheduler
