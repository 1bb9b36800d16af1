# All that runs on the host. It needs no toolkit.
trainshed_library(trainer_gpu
  SOURCES gpu_backend.cc launch/lower_arrays.cc launch/lower_attention.cc launch/lower_depthwise.cc
          launch/lower_normalization.cc launch/lower_products.cc launch/lower_recurrent.cc
          launch/lower_training.cc launch/lower_windows.cc launch/multiply.cc launch/steps.cc
          plugin_loader.cc
  DEPS base trainer_backend absl::overload ${CMAKE_DL_LIBS})

trainshed_library(trainer_gpu_check
  SOURCES check/array_recipes.cc check/parity.cc check/product_recipes.cc check/recipes.cc
          check/self_check.cc check/sequence_recipes.cc check/training_recipes.cc check/trial.cc
  DEPS trainer_cpu trainer_gpu)

trainshed_program(trainshed-trainer-check
  SOURCES check/main.cc
  DEPS trainer_files trainer_gpu_check trainer_model)

include(${PROJECT_SOURCE_DIR}/cmake/GpuPlugins.cmake)
