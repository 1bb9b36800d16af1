// Shows the scheduler's devices in the API's terms. No I/O.
#pragma once

#include <vector>

#include "scheduler/views.h"
#include "trainshed/v1/job_service.pb.h"
#include "trainshed/v1/worker_service.pb.h"

namespace trainshed::server {

// It leaves out what only the probes know: a GPU's model, and the other programs.
v1::Device DescribeDevice(const scheduler::DeviceView& device);

// Each completes a message about a live attempt, made from its record, with what the store does not
// keep. There may be no `gpus`, if the scheduler is past that attempt while the store is not.
void AddGpuUse(const std::vector<scheduler::GpuView>& gpus, v1::Attempt& attempt);
void AddGpuFacts(const std::vector<scheduler::GpuView>& gpus, v1::ClaimAttemptResponse& response);
void AddGpuLimits(const std::vector<scheduler::GpuLimits>& gpus, v1::AttendResponse& orders);

}  // namespace trainshed::server
