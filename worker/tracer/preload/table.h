// This process's view of the worker's table.
#pragma once

#include <span>

#include "worker/tracer/layout.h"

namespace trainshed::tracer {

// Null outside a job, and until the library's constructor has run. Then the tracer does nothing.
Header* Table();
// What TRAINSHED_TRACE held when the process started.
const char* TablePath();

std::span<Pin> Pins();
std::span<EarlierFile> EarlierFiles();
std::string_view PathOf(const Pin& pin);
// The same, for a system call.
const char* CPathOf(const Pin& pin);
std::string_view ContentOf(const Pin& pin);

// For flags that other processes set too. Returns whether it was set already.
inline bool SetFlag(uint8_t& flag) { return __atomic_exchange_n(&flag, 1, __ATOMIC_RELAXED) != 0; }

}  // namespace trainshed::tracer
