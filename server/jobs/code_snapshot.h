#pragma once

#include "base/file.h"
#include "trainshed/store/v1/job_files.pb.h"
#include "trainshed/v1/spec.pb.h"

namespace trainshed::server {

// Reads the sources and small configuration files of a job that runs in place: those that its
// command names, and those below its folder, its scripts' folders, its PYTHONPATH and its editable
// installs. It passes over data, environments and the state folder `home`, and its work is bounded
// however large the folders are.
store::v1::CodeSnapshot SnapshotCode(const v1::JobSpec& spec, const Path& home);

}  // namespace trainshed::server
