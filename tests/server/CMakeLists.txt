trainshed_test(server_test
  SOURCES coordinator_test.cc files_test.cc gang_verdict_test.cc likeness_test.cc
  DEPS scheduler_pools server_jobs)
trainshed_test(store_test SOURCES store_test.cc DEPS server_jobs)
trainshed_test(sweep_test SOURCES sweep_test.cc DEPS server_sweep)
trainshed_test(planner_test SOURCES planner_test.cc DEPS server_planner)
add_subdirectory(gpu)
