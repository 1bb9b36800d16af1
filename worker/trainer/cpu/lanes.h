// Loads and stores of vectors that may be cut short, for code within Vectorized. Vectors pass by
// reference, since each generation of x86-64 passes them by value in its own way.
#pragma once

#include <immintrin.h>

#include <cstdint>

#include "worker/trainer/cpu/vectorized.h"

namespace trainshed::trainer::cpu {

template <int kLanes>
struct Lanes {
  using Floats = typename Vectors<kLanes>::Floats;

  static const Floats& At(const float* first) { return *reinterpret_cast<const Floats*>(first); }
  static Floats& At(float* first) { return *reinterpret_cast<Floats*>(first); }

  // `count` is at least 0. The lanes beyond it are loaded as zeros, and not stored.
  static void Load(Floats& to, const float* from, int64_t count) {
    if (count >= kLanes) {
      to = At(from);
    } else if constexpr (kLanes == 16) {
      LoadMasked(to, from, count);
    } else {
      Floats part = {};
      for (int i = 0; i < count; ++i) part[i] = from[i];
      to = part;
    }
  }

  static void Store(float* to, const Floats& from, int64_t count) {
    if (count >= kLanes) {
      At(to) = from;
    } else if constexpr (kLanes == 16) {
      StoreMasked(to, from, count);
    } else {
      const Floats part = from;
      for (int i = 0; i < count; ++i) to[i] = part[i];
    }
  }

  // Copies `count` floats, and zeros up to the next multiple of the lanes.
  static void CopyPadded(const float* from, float* to, int64_t count) {
    for (int64_t i = 0; i < count; i += kLanes) Load(At(to + i), from + i, count - i);
  }

  static void Copy(const float* from, float* to, int64_t count) {
    for (int64_t i = 0; i < count; i += kLanes) {
      Floats values;
      Load(values, from + i, count - i);
      Store(to + i, values, count - i);
    }
  }

  static void Clear(float* to, int64_t count) {
    for (int64_t i = 0; i < count; i += kLanes) Store(to + i, Floats{}, count - i);
  }

 private:
  [[gnu::target("avx512f")]] static void LoadMasked(Floats& to, const float* from, int64_t count) {
    to = _mm512_maskz_loadu_ps(static_cast<__mmask16>((1 << count) - 1), from);
  }
  [[gnu::target("avx512f")]] static void StoreMasked(float* to, const Floats& from, int64_t count) {
    _mm512_mask_storeu_ps(to, static_cast<__mmask16>((1 << count) - 1), from);
  }
};

}  // namespace trainshed::trainer::cpu
