// Reads the stacks of a job's Python processes with py-spy, which neither stops nor signals them.
#pragma once

#include <string>
#include <vector>

#include "base/file.h"
#include "base/process.h"
#include "worker/diagnosis/stuck.h"
#include "worker/reach/guests.h"

namespace trainshed::worker {

// All text in the result is printable, and paths below `workdir` are relative.
std::vector<PythonProcess> ReadStacks(const std::vector<ProcessInfo>& processes,
                                      const Path& workdir, Guests& guests);

// For people to read.
std::string FormatStacks(const std::vector<PythonProcess>& processes);

}  // namespace trainshed::worker
