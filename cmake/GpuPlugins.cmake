# Builds the plug-in of each GPU toolkit that is present, in lib/trainshed/. `gpu_plugins` is all of
# them. No program depends on one. `./dev plugins` installs the toolkits that are missing.

set(TRAINSHED_CUDA_ARCHITECTURES all-major CACHE STRING "What nvcc's -arch takes")
set(TRAINSHED_HIP_ARCHITECTURES
    gfx906 gfx908 gfx90a gfx942 gfx950 gfx1030 gfx1100 gfx1101 gfx1102 gfx1151 gfx1200 gfx1201
    CACHE STRING "Those that the compiler does not know are left out")
set(TRAINSHED_HIP_ENVIRONMENT "" CACHE PATH "Without hipcc: the prefix of environments/hip.yml")
set(TRAINSHED_HIP_HEADERS "" CACHE PATH "Without hipcc: the folder that holds hip/hip_runtime.h")

add_custom_target(gpu_plugins ALL)
add_dependencies(installed gpu_plugins)
if(TRAINSHED_SANITIZER)
  return()
endif()

set(plugin_source ${PROJECT_SOURCE_DIR}/worker/trainer/gpu/plugin/plugin.cc)
set(plugin_flags -std=c++20 -O3 -shared -I${PROJECT_SOURCE_DIR}
                 "-DTRAINSHED_VERSION=\"${PROJECT_VERSION}\"")
find_program(TRAINSHED_PATCHELF patchelf REQUIRED)

# _trainshed_plugin(VENDOR COMPILE words... [PATCH words...])
function(_trainshed_plugin vendor)
  cmake_parse_arguments(PARSE_ARGV 1 arg "" "" "COMPILE;PATCH")
  set(plugin ${PROJECT_BINARY_DIR}/lib/trainshed/libtrainshed-${vendor}.so)
  # The compilers' own lists of headers are unreliable when there are many architectures.
  file(GLOB_RECURSE headers ${PROJECT_SOURCE_DIR}/worker/trainer/gpu/kernels/*.h
       ${PROJECT_SOURCE_DIR}/worker/trainer/gpu/plugin/*.h
       ${PROJECT_SOURCE_DIR}/worker/trainer/gpu/abi.h
       ${PROJECT_SOURCE_DIR}/worker/trainer/backend/*.h)
  if(arg_PATCH)
    set(patch COMMAND ${TRAINSHED_PATCHELF} ${arg_PATCH} ${plugin})
  endif()
  add_custom_command(OUTPUT ${plugin}
    COMMAND ${CMAKE_COMMAND} -E make_directory ${PROJECT_BINARY_DIR}/lib/trainshed
    COMMAND ${arg_COMPILE} -o ${plugin}
    ${patch}
    DEPENDS ${plugin_source} ${headers}
    COMMENT "Building the ${vendor} plug-in"
    VERBATIM)
  add_custom_target(trainshed-${vendor} DEPENDS ${plugin})
  add_dependencies(gpu_plugins trainshed-${vendor})
  install(FILES ${plugin} DESTINATION lib/trainshed)
endfunction()

# An older nvcc refuses our g++.
function(_trainshed_recent_nvcc valid nvcc)
  execute_process(COMMAND ${nvcc} --version OUTPUT_VARIABLE words ERROR_QUIET)
  if(NOT words MATCHES "release ([0-9]+\\.[0-9]+)" OR CMAKE_MATCH_1 VERSION_LESS 12.8)
    set(${valid} FALSE PARENT_SCOPE)
  endif()
endfunction()

find_program(TRAINSHED_NVCC nvcc PATHS /usr/local/cuda/bin VALIDATOR _trainshed_recent_nvcc)
if(EXISTS "${TRAINSHED_NVCC}")
  # The runtime is linked statically, and finds the driver by itself.
  _trainshed_plugin(cuda
    COMPILE ${TRAINSHED_NVCC} -x cu ${plugin_flags} ${plugin_source} -ccbin ${CMAKE_CXX_COMPILER}
            -arch=${TRAINSHED_CUDA_ARCHITECTURES} -Wno-deprecated-gpu-targets -Werror all-warnings
            -cudart static -Xcompiler -fPIC,-fvisibility=hidden,-s
    PATCH --remove-rpath)
endif()

find_program(TRAINSHED_HIPCC hipcc PATHS /opt/rocm/bin)
if(EXISTS "${TRAINSHED_HIPCC}")
  set(hip_compiler ${CMAKE_COMMAND} -E env HIP_PLATFORM=amd ${TRAINSHED_HIPCC})
  set(hip_flags -DTRAINSHED_HIP=HIP_VERSION_MAJOR)
elseif(EXISTS "${TRAINSHED_HIP_ENVIRONMENT}" AND EXISTS "${TRAINSHED_HIP_HEADERS}")
  # What hipcc would run, with our own C library so that the plug-in loads wherever the programs do.
  # The headers are older than the runtime; the plug-in uses nothing that changed in between.
  set(rocm ${TRAINSHED_HIP_ENVIRONMENT})
  cmake_path(GET CMAKE_CXX_COMPILER PARENT_PATH gcc)
  set(hip_compiler ${rocm}/bin/clang++-19 --rocm-path=${rocm} --hip-version=6.3.0
      --rocm-device-lib-path=${rocm}/lib/amdgcn/bitcode --target=x86_64-conda-linux-gnu
      --gcc-toolchain=${gcc}/.. --sysroot=${gcc}/../x86_64-conda-linux-gnu/sysroot)
  set(hip_flags -DTRAINSHED_HIP=6 -isystem ${TRAINSHED_HIP_HEADERS} -Werror -fuse-ld=lld
      -L${rocm}/lib -lamdhip64)
  set(hip_patch PATCH --set-rpath /opt/rocm/lib)
endif()

if(hip_compiler)
  string(SHA1 question "${hip_compiler} ${TRAINSHED_HIP_ARCHITECTURES}")
  if(NOT DEFINED TRAINSHED_HIP_TARGETS_${question})
    foreach(architecture IN LISTS TRAINSHED_HIP_ARCHITECTURES)
      # The driver alone knows whether it has the processor and its device libraries.
      execute_process(COMMAND ${hip_compiler} -x hip --offload-arch=${architecture}
                              -fdriver-only -c ${plugin_source}
                      RESULT_VARIABLE failed OUTPUT_QUIET ERROR_QUIET)
      if(NOT failed)
        list(APPEND targets --offload-arch=${architecture})
      endif()
    endforeach()
    set(TRAINSHED_HIP_TARGETS_${question} "${targets}" CACHE INTERNAL "")
  endif()
  if(TRAINSHED_HIP_TARGETS_${question})
    _trainshed_plugin(hip
      COMPILE ${hip_compiler} -x hip ${plugin_flags} ${plugin_source} ${hip_flags}
              ${TRAINSHED_HIP_TARGETS_${question}} -fPIC -fvisibility=hidden -s
      ${hip_patch})
  else()
    message(WARNING "The HIP compiler builds for none of ${TRAINSHED_HIP_ARCHITECTURES}")
  endif()
endif()
