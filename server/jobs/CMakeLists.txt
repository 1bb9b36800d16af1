trainshed_library(server_planner
  SOURCES planner.cc
  DEPS server_machine server_users absl::cleanup nlohmann_json::nlohmann_json)

trainshed_library(server_jobs
  SOURCES checkout.cc code_snapshot.cc coordinator.cc coordinator_attempts.cc coordinator_gangs.cc
          coordinator_groups.cc coordinator_steps.cc device_views.cc gang_verdict.cc groups.cc
          intake.cc janitor.cc job_files.cc job_files_inherited.cc job_files_live.cc likeness.cc
          live_jobs.cc log_cursor.cc log_tail.cc notifier.cc orders.cc project.cc records.cc
          resume.cc spec.cc
  DEPS server_planner server_sweep absl::overload re2::re2)
