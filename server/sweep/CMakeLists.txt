trainshed_library(server_sweep
  SOURCES placeholders.cc points.cc points_file.cc
  DEPS base proto_messages absl::flat_hash_set nlohmann_json::nlohmann_json re2::re2)
