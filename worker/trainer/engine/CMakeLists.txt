file(GLOB sources CONFIGURE_DEPENDS *.cc)
trainshed_library(trainer_engine
  SOURCES ${sources}
  DEPS trainer_model)
