#pragma once

#include <string>
#include <vector>

#include "base/file.h"

namespace trainshed {

// Whether an edit to a file of this name may change how much memory a job needs.
bool IsFingerprinted(const Path& path);

// A digest of the source files that `command` is likely to run from `workdir`: those that it names,
// those beside them and in `workdir`, and the Python packages there. It looks at a bounded number
// of files, so it stays quick in a home folder or beside a data set.
std::string CodeFingerprint(const Path& workdir, const std::vector<std::string>& command);

}  // namespace trainshed
