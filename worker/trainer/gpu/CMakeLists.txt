# All that runs on the host. It needs no toolkit.
file(GLOB sources CONFIGURE_DEPENDS *.cc launch/*.cc)
trainshed_library(trainer_gpu
  SOURCES ${sources}
  DEPS base trainer_backend absl::overload ${CMAKE_DL_LIBS})

file(GLOB sources CONFIGURE_DEPENDS check/parity.cc check/*recipes.cc check/self_check.cc check/trial.cc)
trainshed_library(trainer_gpu_check
  SOURCES ${sources}
  DEPS trainer_cpu trainer_gpu)

trainshed_program(trainshed-trainer-check
  SOURCES check/main.cc
  DEPS trainer_files trainer_gpu_check trainer_model)

include(${PROJECT_SOURCE_DIR}/cmake/GpuPlugins.cmake)
