// Whether the host has room for a job that is ready, and how much the job gets.
#pragma once

#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "scheduler/host/cpus.h"
#include "scheduler/host/host.h"
#include "scheduler/host/placement.h"
#include "scheduler/pool.h"

namespace trainshed::scheduler {

// The host budget and the share of the CPUs of a next attempt.
struct HostOffer {
  BudgetRange range;
  // As in Tenant.
  std::string profile_key;
  // The job waits, for a bounded time, to see how large this running one grows.
  std::optional<JobId> watches;
  CpuOffer cpus;
};

// For an attempt on `gpus`, which may be none.
HostOffer OfferFor(const Host& host, const Entry& entry, const std::vector<Candidate>& gpus);

std::unique_ptr<Pool::Round> BeginHostRound(Host& host);

}  // namespace trainshed::scheduler
