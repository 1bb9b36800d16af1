// What an attempt's workers are told, by its record. No I/O.
#pragma once

#include "server/store/store.h"

namespace trainshed::server {

// Both need a record with a live attempt.
v1::AttendResponse OrdersOf(const JobRecord& record);
// All but `granted` and `orders`. `spec` is the whole spec.
v1::ClaimAttemptResponse ClaimResponseOf(const JobRecord& record, v1::JobSpec spec);

}  // namespace trainshed::server
