// The process that forks workers. base/fork_request.h says why, and how it is asked.
#pragma once

namespace trainshed::worker {

// Returns true in each new worker, which has a session of its own and the descriptors of
// base/spool_layout.h. Returns false in the factory, once the server has gone. There must be no
// other thread.
bool ForkWorkers();

}  // namespace trainshed::worker
