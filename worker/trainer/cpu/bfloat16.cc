#include "worker/trainer/cpu/bfloat16.h"

#include <immintrin.h>

#include <algorithm>

#define TRAINSHED_BFLOAT16_CODE [[gnu::target("avx512f,avx512vl,avx512bw,avx512dq,avx512bf16")]]

namespace trainshed::trainer::cpu {
namespace {

// Any count is allowed, and is taken to be from 0 to 16.
__mmask16 FirstLanes(int64_t count) {
  return static_cast<__mmask16>((1 << std::clamp<int64_t>(count, 0, 16)) - 1);
}

// The 16 halves of `low`, and then those of `high`.
TRAINSHED_BFLOAT16_CODE __m512i Halves(__m512 low, __m512 high) {
  return reinterpret_cast<__m512i>(_mm512_cvtne2ps_pbh(high, low));
}

}  // namespace

TRAINSHED_BFLOAT16_CODE void PairColumns(Rows<const float> from, Rows<float> to, int64_t rows,
                                         int64_t columns) {
  const int64_t whole = columns / 32 * 32, rest = columns - whole;
  for (int64_t r = 0; r < rows; ++r) {
    const float* in = from[r];
    for (int64_t c = 0; c < whole; c += 32) {
      _mm512_storeu_si512(to[r] + c / 2,
                          Halves(_mm512_loadu_ps(in + c), _mm512_loadu_ps(in + c + 16)));
    }
    if (rest == 0) continue;
    _mm512_mask_storeu_epi32(to[r] + whole / 2, FirstLanes((rest + 1) / 2),
                             Halves(_mm512_maskz_loadu_ps(FirstLanes(rest), in + whole),
                                    _mm512_maskz_loadu_ps(FirstLanes(rest - 16), in + whole + 16)));
  }
}

TRAINSHED_BFLOAT16_CODE void PairRows(Rows<const float> from, Rows<float> to, int64_t rows,
                                      int64_t columns) {
  // Word i takes the halves i and 16 + i.
  const __m512i lanes = _mm512_setr_epi32(0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15);
  const __m512i order = _mm512_add_epi32(_mm512_mullo_epi32(lanes, _mm512_set1_epi32(0x10001)),
                                         _mm512_set1_epi32(16 << 16));
  const int64_t whole = columns / 16 * 16;
  const __mmask16 rest = FirstLanes(columns - whole);
  for (int64_t r = 0; r < rows; r += 2) {
    const __mmask16 second = r + 1 < rows ? 0xffff : 0;
    const float *low = from[r], *high = from[std::min(r + 1, rows - 1)];
    float* out = to[r / 2];
    for (int64_t c = 0; c < whole; c += 16) {
      const __m512i halves =
          Halves(_mm512_loadu_ps(low + c), _mm512_maskz_loadu_ps(second, high + c));
      _mm512_storeu_si512(out + c, _mm512_permutexvar_epi16(order, halves));
    }
    if (rest == 0) continue;
    const __m512i halves = Halves(_mm512_maskz_loadu_ps(rest, low + whole),
                                  _mm512_maskz_loadu_ps(rest & second, high + whole));
    _mm512_storeu_si512(out + whole, _mm512_permutexvar_epi16(order, halves));
  }
}

}  // namespace trainshed::trainer::cpu
