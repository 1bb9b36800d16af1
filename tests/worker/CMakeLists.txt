add_subdirectory(diagnosis)

trainshed_test(output_test SOURCES event_file_test.cc output_test.cc progress_test.cc
  DEPS worker_output)
trainshed_test(watch_test LABEL tsan SOURCES watch_test.cc DEPS worker_watch)
add_custom_target(tsan_tests DEPENDS watch_test)
