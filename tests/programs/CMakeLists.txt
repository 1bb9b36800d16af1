# Run as jobs, or loaded into other programs, so they never have a sanitizer.
set_directory_properties(PROPERTIES COMPILE_OPTIONS "" LINK_OPTIONS "")

add_executable(hog hog.cc)
target_link_options(hog PRIVATE -static -fuse-ld=bfd)
target_link_libraries(hog PRIVATE -Wl,--whole-archive pthread -Wl,--no-whole-archive)

add_library(die_at_sync MODULE die_at_sync.cc)

add_library(nss_lab MODULE nss_lab.cc)
set_target_properties(nss_lab PROPERTIES SUFFIX .so.2)

foreach(target hog die_at_sync nss_lab)
  _trainshed_configure(${target})
  set_target_properties(${target} PROPERTIES RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/tests
                                             LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/tests)
endforeach()
