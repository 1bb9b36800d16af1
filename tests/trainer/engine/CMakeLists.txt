trainshed_test(trainer_engine_test
  SOURCES convolution_options_test.cc graph_passes_test.cc plan_test.cc random_test.cc
          recomputation_test.cc
  DEPS trainer_engine)
target_compile_definitions(trainer_engine_test PRIVATE
  MODELS_FOLDER="${PROJECT_SOURCE_DIR}/tools/gpu_check/models")
