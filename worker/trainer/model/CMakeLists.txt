file(GLOB sources CONFIGURE_DEPENDS *.cc)
trainshed_library(trainer_model
  SOURCES ${sources}
  DEPS trainer_backend nlohmann_json::nlohmann_json)
# It runs once for each job, so optimising it would only slow the build.
target_compile_options(trainer_model PRIVATE -Og)
