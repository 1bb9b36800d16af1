set(messages
    trainshed/v1/spec.proto
    trainshed/v1/job.proto
    trainshed/v1/blob_service.proto
    trainshed/v1/channel_service.proto
    trainshed/v1/dashboard_service.proto
    trainshed/v1/file_service.proto
    trainshed/v1/job_service.proto
    trainshed/v1/user_service.proto
    trainshed/v1/worker_service.proto)
set(services ${messages})
list(FILTER services INCLUDE REGEX _service)

# All that a linter needs built before it can read the project's sources.
add_custom_target(generated_headers)

function(proto_library name)
  add_library(${name} STATIC)
  add_dependencies(generated_headers ${name})
  target_include_directories(${name} SYSTEM PUBLIC ${CMAKE_CURRENT_BINARY_DIR})
  target_compile_options(${name} PRIVATE -O1)
  # Every file of messages has the same private names.
  if(NOT "grpc" IN_LIST ARGN)
    set_target_properties(${name} PROPERTIES UNITY_BUILD OFF)
  endif()
  protobuf_generate(TARGET ${name} IMPORT_DIRS ${CMAKE_CURRENT_SOURCE_DIR} ${ARGN})
endfunction()

# The messages stand apart from the stubs, so that most code never sees a gRPC header.
proto_library(proto_messages PROTOS ${messages})
target_link_libraries(proto_messages PUBLIC protobuf::libprotobuf)

proto_library(proto_services PROTOS ${services} LANGUAGE grpc
              GENERATE_EXTENSIONS .grpc.pb.h .grpc.pb.cc
              PLUGIN "protoc-gen-grpc=$<TARGET_FILE:gRPC::grpc_cpp_plugin>")
target_link_libraries(proto_services PUBLIC proto_messages gRPC::grpc++)

proto_library(proto_records PROTOS trainshed/store/v1/job_files.proto
                                   trainshed/store/v1/records.proto)
target_link_libraries(proto_records PUBLIC proto_messages)

proto_library(proto_events PROTOS tensorboard/event.proto)
target_link_libraries(proto_events PUBLIC protobuf::libprotobuf)

# Nothing refers to its code, so link it as a whole archive.
proto_library(proto_health PROTOS grpc/health/v1/health.proto)
target_link_libraries(proto_health PUBLIC protobuf::libprotobuf)
