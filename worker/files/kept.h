// The copies of a job's files that are kept when an attempt dies, so that the next cannot harm
// them.
#pragma once

#include "absl/status/statusor.h"
#include "worker/files/areas.h"
#include "worker/files/chore.h"

namespace trainshed::worker {

struct Kept {
  int64_t file_count = 0;
  Bytes size = 0;
  // Why some are missing from the copy.
  absl::Status error;
};

// Copies all that `history` lists, as its last attempt's. A file that has not changed since the
// attempt before takes no more room. All of the job's copies stay within `limit`, and this one
// within half of the free disk; for that, it drops those of attempts that were superseded.
Kept KeepFiles(const Areas& areas, const JobFolders& folders, const WriteHistory& history,
               Bytes limit, Chore& chore);

// Takes away the files that `history` has set aside, if they were kept. Where the job had an
// earlier version at the same path, that takes its place.
absl::Status SetAside(const Areas& areas, WriteHistory& history, Chore& chore);

// Moves the output folder in among the kept files, if the next attempt starts over.
absl::Status MoveOutputAway(const JobFolders& folders, WriteHistory& history);
// For an attempt that resumed after all: copies back what it has not written again.
absl::Status RestoreOutput(const JobFolders& folders, WriteHistory& history, Chore& chore);

}  // namespace trainshed::worker
