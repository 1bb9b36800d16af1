// Trainshed's own libraries in a job's LD_PRELOAD.
#pragma once

#include <map>
#include <string>
#include <string_view>

#include "absl/status/status.h"

namespace trainshed::worker {

// Removes those that the job which submitted this one has passed on, with their variables.
void DropInheritedLibraries(std::map<std::string, std::string>& environment);

// Puts the installed library `name` first.
absl::Status Preload(std::string_view name, std::map<std::string, std::string>& environment);

}  // namespace trainshed::worker
