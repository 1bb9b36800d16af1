#pragma once

#include "base/file.h"
#include "trainshed/v1/spec.pb.h"

namespace trainshed {

// Gives the spec what Git says of `folder`, if that is in a checkout and Git is installed.
void AddCheckout(const Path& folder, v1::JobSpec& spec);

}  // namespace trainshed
