// Processes that a job would rather lose than run out of memory. It marks them by their names.
#pragma once

#include <string_view>

#include "base/file.h"
#include "worker/process/process_tree.h"

namespace trainshed::worker {

// An interpreter that has done a notebook's imports, and waits until it is needed.
inline constexpr std::string_view kSpareProcess = "trainshed-spare";
// A fork that saves a notebook's variables. The notebook can also do that by itself, more slowly.
inline constexpr std::string_view kSaverProcess = "trainshed-saver";

bool HasHelper(const ProcessTree& tree, std::string_view name);
// Returns whether there was any process of that name.
bool SignalHelpers(const ProcessTree& tree, std::string_view name, int signal);

// Replaces a small file in one of the job's folders. It never waits, whatever the job has put
// there, and gives up in silence.
void LeaveForJob(const Path& path, std::string_view content);

}  // namespace trainshed::worker
