// What the host lacks for a job, in words.
#pragma once

#include <string>

#include "scheduler/host/host.h"

namespace trainshed::scheduler {

// As Pool::ExplainShortage.
std::string ExplainHostShortage(const Host& host, const Entry& entry);

}  // namespace trainshed::scheduler
