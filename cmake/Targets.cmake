# How every target of the project is declared and compiled.

set(TRAINSHED_SANITIZER "" CACHE STRING "address (with undefined), thread, or empty")
if(TRAINSHED_SANITIZER STREQUAL "address")
  # The prebuilt Abseil has no sanitizer, so its containers must keep their ordinary layout; and
  # with the null checks on, its constant expressions do not compile.
  add_compile_definitions(NDEBUG_SANITIZER)
  add_compile_options(-fsanitize=address,undefined -fno-sanitize-recover=all
                      -fno-sanitize=null,nonnull-attribute,returns-nonnull-attribute)
  add_link_options(-fsanitize=address,undefined)
elseif(TRAINSHED_SANITIZER STREQUAL "thread")
  add_compile_definitions(NDEBUG_SANITIZER)
  add_compile_options(-fsanitize=thread)
  add_link_options(-fsanitize=thread)
elseif(TRAINSHED_SANITIZER)
  message(FATAL_ERROR "TRAINSHED_SANITIZER must be address, thread or empty")
endif()

# Each shared library costs start-up time, which is most of a submit's latency.
add_link_options(LINKER:--as-needed)

# Most of a file's compile time goes on the libraries' headers and templates, so a target's files are
# compiled in batches. They must therefore give their private names different spellings. A file with
# options of its own is compiled alone. clang-tidy reads each file alone, and finds a missing #include.
set(CMAKE_UNITY_BUILD ON CACHE BOOL "Compile each target's files in batches")
set(CMAKE_UNITY_BUILD_BATCH_SIZE 10)

function(_trainshed_configure target)
  target_include_directories(${target} PUBLIC ${PROJECT_SOURCE_DIR})
  target_compile_options(${target} PRIVATE -Wall -Wextra -Wshadow -Wconversion -Werror
                         -Wno-sign-conversion -Wno-missing-field-initializers
                         # It takes the files of a batch for headers.
                         -Wno-subobject-linkage)
endfunction()

# trainshed_library(NAME SOURCES files... DEPS targets...)
function(trainshed_library name)
  cmake_parse_arguments(PARSE_ARGV 1 arg "" "" "SOURCES;DEPS")
  add_library(${name} STATIC ${arg_SOURCES})
  target_link_libraries(${name} PUBLIC ${arg_DEPS})
  _trainshed_configure(${name})
endfunction()

# All that `cmake --install` needs.
add_custom_target(installed)

# trainshed_program(NAME SOURCES files... DEPS targets...): an installed executable.
function(trainshed_program name)
  cmake_parse_arguments(PARSE_ARGV 1 arg "" "" "SOURCES;DEPS")
  add_executable(${name} ${arg_SOURCES})
  target_link_libraries(${name} PRIVATE ${arg_DEPS})
  _trainshed_configure(${name})
  install(TARGETS ${name} RUNTIME DESTINATION bin)
  add_dependencies(installed ${name})
endfunction()

# trainshed_preload(NAME SOURCES files...): an installed library that is loaded into other people's
# programs, so it has no sanitizer, no C++ runtime and no library path of its own. It needs a folder
# to itself, with an exports.map.
function(trainshed_preload name)
  cmake_parse_arguments(PARSE_ARGV 1 arg "" "" "SOURCES")
  set_directory_properties(PROPERTIES COMPILE_OPTIONS "" LINK_OPTIONS "")
  find_program(PATCHELF patchelf REQUIRED)
  set(exports ${CMAKE_CURRENT_SOURCE_DIR}/exports.map)
  add_library(${name} MODULE ${arg_SOURCES})
  _trainshed_configure(${name})
  target_compile_options(${name} PRIVATE -O2 -fno-exceptions -fno-rtti -fvisibility=hidden
                         -ftls-model=initial-exec)
  target_link_libraries(${name} PRIVATE ${CMAKE_DL_LIBS})
  target_link_options(${name} PRIVATE -nostdlib++ -static-libgcc
                      LINKER:--as-needed,-z,defs,-z,now,-Bsymbolic,--version-script=${exports})
  set_target_properties(${name} PROPERTIES
    UNITY_BUILD OFF
    LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/lib/trainshed
    LINK_DEPENDS ${exports}
    SKIP_BUILD_RPATH ON)
  # The compiler itself adds the toolchain's path to whatever it links.
  add_custom_command(TARGET ${name} POST_BUILD
                     COMMAND ${PATCHELF} --remove-rpath $<TARGET_FILE:${name}>)
  install(TARGETS ${name} LIBRARY DESTINATION lib/trainshed)
endfunction()

# trainshed_test(NAME [LABEL label] SOURCES files... DEPS targets...): a GoogleTest executable.
function(trainshed_test name)
  cmake_parse_arguments(PARSE_ARGV 1 arg "" "LABEL" "SOURCES;DEPS")
  add_executable(${name} ${arg_SOURCES})
  target_link_libraries(${name} PRIVATE ${arg_DEPS} GTest::gmock_main)
  _trainshed_configure(${name})
  set_target_properties(${name} PROPERTIES RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/tests)
  # Optimising GoogleTest's macros takes far longer than running them.
  target_compile_options(${name} PRIVATE -O0)
  if(NOT arg_LABEL)
    set(arg_LABEL ${name})
  endif()
  gtest_discover_tests(${name} DISCOVERY_MODE PRE_TEST PROPERTIES TIMEOUT 900 LABELS ${arg_LABEL})
endfunction()
