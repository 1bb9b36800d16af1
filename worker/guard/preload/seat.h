// This process's place in its job's tally. Nothing is opened until a GPU is used.
#pragma once

#include "worker/guard/layout.h"

namespace trainshed::guard {

// Null if the process was started with no tally, or with one that cannot be used.
Tally* JobTally();

// The rest need JobTally() to have returned one.

// Takes a seat if the process has none. Null if none is free.
Share* OwnShare(int gpu);

// Forgets the job's dead processes.
void SweepSiblings();

// Makes the worker read the tally now.
void RingWorker();

}  // namespace trainshed::guard
