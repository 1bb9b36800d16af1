add_subdirectory(kubernetes)

trainshed_library(server_local
  SOURCES local/cgroup_root.cc local/executor.cc local/worker_factory.cc local/worker_process.cc
  DEPS server_users absl::cleanup)
