add_subdirectory(diagnosis)
add_subdirectory(guard)
add_subdirectory(park)
add_subdirectory(pod)
add_subdirectory(supplied)
add_subdirectory(tracer/preload)
add_subdirectory(trainer)

# What needs neither gRPC nor protobuf.
trainshed_library(worker_watch
  SOURCES gpu/gpu_peak.cc hang_detector.cc memory/cgroup_meter.cc memory/helpers.cc
          memory/memory_files.cc memory/proc_meter.cc memory/survey.cc memory/watchdog.cc
          process/collectives.cc process/cpu_meter.cc process/leftovers.cc process/process_tree.cc
          process/signals.cc process/traffic.cc
  DEPS base re2::re2)

trainshed_library(worker_output
  SOURCES output/log_limit.cc output/log_spool.cc output/loss_watch.cc output/metrics_file.cc
          output/output_pump.cc packages/uv_failure.cc progress/bars.cc progress/event_file.cc
          progress/progress_watch.cc
  DEPS proto_events proto_messages worker_diagnosis absl::bind_front absl::crc32c
       absl::synchronization nlohmann_json::nlohmann_json)

trainshed_program(trainshed-worker
  SOURCES deliver.cc factory.cc hold.cc kernel_deaths.cc main.cc monitor.cc notify.cc prepare.cc
          run.cc step.cc supervisor.cc usage_news.cc
          cache/cache_entry.cc cache/shared_results.cc
          files/areas.cc files/attempt_files.cc files/checkpoints.cc files/chore.cc files/kept.cc
          files/results.cc files/review.cc files/save_names.cc files/workspace.cc files/writes.cc
          gang/barrier.cc gang/gang_watch.cc gang/launchers.cc
          gpu/gpu_environment.cc gpu/gpu_keeper.cc gpu/parker.cc
          link/channel_bridge.cc link/client_channel.cc link/control_channel.cc link/log_shipper.cc
          link/server_link.cc
          packages/packages.cc packages/recipe.cc
          process/copy_paths.cc process/environment.cc process/launch.cc process/preload.cc
          process/python.cc
          reach/descriptors.cc reach/exec_session.cc reach/guests.cc reach/job_door.cc
          reach/piped_input.cc reach/stacks.cc reach/terminal.cc
          tracer/trace.cc
  DEPS base_rpc guard_tally httplib proto_records worker_output worker_pod worker_watch
       absl::log_globals absl::log_initialize)
# Optimising cpp-httplib takes the compiler far longer than it could ever save.
set_source_files_properties(notify.cc PROPERTIES COMPILE_OPTIONS -Og)
add_dependencies(trainshed-worker supplied_packages trainshed-gpu-park trainshed-tracer)
