add_executable(guard_bookkeeper bookkeeper.cc)
target_link_libraries(guard_bookkeeper PRIVATE guard_tally)
_trainshed_configure(guard_bookkeeper)
set_target_properties(guard_bookkeeper PROPERTIES
                      RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/tests)

add_custom_target(guard_fixtures DEPENDS guard_bookkeeper standins)
add_subdirectory(programs)
