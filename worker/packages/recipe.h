#pragma once

#include <map>
#include <string>

#include "base/file.h"
#include "trainshed/v1/worker_service.pb.h"

namespace trainshed::worker {

// A digest of all that the job's environment is made from, so that jobs which would get the same
// share one. It follows the files that requirements name. `python` is the one that the job would
// have had, if any, and `variables` are uv's.
std::string RecipeOf(const v1::ClaimAttemptResponse& claim_response, const Path& workdir,
                     const Path& python, const std::map<std::string, std::string>& variables);

}  // namespace trainshed::worker
