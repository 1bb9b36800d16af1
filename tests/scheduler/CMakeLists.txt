trainshed_test(scheduler_test
  SOURCES awaited_memory_test.cc cluster_pool_test.cc cpu_share_test.cc fair_share_test.cc
          gpu_placement_test.cc
          gpu_recovery_test.cc liveness_test.cc make_way_test.cc parking_test.cc
          scheduler_test.cc similar_jobs_test.cc trace_test.cc
  DEPS scheduler_pools trace_replay absl::overload)

trainshed_test(simulation_test
  SOURCES simulation/attempts.cc simulation/checker.cc simulation/gang_simulation_test.cc
          simulation/simulation.cc simulation/simulation_test.cc
  DEPS scheduler_pools absl::overload)
target_compile_options(simulation_test PRIVATE -O1)
