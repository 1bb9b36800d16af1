add_subdirectory(preload)

trainshed_library(guard_tally SOURCES ledger.cc tally.cc DEPS base)
# A tally is of no use without the guard.
add_dependencies(guard_tally trainshed-guard)
