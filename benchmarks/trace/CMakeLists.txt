trainshed_library(trace_replay SOURCES replay.cc trace.cc DEPS base scheduler_pools)

add_executable(replay_trace main.cc)
target_link_libraries(replay_trace PRIVATE trace_replay absl::str_format)
_trainshed_configure(replay_trace)
