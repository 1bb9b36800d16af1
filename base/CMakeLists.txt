trainshed_library(base_values
  SOURCES cause.cc text.cc units.cc
  DEPS absl::check absl::log absl::status absl::statusor absl::str_format absl::strings absl::time)
target_compile_definitions(base_values PUBLIC TRAINSHED_VERSION="${PROJECT_VERSION}")

trainshed_library(base
  SOURCES account.cc code_fingerprint.cc digest.cc doorbell.cc file.cc file_copy.cc folder.cc
          fork_request.cc home.cc host_memory.cc log_frame.cc process.cc settings_file.cc
          spawn.cc text_file.cc
  DEPS base_values absl::cleanup OpenSSL::Crypto)

trainshed_library(base_rpc
  SOURCES rpc/access_code.cc rpc/blob_client.cc rpc/channel.cc rpc/editable_installs.cc
          rpc/file_client.cc rpc/host_port.cc rpc/job_files.cc rpc/manifest.cc rpc/web_address.cc
  DEPS base proto_services absl::flat_hash_map absl::flat_hash_set re2::re2)

trainshed_library(base_json
  SOURCES rpc/json.cc
  DEPS base proto_messages nlohmann_json::nlohmann_json)
