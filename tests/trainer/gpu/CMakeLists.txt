add_subdirectory(host)

file(GLOB sources CONFIGURE_DEPENDS *.cc)
trainshed_test(trainer_gpu_test
  SOURCES ${sources}
  DEPS host_gpu trainer_engine trainer_gpu_check)
target_compile_definitions(trainer_gpu_test PRIVATE
  HOST_GPU_FOLDER="${PROJECT_BINARY_DIR}/tests/host-gpu")
add_dependencies(trainer_gpu_test host_plugins)
