trainshed_library(scheduler
  SOURCES budget.cc fair_share.cc preemption.cc profiles.cc queue.cc recovery.cc scheduler.cc
          state.cc wait_reason.cc
  DEPS base_values absl::flat_hash_map)

trainshed_library(scheduler_pools
  SOURCES cluster/cluster_pool.cc cluster/gangs.cc host/admission.cc host/cpus.cc host/device.cc
          host/displacement.cc host/eviction.cc host/growth.cc host/host.cc host/host_pool.cc
          host/ledger.cc host/parking.cc host/placement.cc host/shortage.cc
  DEPS scheduler absl::overload)
