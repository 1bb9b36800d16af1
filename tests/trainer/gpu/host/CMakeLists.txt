# The host build: both plug-ins as g++ compiles them, and the runtime and BLAS library that they
# run on. Never installed.
# These include little, so batches would gain nothing.
set(CMAKE_UNITY_BUILD OFF)

find_package(dnnl CONFIG REQUIRED)

function(host_gpu_library name)
  add_library(${name} SHARED ${ARGN})
  _trainshed_configure(${name})
  # Even under a sanitizer, since each kernel's every thread runs here.
  target_compile_options(${name} PRIVATE -O2 -fno-semantic-interposition)
  set_target_properties(${name} PROPERTIES
    LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/tests/host-gpu)
endfunction()

host_gpu_library(host_gpu blas.cc driver.cc error_names.cc fibers.cc memory.cc runtime.cc)
target_link_libraries(host_gpu PRIVATE DNNL::dnnl ${CMAKE_DL_LIBS})

add_custom_target(host_plugins)
foreach(vendor cuda hip)
  host_gpu_library(host_${vendor} ${PROJECT_SOURCE_DIR}/worker/trainer/gpu/plugin/plugin.cc)
  set_target_properties(host_${vendor} PROPERTIES
    OUTPUT_NAME trainshed-${vendor} CXX_VISIBILITY_PRESET hidden)
  target_include_directories(host_${vendor} PRIVATE include)
  target_compile_definitions(host_${vendor} PRIVATE TRAINSHED_VERSION="${PROJECT_VERSION}")
  target_link_libraries(host_${vendor} PRIVATE host_gpu ${CMAKE_DL_LIBS})
  add_dependencies(host_plugins host_${vendor})
endforeach()
target_compile_definitions(host_hip PRIVATE TRAINSHED_HIP=6)
