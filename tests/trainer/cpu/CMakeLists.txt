trainshed_test(trainer_cpu_test
  SOURCES attention_test.cc convolution_test.cc dense_test.cc elementwise_test.cc map_test.cc
          memory_test.cc normalize_test.cc recurrent_test.cc rig.cc thread_pool_test.cc
  DEPS trainer_cpu)

# The same again with narrower vectors, whose kernels this machine would otherwise never run.
foreach(isa AVX2 SSE41)
  add_test(NAME trainer_cpu_test.${isa} COMMAND trainer_cpu_test)
  set_tests_properties(trainer_cpu_test.${isa}
    PROPERTIES ENVIRONMENT ONEDNN_MAX_CPU_ISA=${isa} TIMEOUT 900 LABELS trainer_cpu_test)
endforeach()
