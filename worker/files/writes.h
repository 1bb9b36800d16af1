// Finds out what one attempt wrote.
#pragma once

#include <vector>

#include "worker/files/areas.h"
#include "worker/tracer/trace.h"

namespace trainshed::worker {

struct Write {
  WrittenFile file;
  // All zero for one that was not traced.
  Journal::Write journal;
};

// The files and folders that an attempt which began at `start_ns` has made or changed, last written
// last. Where the journal may have missed some, it goes by their times. `earlier` is what the job
// had written before.
std::vector<Write> FindWrites(const Areas& areas, const Journal& journal,
                              const WriteHistory& earlier, int attempt, int64_t start_ns);

// Removes what a killed attempt made in /dev/shm, unless another program has it open or its name
// says that it is a checkpoint.
void FreeSharedMemory(const Areas& areas, const Journal& journal, int64_t start_ns);

}  // namespace trainshed::worker
