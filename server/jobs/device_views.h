// Shows the scheduler's devices in the API's terms. No I/O.
#pragma once

#include <vector>

#include "scheduler/scheduler.h"
#include "trainshed/v1/job_service.pb.h"
#include "trainshed/v1/worker_service.pb.h"

namespace trainshed::server {

// Without what only the probes know: a GPU's model, and the other programs.
std::vector<v1::Device> DescribeDevices(const scheduler::Scheduler& scheduler);

// Each completes a message about the job's live attempt, made from its record, with what the store
// does not keep.
void AddGpuUse(const scheduler::Scheduler& scheduler, scheduler::JobId job, v1::Attempt& attempt);
void AddGpuFacts(const scheduler::Scheduler& scheduler, v1::ClaimAttemptResponse& claim_response);
void AddGpuLimits(const std::vector<scheduler::GpuLimits>& gpu_limits, v1::AttendResponse& orders);

}  // namespace trainshed::server
