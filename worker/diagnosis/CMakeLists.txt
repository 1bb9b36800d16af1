trainshed_library(worker_diagnosis
  SOURCES diagnosis.cc gpu_memory.cc
          line_splitter.cc output_scanner.cc pattern_set.cc python_reader.cc quoter.cc
          rank_reader.cc ranking.cc rules.cc rules_collectives.cc rules_devices.cc rules_noise.cc
          rules_operations.cc rules_programs.cc rules_resources.cc rules_surroundings.cc
          rules_trainer.cc rules_vocabulary.cc stuck.cc wording.cc
  DEPS base re2::re2)
if(TRAINSHED_SANITIZER)
  # Every line that a job prints passes through here, so unoptimised it holds the job back.
  target_compile_options(worker_diagnosis PRIVATE -O1)
endif()
