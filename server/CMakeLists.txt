# Each folder uses only those above it.
add_subdirectory(store)
add_subdirectory(sweep)
add_subdirectory(config)
add_subdirectory(users)
add_subdirectory(executor)
add_subdirectory(machine)
add_subdirectory(jobs)
add_subdirectory(rpc)
add_subdirectory(web)

trainshed_program(trainshed-server
  SOURCES daemon.cc main.cc server.cc
  DEPS scheduler_pools server_config server_kubernetes server_local server_rpc server_web absl::log_globals
       absl::log_initialize)
add_dependencies(trainshed-server trainshed-gpu-probe)
