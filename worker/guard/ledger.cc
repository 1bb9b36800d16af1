#include "worker/guard/ledger.h"

#include <fcntl.h>
#include <linux/futex.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <climits>
#include <ctime>

namespace trainshed::guard {
namespace {

// These locks belong to the open file, so closing another descriptor of it does not drop them.
bool SetLock(int file, int seat, short type) {
  struct flock lock = {.l_type = type, .l_whence = SEEK_SET, .l_start = seat, .l_len = 1};
  return fcntl(file, F_OFD_SETLK, &lock) == 0;
}

// Needs the seat's lock. Dying half-way is harmless, since `taken` is cleared last.
void EmptySeat(Tally& tally, int seat) {
  for (GpuTally& gpu : tally.gpus) {
    Share& share = gpu.shares[seat];
    share.unlisted = 0;
    share.counted = 0;
    share.claimed = 0;
    share.wanted = 0;
    share.touched = 0;
    WakeSleepers(gpu);
  }
  tally.taken[seat] = 0;
}

}  // namespace

Limits LoadLimits(const GpuTally& gpu) {
  while (true) {
    const uint64_t edition = gpu.limits_edition;
    const SharedLimits& shared = gpu.limits[edition % 2];
    const Limits limits = {Sane(shared.budget),        Sane(shared.room),
                           Sane(shared.ceiling),       Sane(shared.uncounted),
                           Sane(shared.worth_waiting), shared.budget_edition};
    if (gpu.limits_edition == edition) return limits;
  }
}

void StoreLimits(GpuTally& gpu, const Limits& limits) {
  const uint64_t edition = gpu.limits_edition + 1;
  SharedLimits& shared = gpu.limits[edition % 2];
  shared.budget = limits.budget;
  shared.room = limits.room;
  shared.ceiling = limits.ceiling;
  shared.uncounted = limits.uncounted;
  shared.worth_waiting = limits.worth_waiting;
  shared.budget_edition = limits.budget_edition;
  gpu.limits_edition = edition;
  WakeSleepers(gpu);
}

int TakeSeat(Tally& tally, int file) {
  for (int seat = 0; seat < kSeats; ++seat) {
    if (!SetLock(file, seat, F_WRLCK)) continue;
    EmptySeat(tally, seat);
    RaiseTo(tally.seats_used, seat + 1);
    tally.taken[seat] = 1;
    return seat;
  }
  return -1;
}

void Sweep(Tally& tally, int file) {
  const int seats = SeatsUsed(tally);
  for (int seat = 0; seat < seats; ++seat) {
    // Holding the lock keeps a newcomer from sitting down while the seat is emptied.
    if (tally.taken[seat] == 0 || !SetLock(file, seat, F_WRLCK)) continue;
    EmptySeat(tally, seat);
    SetLock(file, seat, F_UNLCK);
  }
}

uint32_t ExpectNews(GpuTally& gpu) {
  const uint32_t news = gpu.news;
  gpu.has_sleepers = 1;
  return news;
}

void Sleep(GpuTally& gpu, uint32_t expected, int64_t nanoseconds) {
  const timespec limit = {nanoseconds / 1'000'000'000, nanoseconds % 1'000'000'000};
  syscall(SYS_futex, &gpu.news, FUTEX_WAIT, expected, &limit, nullptr, 0);
}

void WakeSleepers(GpuTally& gpu) {
  if (gpu.has_sleepers == 0 || gpu.has_sleepers.exchange(0) == 0) return;
  ++gpu.news;
  syscall(SYS_futex, &gpu.news, FUTEX_WAKE, INT_MAX, nullptr, nullptr, 0);
}

}  // namespace trainshed::guard
