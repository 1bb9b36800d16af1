# Everything of the program but main() and what needs the backends, so that tests can link it.
trainshed_library(trainer_program
  SOURCES checkpoint.cc data_files.cc failure.cc keras_releases.cc progress.cc run_state.cc settings.cc task.cc
          training_loop.cc
  DEPS trainer_data trainer_engine nlohmann_json::nlohmann_json)

trainshed_program(trainshed-trainer
  SOURCES backends.cc main.cc sizing.cc start_engine.cc ../driven/link.cc ../driven/session.cc
  DEPS trainer_cpu trainer_gpu_check trainer_program)
