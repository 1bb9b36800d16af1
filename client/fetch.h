// Copies a job's files from the server.
#pragma once

#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "base/file.h"
#include "client/client.h"

namespace trainshed {

struct Fetched {
  int64_t file_count = 0;
  Bytes size = 0;
  // Local files that were left as they are, since they have been edited since the submit.
  std::vector<std::string> edited;
  // One line for each file that could not be read: which, and why.
  std::vector<std::string> missing;
  // Logs that the job is still adding to, which were copied as far as they went.
  std::vector<std::string> growing;
};

// Copies what `request` names into `destination`, and writes nowhere else. If that is all of the
// caller's own results, they are marked as fetched, which lets retention drop them.
absl::StatusOr<Fetched> Fetch(const Client& client, const v1::Job& job,
                              v1::ListFilesRequest request, const Path& destination,
                              bool overwrite);

}  // namespace trainshed
