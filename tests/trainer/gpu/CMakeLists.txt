add_subdirectory(host)

trainshed_test(trainer_gpu_test
  SOURCES attention_plan_test.cc backend_test.cc bfloat16_test.cc host_runtime_test.cc
          long_index_test.cc parity_test.cc
  DEPS host_gpu trainer_engine trainer_gpu_check)
target_compile_definitions(trainer_gpu_test PRIVATE
  HOST_GPU_FOLDER="${PROJECT_BINARY_DIR}/tests/host-gpu")
add_dependencies(trainer_gpu_test host_plugins)
