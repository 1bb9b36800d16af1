trainshed_library(server_config
  SOURCES flags.cc kubernetes_flags.cc setting_table.cc
  DEPS server_store CLI11::CLI11)
# Optimising CLI11 takes the compiler far longer than it could ever save.
set_source_files_properties(flags.cc PROPERTIES COMPILE_OPTIONS -Og)
