// The kernels that copy, mask and draw.

#include <algorithm>
#include <cmath>
#include <cstring>

#include "worker/trainer/backend/map_math.h"
#include "worker/trainer/backend/random_math.h"
#include "worker/trainer/cpu/kernel.h"
#include "worker/trainer/cpu/vectorized.h"

namespace trainshed::trainer::cpu {
namespace {

// One run of a Blend's last extent, with kFactors of its inputs varying along it.
template <int kFactors, bool kAccumulate>
void BlendRun(float* out, const float* a, const float* b, int64_t count, float scale, float shift) {
#pragma omp simd
  for (int64_t k = 0; k < count; ++k) {
    const float value = scale * (kFactors > 0 ? a[k] : 1) * (kFactors > 1 ? b[k] : 1) + shift;
    out[k] = kAccumulate ? out[k] + value : value;
  }
}

bool Varies(const View& view) { return view.at != kNone && view.strides[2] != 0; }

// `rows` counts through the first two extents. If only one input varies, it is `a`.
template <int kFactors, bool kAccumulate>
void BlendRows(const Frame& frame, const Blend& op, Range rows, Range columns) {
  Vectorized([=, out = frame.At(op.out.at), a = frame.At(op.a.at), b = frame.At(op.b.at)] {
    int64_t i = rows.begin / op.extents[1];
    int64_t j = rows.begin % op.extents[1];
    const auto start = [&](const View& view) {
      return i * view.strides[0] + j * view.strides[1] + columns.begin * view.strides[2];
    };
    for (int64_t row = rows.begin; row < rows.end; ++row) {
      float scale = op.scale;
      if (kFactors < 1 && a != nullptr) scale *= a[start(op.a)];
      if (kFactors < 2 && b != nullptr) scale *= b[start(op.b)];
      BlendRun<kFactors, kAccumulate>(out + start(op.out), kFactors > 0 ? a + start(op.a) : nullptr,
                                      kFactors > 1 ? b + start(op.b) : nullptr, columns.size(),
                                      scale, op.shift);
      if (++j == op.extents[1]) j = 0, ++i;
    }
  });
}

template <typename T>
void MaskRows(const T* x, float* mask, Range rows, int64_t columns, float value) {
  for (int64_t r = rows.begin; r < rows.end; ++r) {
    const auto differs = [value](T element) { return static_cast<float>(element) != value; };
    mask[r] = std::any_of(x + r * columns, x + (r + 1) * columns, differs) ? 1.0f : 0.0f;
  }
}

// The elements of one example from `begin` up to `end`.
void DrawRun(const Draw op, uint64_t key, const float* x, float* out, int32_t begin, int32_t end) {
  if (x == nullptr) {
#pragma omp simd
    for (int32_t i = begin; i < end; ++i) out[i] = Drawn(op, key, i);
  } else {
#pragma omp simd
    for (int32_t i = begin; i < end; ++i) out[i] = x[i] * Drawn(op, key, i);
  }
}

}  // namespace

Kernel Build(const Blend& op, Builder&) {
  Blend ordered = op;
  if (!Varies(op.a)) std::swap(ordered.a, ordered.b);
  const Split columns = Split::Tasks(op.extents[2], 1);
  const Split rows = Split::Tasks(op.extents[0] * op.extents[1], columns.size + kLineFloats);
  Kernel kernel;
  Specialize<0, 1, 2>(Varies(op.a) + Varies(op.b), [&](auto factors) {
    Specialize<false, true>(op.accumulate, [&](auto accumulate) {
      kernel = [=](const Frame& frame) {
        frame.pool->Run(rows.count() * columns.count(), [&](int64_t task, int) {
          BlendRows<decltype(factors)::value, decltype(accumulate)::value>(
              frame, ordered, rows[task / columns.count()], columns[task % columns.count()]);
        });
      };
    });
  });
  return kernel;
}

Kernel Build(const MakeMask& op, Builder&) {
  return [op](const Frame& frame) {
    frame.ForEach(Split::Tasks(op.rows, op.columns), [&](Range rows) {
      if (op.indices) {
        MaskRows(frame.At<int32_t>(op.x), frame.At(op.mask), rows, op.columns, op.value);
      } else {
        MaskRows(frame.At(op.x), frame.At(op.mask), rows, op.columns, op.value);
      }
    });
  };
}

Kernel Build(const Draw& op, Builder&) {
  return [op](const Frame& frame) {
    frame.ForEach(Split::Tasks(op.examples * op.count, 2), [&](Range range) {
      Vectorized([=, step = frame.step(), x = frame.At(op.x), out = frame.At(op.out)] {
        for (int64_t e = range.begin / op.count; e * op.count < range.end; ++e) {
          const int64_t start = e * op.count;
          DrawRun(op, DrawKey(op, step, e), x == nullptr ? nullptr : x + start, out + start,
                  static_cast<int32_t>(std::max<int64_t>(range.begin - start, 0)),
                  static_cast<int32_t>(std::min(range.end - start, op.count)));
        }
      });
    });
  };
}

Kernel Build(const ToIndices& op, Builder&) {
  return [op](const Frame& frame) {
    for (int64_t i = 0; i < op.count; ++i) {
      const int32_t row = RowNamedBy(frame.At(op.x)[i], op.rows);
      frame.At<int32_t>(op.indices)[i] = std::max(row, 0);
      frame.At(op.faults)[i] = row < 0 ? NAN : 0;
    }
  };
}

Kernel Build(const Collect& op, Builder&) {
  return [op](const Frame& frame) {
    const auto* from = frame.At<int32_t>(op.from);
    auto* to = frame.At<int32_t>(op.to) + frame.step().first_example * op.to_stride;
    frame.ForEach(Split::Tasks(op.examples, op.words), [&](Range examples) {
      for (int64_t e = examples.begin; e < examples.end; ++e) {
        std::memcpy(to + e * op.to_stride, from + e * op.words, 4 * op.words);
      }
    });
  };
}

}  // namespace trainshed::trainer::cpu
