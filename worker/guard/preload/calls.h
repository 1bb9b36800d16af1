// The counting that goes around a driver's call, whichever the vendor. Each `call` makes the real
// call and returns its code. For both vendors 0 is success and 2 is "out of memory".
#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <optional>
#include <type_traits>

#include "worker/guard/layout.h"
#include "worker/guard/preload/budget.h"
#include "worker/guard/preload/devices.h"
#include "worker/guard/preload/driver.h"
#include "worker/guard/preload/holdings.h"
#include "worker/guard/preload/pools.h"
#include "worker/guard/preload/seat.h"
#include "worker/guard/preload/trials.h"

namespace trainshed::guard {

// While this is false a hook only passes its call on.
inline bool Guarding() { return !in_driver && JobTally() != nullptr; }

// Where an allocation is about to be made.
struct Place {
  int gpu = kUncounted;
  uint64_t owner = kNoOwner;
  // As in Holding.
  bool unlisted = false;
};

// The same for a stream-ordered one.
struct PoolPlace {
  int gpu = kUncounted;
  uint64_t pool = 0;
};

// Addresses and handles are pointers for one vendor and integers for the other.
template <typename T>
uint64_t Key(T value) {
  if constexpr (std::is_pointer_v<T>) {
    return reinterpret_cast<uintptr_t>(value);
  } else {
    return value;
  }
}

inline int64_t Clamped(size_t size) { return std::min<size_t>(size, kMaxSize); }

inline int64_t ClampedProduct(size_t one, size_t other) {
  size_t product = 0;
  return __builtin_mul_overflow(one, other, &product) ? kMaxSize : Clamped(product);
}

// Charges before the call and refunds if it fails. `refuse` returns the code for a refusal.
template <typename Call, typename Refuse, typename Keep>
auto Charged(Place place, int64_t size, Call call, Refuse refuse, Keep keep,
             Extent extent = Extent::kWhole) -> decltype(call()) {
  if (place.gpu == kUncounted || size == 0) return call();
  if (place.gpu == kForeign) {
    ExplainForeignGpu();
    return refuse();
  }
  MakeRoom(place.gpu, size);
  const std::optional<int64_t> count = Charge(place.gpu, size, extent);
  if (!count) return refuse();
  const auto result = call();
  if (result == 0) return keep(Holding{place.gpu, size, place.owner, place.unlisted}, *count);
  Refund(place.gpu, size);
  return result;
}

// `Vendor` has Result, kPitchAlignment, kPools, Refuse(out) and Free(address).
template <typename Vendor>
struct Calls {
  using Result = Vendor::Result;

  template <typename Address, typename Call>
  static Result Allocate(Place place, Address* address, size_t size, Call call) {
    if (address == nullptr) return call();
    const auto refuse = [&] { return Vendor::Refuse(address); };
    return Charged(place, Clamped(size), call, refuse, [&](const Holding& holding, int64_t count) {
      Hold(Key(*address), holding);
      NotePeak(place.gpu, count);
      return Result{};
    });
  }

  template <typename Address, typename Call>
  static Result AllocateFromPool(PoolPlace place, Address* address, size_t size, Call call) {
    if (address == nullptr || size == 0 || place.gpu == kUncounted) return call();
    if (place.gpu == kForeign) {
      ExplainForeignGpu();
      return Vendor::Refuse(address);
    }
    const std::optional<int64_t> prepaid =
        ChargePool(Vendor::kPools, place.pool, place.gpu, Clamped(size));
    if (!prepaid) return Vendor::Refuse(address);
    const Result result = call();
    SettlePool(Vendor::kPools, place.pool, place.gpu, *prepaid);
    return result;
  }

  template <typename Pool, typename Call>
  static Result DestroyPool(Pool pool, Call call) {
    if (Guarding()) ForgetPool(Key(pool));
    return call();
  }

  // The driver chooses the pitch, so the usual one is charged first and the difference afterwards.
  template <typename Address, typename Call>
  static Result AllocatePitched(Place place, Address* address, const size_t* pitch, size_t width,
                                size_t rows, Call call) {
    if (address == nullptr || pitch == nullptr) return call();
    const size_t units = (Clamped(width) + Vendor::kPitchAlignment - 1) / Vendor::kPitchAlignment;
    const int64_t guess = ClampedProduct(units * Vendor::kPitchAlignment, rows);
    const auto refuse = [&] { return Vendor::Refuse(address); };
    return Charged(place, guess, call, refuse, [&](Holding holding, int64_t count) {
      holding.size = ClampedProduct(*pitch, rows);
      if (holding.size <= guess) {
        Refund(place.gpu, guess - holding.size);
      } else if (!Charge(place.gpu, holding.size - guess)) {
        Vendor::Free(*address);
        Refund(place.gpu, guess);
        return refuse();
      }
      Hold(Key(*address), holding);
      NotePeak(place.gpu, count + holding.size - guess);
      return Result{};
    });
  }

  template <typename Address, typename Call>
  static Result Free(Address address, Call call) {
    const std::optional<Holding> holding = Guarding() ? Take(Key(address)) : std::nullopt;
    const Result result = call();
    if (holding && result == 0) Refund(holding->gpu, holding->size);
    if (holding && result != 0) Hold(Key(address), *holding);
    return result;
  }

  template <typename Handle, typename Call>
  static Result Create(int gpu, Handle* handle, size_t size, Call call) {
    if (handle == nullptr) return call();
    const auto refuse = [&] { return Vendor::Refuse(handle); };
    const auto keep = [&](const Holding& holding, int64_t count) {
      HoldBlock(Key(*handle), holding);
      NotePeak(gpu, count);
      return Result{};
    };
    return Charged({gpu}, Clamped(size), call, refuse, keep, Extent::kPiece);
  }

  template <typename Handle, typename Call>
  static Result Release(Handle handle, Call call) {
    Block* block = Guarding() ? BeginRelease(Key(handle)) : nullptr;
    const Result result = call();
    EndRelease(Key(handle), block, result == 0);
    return result;
  }

  // Runs `note` if the call that returned `result` worked.
  template <typename Note>
  static Result Then(Result result, Note note) {
    if (result == 0 && Guarding()) note();
    return result;
  }

  template <typename Handle, typename Address>
  static Result Mapped(Result result, Handle handle, Address address, size_t size) {
    return Then(result, [&] {
      NoteMapped(Key(handle), Key(address), size);
      NoteBufferMapped();
    });
  }

  static void Report(int gpu, size_t* free, size_t* total) {
    if (gpu >= 0) LimitFigures(gpu, free, total);
  }
};

}  // namespace trainshed::guard
