trainshed_test(kubernetes_test
  SOURCES objects_test.cc
  DEPS kubernetes_objects)
