// Shows the scheduler's devices in the API's terms. No I/O.
#pragma once

#include <vector>

#include "scheduler/views.h"
#include "server/jobs/live_jobs.h"
#include "trainshed/v1/job_service.pb.h"
#include "trainshed/v1/worker_service.pb.h"

namespace trainshed::server {

// It leaves out what only the probes know: a GPU's model, and the other programs.
v1::Device DescribeDevice(const scheduler::DeviceView& device);

// The report of rank 0, with the memory of whichever worker has the most.
v1::AttendRequest FullestUsage(const std::vector<LiveJob::Worker>& workers);
// Each fills in what a worker has reported.
void AddUsage(const v1::AttendRequest& usage, v1::Attempt& attempt);
void AddUsage(const v1::AttendRequest& usage, v1::Rank& rank);

// Each completes a message about a live attempt, made from its record, with what the store does not
// keep. There may be no `gpus`, if the scheduler is past that attempt while the store is not.
void AddGpuUse(const std::vector<scheduler::GpuView>& gpus, v1::Attempt& attempt);
void AddGpuFacts(const std::vector<scheduler::GpuView>& gpus, v1::ClaimAttemptResponse& response);
void AddGpuLimits(const std::vector<scheduler::GpuLimits>& gpus, v1::AttendResponse& orders);

}  // namespace trainshed::server
