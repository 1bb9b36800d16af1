trainshed_library(server_gpu
  SOURCES poller.cc probe_process.cc report.cc watcher.cc
  DEPS base absl::cleanup)

trainshed_library(server_gpu_probe
  SOURCES probe/amd.cc probe/nvidia.cc probe/open_files.cc probe/reader.cc
  DEPS server_gpu ${CMAKE_DL_LIBS})
find_path(NVIDIA_HEADERS nvml.h PATH_SUFFIXES targets/x86_64-linux/include REQUIRED)
target_include_directories(server_gpu_probe SYSTEM PRIVATE ${NVIDIA_HEADERS})

trainshed_program(trainshed-gpu-probe SOURCES probe/main.cc DEPS server_gpu_probe)
