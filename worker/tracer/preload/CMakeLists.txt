trainshed_preload(trainshed-tracer
  SOURCES exec.cc folders.cc journal.cc names.cc opens.cc paths.cc pins.cc python.cc table.cc)
