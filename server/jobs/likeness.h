// Which jobs are alike, and so share a learned budget.
#pragma once

#include <string>
#include <string_view>

#include "trainshed/v1/blob_service.pb.h"
#include "trainshed/v1/spec.pb.h"

namespace trainshed::server {

// Equal for the same owner, code and command, whatever the values that are known to cost no memory,
// such as a learning rate or a seed. Any other change makes a new job, whose size is unknown.
std::string ProfileKey(std::string_view owner, const v1::JobSpec& spec, std::string_view sources);

// The `sources` of a job that runs in a copy of `upload`: a digest of the source files alone.
std::string SourcesOfUpload(const v1::Manifest& upload, const v1::JobSpec& spec);

}  // namespace trainshed::server
