// Lets the worker end the wait of a Python whose script has finished, and which only waits for a
// thread that was never stopped. The process then exits as it would have, with its true status.
#pragma once

namespace trainshed::tracer {

// If this process is a Python, has it answer SIGURG, which programs otherwise ignore.
void WatchPython();
bool IsPython();

}  // namespace trainshed::tracer
