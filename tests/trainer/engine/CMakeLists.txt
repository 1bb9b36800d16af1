file(GLOB sources CONFIGURE_DEPENDS *.cc)
trainshed_test(trainer_engine_test
  SOURCES ${sources}
  DEPS trainer_engine)
target_compile_definitions(trainer_engine_test PRIVATE
  MODELS_FOLDER="${PROJECT_SOURCE_DIR}/tools/gpu_check/models")
