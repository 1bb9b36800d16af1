# What needs neither gRPC nor protobuf.
trainshed_library(kubernetes_objects
  SOURCES json.cc manifest.cc pod_status.cc
  DEPS base nlohmann_json::nlohmann_json)

trainshed_library(server_kubernetes
  SOURCES api.cc executor.cc fleet.cc mirror.cc
  DEPS kubernetes_objects server_store absl::cleanup httplib)
# Optimising cpp-httplib takes the compiler far longer than it could ever save.
set_source_files_properties(api.cc PROPERTIES COMPILE_OPTIONS -Og)
