trainshed_program(trainshed-gpu-park
  SOURCES cuda_driver.cc main.cc moves.cc trial.cc
  DEPS guard_tally absl::cleanup ${CMAKE_DL_LIBS})
find_path(NVIDIA_HEADERS nvml.h PATH_SUFFIXES targets/x86_64-linux/include REQUIRED)
target_include_directories(trainshed-gpu-park SYSTEM PRIVATE ${NVIDIA_HEADERS})
