trainshed_library(server_rpc
  SOURCES blob_service.cc caller.cc certificate.cc channel_service.cc dashboard_service.cc
          file_service.cc job_service.cc listener.cc network.cc stream_hub.cc submits.cc
          user_service.cc views.cc worker_service.cc
  DEPS server_jobs absl::random_random gRPC::grpc++_reflection
       "$<LINK_LIBRARY:WHOLE_ARCHIVE,proto_health>")
