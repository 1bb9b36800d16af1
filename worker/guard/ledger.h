// What both the worker and the guard do to the shared file. Needs only the C library, blocks
// only in Sleep, and stays within the file whatever it holds.
//
// A process owns a seat by holding a kernel lock on the byte with the seat's number. The kernel
// drops the lock when the process ends or calls exec, so no PID is ever recorded or believed.
#pragma once

#include <algorithm>
#include <cstdint>

#include "worker/guard/layout.h"

namespace trainshed::guard {

inline int64_t Sane(int64_t size) { return std::clamp<int64_t>(size, 0, kMaxSize); }

inline void RaiseTo(Figure& figure, int64_t value) {
  int64_t seen = figure.load();
  while (seen < value && !figure.compare_exchange_weak(seen, value)) {
  }
}

inline int SeatsUsed(const Tally& tally) {
  return static_cast<int>(std::clamp<int64_t>(tally.seats_used.load(), 0, kSeats));
}

// One figure, summed over the job's processes.
inline int64_t Sum(const Tally& tally, int gpu, Figure Share::* figure) {
  int64_t sum = 0;
  const int seats = SeatsUsed(tally);
  for (int seat = 0; seat < seats; ++seat) sum += Sane(tally.gpus[gpu].shares[seat].*figure);
  return Sane(sum);
}

Limits LoadLimits(const GpuTally& gpu);
// For the worker alone. Wakes sleepers.
void StoreLimits(GpuTally& gpu, const Limits& limits);

// Takes an empty seat for as long as `file` stays open. Returns its number, or -1.
int TakeSeat(Tally& tally, int file);
// Empties the seats of dead processes. `file` must not be one that holds a seat.
void Sweep(Tally& tally, int file);

// To wait without missing news: call ExpectNews, look at the figures, and then Sleep.
uint32_t ExpectNews(GpuTally& gpu);
void Sleep(GpuTally& gpu, uint32_t expected, int64_t nanoseconds);
void WakeSleepers(GpuTally& gpu);

}  // namespace trainshed::guard
