// Moves attempts' GPU memory to the host and back. Room is taken on one side before the worker is
// told to move, and given up on the other only once the worker has said that it has.
#pragma once

#include <string>

#include "scheduler/host/host.h"
#include "scheduler/pool.h"

namespace trainshed::scheduler {

// The host memory that parking the attempt would take. It must have one GPU, and be on it.
Bytes SizeToPark(const Host& host, const Entry& entry);

// Why the attempt, which is on its GPUs, could not be parked now. Else empty.
std::string WhyNotParkable(const Host& host, const Entry& entry);

// For an attempt that can be parked.
void Park(Host& host, Entry& entry, ParkReason reason);

// Whether the attempt is being parked, and now holds more than the host memory set aside for
// that.
bool HasOutgrownItsRoom(const Host& host, const Entry& entry);

// Whether the attempt's latest report ends the step of its parking that is under way.
bool HasFinishedStep(const Entry& entry);

// Takes each parking on from its worker's report, and parks attempts that are suspended or idle.
void AdvanceParking(Host& host);

// Whether the attempt is parked, and waits for nothing but room on its GPU.
bool WantsItsGpuBack(const Entry& entry);

// As in Pool::Restore.
void RestoreParked(Host& host, const Pool& pool, bool queue_was_served);

}  // namespace trainshed::scheduler
