add_subdirectory(gpu)

trainshed_library(server_machine
  SOURCES allocation.cc capped_child.cc container_limit.cc gpu_inventory.cc host_probe.cc
          host_record.cc login_session.cc park_trials.cc
  DEPS server_gpu server_store)
