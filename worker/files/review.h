// Judges an attempt by what it read and wrote: whether it resumed and got further, what its death
// cut short, and whether it only stumbled over what an earlier one left.
#pragma once

#include <string>
#include <vector>

#include "trainshed/v1/worker_service.pb.h"
#include "worker/files/writes.h"

namespace trainshed::worker {

struct Review {
  // The job's history of writes, with this attempt's added.
  WriteHistory history;
  bool resumed = false;
  bool made_progress = false;
  // It is the first of several attempts to save anything.
  bool first_to_save = false;
  // Each names a file, or is empty. The half-written checkpoint that it failed on:
  std::string torn;
  // What an earlier attempt left, and this one failed for finding there:
  std::string in_the_way;
  // What an earlier attempt was writing, and this one left as it was, though it exited with 0:
  std::string skipped;
};

// `journal` numbers the files of `earlier` by their order. It reads files only to compare them.
Review ReviewAttempt(const Areas& areas, const WriteHistory& earlier, const Journal& journal,
                     std::vector<Write> writes, const v1::AttemptResult& result, int attempt);

}  // namespace trainshed::worker
