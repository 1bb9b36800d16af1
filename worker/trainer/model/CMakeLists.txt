trainshed_library(trainer_model
  SOURCES algebra.cc algebra_shapes.cc attention_layers.cc augmenting_layers.cc compile_config.cc
          core_layers.cc fuse_normalization.cc graph.cc graph_passes.cc heads.cc image_layers.cc
          keras_config.cc layers.cc listings.cc math_operations.cc measure.cc measure_config.cc
          merging_layers.cc model.cc model_layers.cc normalizing_layers.cc optimizer_config.cc
          options.cc reshaping_layers.cc schedules.cc scored_output.cc sequence_layers.cc
          shape_operations.cc
  DEPS trainer_backend nlohmann_json::nlohmann_json)
# It runs once for each job, so optimising it would only slow the build.
target_compile_options(trainer_model PRIVATE -Og)
