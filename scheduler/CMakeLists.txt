trainshed_library(scheduler
  SOURCES budget.cc cluster/cluster_pool.cc fair_share.cc host/device.cc host/eviction.cc host/growth.cc
          host/ledger.cc host/placement.cc host/wait_reason.cc profiles.cc queue.cc recovery.cc
          scheduler.cc state.cc
  DEPS base_values absl::flat_hash_map)
