#include "worker/guard/preload/pools.h"

#include <pthread.h>

#include <atomic>
#include <utility>

#include "worker/guard/ledger.h"
#include "worker/guard/preload/budget.h"
#include "worker/guard/preload/process_state.h"
#include "worker/guard/preload/seat.h"
#include "worker/guard/preload/table.h"

namespace trainshed::guard {
namespace {

struct Places {
  Table<int> gpus;
  void Disinherit() { *this = {}; }
};

struct Pool {
  const PoolDriver* driver;
  int gpu;
  int64_t charged;
};

// Holds the pools that are charged for anything. Unlike a Locked state it is held while the driver
// is asked about them, so that none is destroyed meanwhile; and so a fork does not wait for it.
class ChargedPools {
 public:
  // Lets a process that has no such pool go by without the lock.
  static inline constinit std::atomic<bool> any = false;

  ChargedPools() {
    if (!watches_forks_.exchange(true)) pthread_atfork(nullptr, nullptr, InChild);
    pthread_mutex_lock(&mutex_);
  }
  ChargedPools(const ChargedPools&) = delete;
  ChargedPools& operator=(const ChargedPools&) = delete;
  ~ChargedPools() {
    any = !pools_.empty();
    pthread_mutex_unlock(&mutex_);
  }

  Table<Pool>* operator->() const { return &pools_; }

 private:
  static void InChild() {
    pools_ = {};
    any = false;
    pthread_mutex_init(&mutex_, nullptr);
  }

  static inline constinit Table<Pool> pools_;
  static inline constinit pthread_mutex_t mutex_ = PTHREAD_MUTEX_INITIALIZER;
  static inline constinit std::atomic<bool> watches_forks_ = false;
};

// Brings the charge in line with what the pool has reserved. True if that is nothing.
bool Recount(uint64_t handle, Pool& pool) {
  const int64_t reserved = Sane(pool.driver->read(handle, PoolFigure::kReserved));
  const int64_t change = reserved - std::exchange(pool.charged, reserved);
  if (change > 0) ChargeAnyway(pool.gpu, change);
  if (change < 0) Refund(pool.gpu, -change);
  return reserved == 0;
}

}  // namespace

void NotePool(uint64_t pool, std::optional<int> gpu) {
  const Locked<Places> places;
  places->gpus.Take(pool);
  if (gpu) places->gpus.Add(pool, *gpu);
}

std::optional<int> GpuOfPool(uint64_t pool) {
  const Locked<Places> places;
  const int* gpu = places->gpus.Find(pool);
  return gpu == nullptr ? std::nullopt : std::optional(*gpu);
}

void ForgetPool(uint64_t pool) {
  if (const std::optional<Pool> known = ChargedPools()->Take(pool)) {
    Refund(known->gpu, known->charged);
  }
}

void MakeRoom(int gpu, int64_t size) {
  if (!ChargedPools::any || Fits(gpu, size)) return;
  ChargedPools()->RemoveIf([&](uint64_t handle, Pool& pool) {
    if (pool.gpu == gpu) pool.driver->trim(handle);
    return Recount(handle, pool);
  });
}

std::optional<int64_t> ChargePool(const PoolDriver& driver, uint64_t pool, int gpu, int64_t size) {
  const auto lacking = [&] {
    return Sane(size - Sane(driver.read(pool, PoolFigure::kReserved) -
                            driver.read(pool, PoolFigure::kUsed)));
  };
  int64_t more = lacking();
  if (!Fits(gpu, more)) {
    MakeRoom(gpu, more);
    more = lacking();
  }
  // Even nothing is charged: a pool may have taken more than was foreseen, and must not go on so.
  return Charge(gpu, more, Extent::kPooled) ? std::optional(more) : std::nullopt;
}

void SettlePool(const PoolDriver& driver, uint64_t pool, int gpu, int64_t prepaid) {
  const ChargedPools pools;
  if (pools->Find(pool) == nullptr && !pools->Add(pool, {&driver, gpu, 0})) {
    return Refund(gpu, prepaid);
  }
  Pool& known = *pools->Find(pool);
  known.charged += prepaid;
  if (Recount(pool, known)) pools->Take(pool);
  NotePeak(gpu, Sum(*JobTally(), gpu, &Share::counted));
}

void RecountPools() {
  if (ChargedPools::any) ChargedPools()->RemoveIf(Recount);
}

}  // namespace trainshed::guard
