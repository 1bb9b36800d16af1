trainshed_library(trainer_engine
  SOURCES attention_lowering.cc compiler.cc elementwise_lowering.cc embedding_lowering.cc engine.cc
          eviction.cc fusion.cc image_lowering.cc layout.cc map_lowering.cc packing.cc pass_graph.cc
          plan.cc program_builder.cc recomputation.cc recurrent_lowering.cc scoring.cc tape.cc
          totals.cc update.cc weighted_lowering.cc
  DEPS trainer_model)
