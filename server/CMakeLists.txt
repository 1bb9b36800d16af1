add_subdirectory(gpu)
add_subdirectory(kubernetes)
add_subdirectory(web)

trainshed_library(server_store
  SOURCES ids.cc store/blob_store.cc store/commit_mark.cc store/disk_reserve.cc store/log_store.cc
          store/store.cc
  DEPS base_rpc proto_records scheduler absl::synchronization RocksDB::rocksdb-shared)

trainshed_library(server_users
  SOURCES users/accounts.cc users/catalog.cc users/users.cc
  DEPS server_store)

trainshed_library(server_network
  SOURCES certificate.cc network.cc
  DEPS server_store)

trainshed_library(server_settings
  SOURCES flags.cc kubernetes/flags.cc setting_table.cc
  DEPS server_store CLI11::CLI11)

trainshed_library(server_planner
  SOURCES jobs/capped_child.cc jobs/planner.cc
  DEPS server_users absl::cleanup nlohmann_json::nlohmann_json)

trainshed_library(server_jobs
  SOURCES allocation.cc container_limit.cc credentials.cc gpu_pool.cc host_probe.cc
          jobs/code_snapshot.cc jobs/coordinator.cc jobs/coordinator_attempts.cc
          jobs/device_views.cc jobs/intake.cc jobs/janitor.cc jobs/job_files.cc
          jobs/job_files_inherited.cc jobs/likeness.cc jobs/live_jobs.cc jobs/log_cursor.cc
          jobs/records.cc jobs/resume.cc jobs/spec.cc login_session.cc
  DEPS server_gpu server_planner absl::overload)

trainshed_library(server_executor
  SOURCES executor/cgroup_root.cc executor/local_executor.cc executor/worker_factory.cc
          executor/worker_process.cc
  DEPS server_users absl::cleanup)

trainshed_library(server_rpc
  SOURCES rpc/blob_service.cc rpc/caller.cc rpc/channel_service.cc rpc/dashboard_service.cc
          rpc/file_service.cc rpc/job_service.cc
          rpc/listener.cc rpc/stream_hub.cc rpc/user_service.cc rpc/views.cc rpc/worker_service.cc
  DEPS server_history server_jobs server_network absl::random_random gRPC::grpc++_reflection "$<LINK_LIBRARY:WHOLE_ARCHIVE,proto_health>")

trainshed_program(trainshed-server
  SOURCES daemon.cc host_record.cc main.cc server.cc
  DEPS server_executor server_kubernetes server_rpc server_settings server_web absl::log_globals absl::log_initialize)
add_dependencies(trainshed-server trainshed-gpu-probe)
