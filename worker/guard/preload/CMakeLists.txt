find_path(NVIDIA_HEADERS cuda.h PATH_SUFFIXES targets/x86_64-linux/include REQUIRED)

trainshed_preload(trainshed-guard
  SOURCES ../ledger.cc budget.cc cuda.cc devices.cc dlsym.cc driver.cc hip.cc holdings.cc pools.cc
          seat.cc trials.cc visible.cc)
target_include_directories(trainshed-guard SYSTEM PRIVATE ${NVIDIA_HEADERS})
