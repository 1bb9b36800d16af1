# Stand-ins for the GPU vendors' libraries. They are loaded into other programs, so they never have a
# sanitizer.
set_directory_properties(PROPERTIES COMPILE_OPTIONS "" LINK_OPTIONS "")

# These include little, so batches would gain nothing.
set(CMAKE_UNITY_BUILD OFF)

find_path(NVIDIA_HEADERS nvml.h PATH_SUFFIXES targets/x86_64-linux/include REQUIRED)

add_library(standin_core STATIC ledger.cc runtime.cc)
_trainshed_configure(standin_core)
set_target_properties(standin_core PROPERTIES POSITION_INDEPENDENT_CODE ON)
target_include_directories(standin_core SYSTEM PUBLIC ${NVIDIA_HEADERS})

add_custom_target(standins)

function(standin_library target file exports)
  add_library(${target} SHARED ${ARGN})
  _trainshed_configure(${target})
  target_link_libraries(${target} PRIVATE standin_core pthread ${CMAKE_DL_LIBS})
  # Like the real ones, they call their own functions and never a preloaded library's.
  target_link_options(${target} PRIVATE -static-libstdc++ -static-libgcc LINKER:-Bsymbolic
                      LINKER:-z,nodelete LINKER:--version-script=${CMAKE_CURRENT_SOURCE_DIR}/${exports})
  set_target_properties(${target} PROPERTIES OUTPUT_NAME ${file}
                        LINK_DEPENDS ${CMAKE_CURRENT_SOURCE_DIR}/${exports})
  add_dependencies(standins ${target})
endfunction()

standin_library(standin_control standin_control exports.map control.cc)
standin_library(standin_cuda cuda exports.map
                cuda_devices.cc cuda_lookup.cc cuda_memory.cc cuda_parking.cc)
standin_library(standin_nvml nvidia-ml exports.map nvml.cc)
standin_library(standin_hip amdhip64 hip.map hip.cc)
standin_library(standin_cudart cudart cudart/exports.map
                cudart/devices.cc cudart/math_libraries.cc cudart/memory.cc cudart/work.cc)
target_include_directories(standin_cudart SYSTEM PRIVATE cudart)
set_target_properties(standin_cudart PROPERTIES SOVERSION 13)
set_target_properties(standin_cuda standin_nvml PROPERTIES SOVERSION 1)
set_target_properties(standin_hip PROPERTIES SOVERSION 6)
