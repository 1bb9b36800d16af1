cmake_minimum_required(VERSION 3.28)
project(trainshed VERSION 0.1.0 LANGUAGES C CXX)

set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_EXTENSIONS OFF)
set(CMAKE_CXX_SCAN_FOR_MODULES OFF)
set(CMAKE_EXPORT_COMPILE_COMMANDS ON)
set(CMAKE_RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/bin)

# Left to the packages below, the flag appears only on a second configure, which then rebuilds all.
set(THREADS_PREFER_PTHREAD_FLAG ON)
find_package(Threads REQUIRED)
find_package(absl CONFIG REQUIRED)
find_package(Protobuf CONFIG REQUIRED)
find_package(gRPC CONFIG REQUIRED)
find_package(RocksDB CONFIG REQUIRED)
find_package(re2 CONFIG REQUIRED)
find_package(OpenSSL REQUIRED)
find_package(CLI11 CONFIG REQUIRED)
find_package(nlohmann_json CONFIG REQUIRED)

# cpp-httplib is one header whose classes depend on these settings, so all its users must agree on
# them. Browsers put all of a host's cookies on one line.
add_library(httplib INTERFACE)
target_compile_definitions(httplib INTERFACE CPPHTTPLIB_OPENSSL_SUPPORT
                                             CPPHTTPLIB_HEADER_MAX_LENGTH=32768)
target_link_libraries(httplib INTERFACE OpenSSL::SSL)

include(cmake/Targets.cmake)

add_subdirectory(proto)
add_subdirectory(base)
add_subdirectory(scheduler)
add_subdirectory(worker)
add_subdirectory(server)
add_subdirectory(client)

option(BUILD_TESTING "Build the tests" ON)
if(BUILD_TESTING)
  enable_testing()
  add_subdirectory(benchmarks/peak)
add_subdirectory(benchmarks/trace)
  add_subdirectory(tests)
endif()
