trainshed_test(diagnosis_test
  SOURCES diagnosis_test.cc gpu_memory_test.cc messages_test.cc output_scanner_test.cc rules_test.cc
          stuck_test.cc
  DEPS worker_diagnosis)
