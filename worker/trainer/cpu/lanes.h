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

  // GCC works the next three out lane by lane on AVX-512, if they are written as operators.

  static void Fill(Floats& to, const float* value) {
    if constexpr (kLanes == 16) {
      FillWide(to, value);
    } else if constexpr (kLanes == 8) {
      FillHalf(to, value);
    } else {
      to = _mm_set1_ps(*value);
    }
  }

  // Zeroes the lanes whose `measure` is below `limit`. A NaN is not.
  static void ZeroBelow(Floats& values, const Floats& measure, const Floats& limit) {
    if constexpr (kLanes == 16) {
      ZeroBelowWide(values, measure, limit);
    } else {
      values = measure < limit ? Floats{} : values;
    }
  }

  static void Magnitude(Floats& to, const Floats& from) {
    using Integers = typename Vectors<kLanes>::Integers;
    to = reinterpret_cast<Floats>(reinterpret_cast<Integers>(from) & INT32_MAX);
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
  [[gnu::target("avx512f")]] static void FillWide(Floats& to, const float* value) {
    to = _mm512_set1_ps(*value);
  }
  [[gnu::target("avx2")]] static void FillHalf(Floats& to, const float* value) {
    to = _mm256_set1_ps(*value);
  }
  [[gnu::target("avx512f")]] static void ZeroBelowWide(Floats& values, const Floats& measure,
                                                       const Floats& limit) {
    values = _mm512_maskz_mov_ps(_mm512_cmp_ps_mask(measure, limit, _CMP_NLT_UQ), values);
  }
  [[gnu::target("avx512f")]] static void LoadMasked(Floats& to, const float* from, int64_t count) {
    to = _mm512_maskz_loadu_ps(static_cast<__mmask16>((1 << count) - 1), from);
  }
  [[gnu::target("avx512f")]] static void StoreMasked(float* to, const Floats& from, int64_t count) {
    _mm512_mask_storeu_ps(to, static_cast<__mmask16>((1 << count) - 1), from);
  }
};

}  // namespace trainshed::trainer::cpu
