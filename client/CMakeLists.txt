trainshed_library(client
  SOURCES checkout.cc client.cc client_config.cc endpoint.cc fetch.cc ignore_rules.cc job_channel.cc
          job_state.cc named_files.cc network_failure.cc private_server.cc transfer.cc
          upload_plan.cc
  DEPS base_rpc)

# Everything of the CLI but main(), so that tests can link it.
trainshed_library(client_cli
  SOURCES cli/arguments.cc cli/commands.cc cli/completion.cc cli/completion_commands.cc
          cli/console.cc cli/dashboard_command.cc cli/file_commands.cc cli/fit_command.cc
          cli/fit_flags.cc cli/format.cc cli/group_commands.cc cli/job_commands.cc cli/job_flags.cc
          cli/login_commands.cc cli/narrator.cc cli/own_input.cc cli/raw_terminal.cc
          cli/reach_commands.cc cli/run_signals.cc cli/server_commands.cc cli/session.cc
          cli/table.cc cli/user_commands.cc
  DEPS base_json client CLI11::CLI11)
# Optimising CLI11 takes the compiler far longer than it could ever save.
set_source_files_properties(cli/arguments.cc PROPERTIES COMPILE_OPTIONS -Og)

trainshed_program(trainshed
  SOURCES cli/main.cc
  DEPS client_cli absl::log_globals absl::log_initialize)
