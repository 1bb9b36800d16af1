add_executable(multiply_add_peak main.cc)
target_link_libraries(multiply_add_peak PRIVATE Threads::Threads)
_trainshed_configure(multiply_add_peak)
