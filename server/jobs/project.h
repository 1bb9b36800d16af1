#pragma once

#include <string>

#include "server/store/blob_store.h"
#include "trainshed/v1/spec.pb.h"

namespace trainshed::server {

// The file of an upload that describes the job's whole Python environment, as Packages.project.
// Empty if there is none, or if the job has chosen its Python in another way.
std::string FindProject(const BlobStore& blobs, const std::string& owner,
                        const v1::Manifest& upload, const v1::JobSpec& spec);

}  // namespace trainshed::server
