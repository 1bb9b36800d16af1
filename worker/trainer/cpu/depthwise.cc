// A depthwise convolution and its gradients. Each task copies the rows that it reads into a ring in
// its cache, with their padding, so that the loops over the taps meet no edge.
#include <algorithm>
#include <numeric>

#include "worker/trainer/cpu/blocks.h"
#include "worker/trainer/cpu/convolution.h"
#include "worker/trainer/cpu/lanes.h"
#include "worker/trainer/cpu/window.h"

namespace trainshed::trainer::cpu {
namespace {

constexpr int kPixelsAtOnce = 7;
constexpr int kTapsAtOnce = 9;

// One output row, as its loops see it.
struct DepthwiseRow {
  // Asks memory for some more of what the next row will load.
  void FetchAhead(int64_t& done, int64_t floats) const {
    for (const int64_t end = std::min(done + floats, ahead_floats); done < end;
         done += kLineFloats) {
      __builtin_prefetch(ahead + done, 0, 2);
    }
  }

  // Each points to what the row's first pixel reads, or is null if the whole row reads zeros there.
  const float* const* taps;
  int64_t tap_count, pixel_step;
  int64_t pixels, channels;
  const float* ahead;
  int64_t ahead_floats;
};

// The rows of padded images that one output row reads. In a padded image the pixels of the real one
// are `spread` apart, with zeros between them: that makes a strided convolution's dx a convolution.
// Each channel is there `copies` times, once for each of its filters.
class RowRing {
 public:
  RowRing(const Window& window, int64_t spread_h, int64_t spread_w, int64_t copies,
          Builder& builder)
      : w_(window),
        spread_h_(spread_h),
        spread_w_(spread_w),
        copies_(copies),
        rows_(int64_t{w_.window_h - 1} * w_.dilation_h + 1),
        pixels_((RoundUp(w_.out_width, kPixelsAtOnce) - 1) * w_.stride_w +
                int64_t{w_.window_w - 1} * w_.dilation_w + 1),
        pixel_floats_(SpreadStride(w_.channels * copies)),
        ring_(builder.PerThread(rows_ * pixels_ * pixel_floats_)),
        taps_(builder.PerThread(2 * int64_t{w_.window_h} * w_.window_w)) {}

  // Calls body(output row, DepthwiseRow) for each of `rows`, which count through all the images.
  template <typename Body>
  void ForEachRow(const Frame& frame, int thread, const float* images, Range rows,
                  const Body& body) const {
    const Rows<float> ring = {frame.At(ring_, thread), pixels_ * pixel_floats_};
    const auto** taps = frame.At<const float*>(taps_, thread);
    std::fill_n(ring.data, rows_ * ring.stride, 0.0f);
    for (int64_t row = rows.begin, loaded = 0; row < rows.end; ++row) {
      const int64_t top = row % w_.out_height * w_.stride_h;
      const float* image = images + row / w_.out_height * InputPixels(w_) * w_.channels;
      for (loaded = top == 0 ? 0 : std::max(loaded, top); loaded < top + rows_; ++loaded) {
        if (IsReal(loaded)) Load(image, loaded, ring[loaded % rows_]);
      }
      for (int64_t i = 0, tap = 0; i < w_.window_h; ++i) {
        const int64_t padded = top + i * w_.dilation_h;
        const float* first = IsReal(padded) ? ring[padded % rows_] : nullptr;
        for (int64_t j = 0; j < w_.window_w; ++j) {
          taps[tap++] = first == nullptr ? nullptr : first + j * w_.dilation_w * pixel_floats_;
        }
      }
      const int64_t next = DivideUp(std::max<int64_t>(loaded - w_.pad_top, 0), spread_h_);
      const int64_t row_floats = int64_t{w_.width} * w_.channels;
      body(row, DepthwiseRow{taps, int64_t{w_.window_h} * w_.window_w, w_.stride_w * pixel_floats_,
                             w_.out_width, w_.channels * copies_, image + next * row_floats,
                             w_.stride_h * row_floats});
    }
  }

 private:
  bool IsReal(int64_t padded) const {
    const int64_t row = padded - w_.pad_top;
    return row >= 0 && row % spread_h_ == 0 && row / spread_h_ < w_.height;
  }

  void Load(const float* image, int64_t padded, float* to) const {
    const float* from = image + (padded - w_.pad_top) / spread_h_ * w_.width * w_.channels;
    Vectorized([=, *this](auto lanes) {
      for (int64_t x = 0, at = w_.pad_left; x < w_.width && at < pixels_; ++x, at += spread_w_) {
        if (at < 0) continue;
        const float* pixel = from + x * w_.channels;
        float* padded_pixel = to + at * pixel_floats_;
        if (copies_ == 1)
          Lanes<decltype(lanes)::value>::CopyPadded(pixel, padded_pixel, w_.channels);
        for (int64_t c = 0; copies_ > 1 && c < w_.channels; ++c) {
          std::fill_n(padded_pixel + c * copies_, copies_, pixel[c]);
        }
      }
    });
  }

  Window w_;
  int64_t spread_h_, spread_w_, copies_;
  int64_t rows_, pixels_, pixel_floats_;
  Scratch ring_, taps_;
};

// Long runs of rows repay filling the ring.
Split RowTasks(const Window& w, int64_t images) {
  return Split::Tasks(images * w.out_height, int64_t{w.out_width} * w.channels, 32);
}

// y = (or +=) the sum over the taps. `kernel`'s stride may be negative.
template <int kLanes>
void ConvolveRow(const DepthwiseRow& row, Rows<const float> kernel, float* y, bool accumulate) {
  using L = Lanes<kLanes>;
  const int64_t pace =
      DivideUp(row.ahead_floats * kPixelsAtOnce * kLanes, row.pixels * row.channels);
  for (int64_t pixel = 0, fetched = 0; pixel < row.pixels; pixel += kPixelsAtOnce) {
    for (int64_t c = 0; c < row.channels; c += kLanes) {
      row.FetchAhead(fetched, pace);
      typename L::Floats sums[kPixelsAtOnce] = {}, values;
      for (int64_t tap = 0; tap < row.tap_count; ++tap) {
        if (row.taps[tap] == nullptr) continue;
        L::Load(values, kernel[tap] + c, row.channels - c);
        const float* x = row.taps[tap] + pixel * row.pixel_step + c;
#pragma GCC unroll 7
        for (int i = 0; i < kPixelsAtOnce; ++i) sums[i] += values * L::At(x + i * row.pixel_step);
      }
#pragma GCC unroll 7
      for (int i = 0; i < kPixelsAtOnce; ++i) {
        if (pixel + i == row.pixels) break;
        float* out = y + (pixel + i) * row.channels + c;
        __builtin_prefetch(out + row.pixels * row.channels, 1, 2);
        if (accumulate) {
          L::Load(values, out, row.channels - c);
          sums[i] += values;
        }
        L::Store(out, sums[i], row.channels - c);
      }
    }
  }
}

// Adds the row's share to the kernel's gradient, whose rows are whole vectors.
template <int kLanes>
void CorrelateRow(const DepthwiseRow& row, const float* dy, Rows<float> dkernel) {
  using L = Lanes<kLanes>;
  constexpr int64_t kRun = 28;  // Pixels, whose lines stay in the first cache.
  const int64_t pace = DivideUp(row.ahead_floats * kLanes, row.pixels * row.channels);
  for (int64_t next = 0, fetched = 0; next < row.tap_count;) {
    int64_t chosen[kTapsAtOnce];
    int count = 0;
    for (; next < row.tap_count && count < kTapsAtOnce; ++next) {
      if (row.taps[next] != nullptr) chosen[count++] = next;
    }
    if (count == 0) return;
    const float* x[kTapsAtOnce];
#pragma GCC unroll 9
    for (int t = 0; t < kTapsAtOnce; ++t) x[t] = row.taps[chosen[std::min(t, count - 1)]];
    for (int64_t first = 0; first < row.pixels; first += kRun) {
      for (int64_t c = 0; c < row.channels; c += kLanes) {
        typename L::Floats sums[kTapsAtOnce] = {}, slope;
        for (int64_t pixel = first; pixel < std::min(first + kRun, row.pixels); ++pixel) {
          row.FetchAhead(fetched, pace);
          __builtin_prefetch(dy + (row.pixels + pixel) * row.channels + c, 0, 2);
          L::Load(slope, dy + pixel * row.channels + c, row.channels - c);
#pragma GCC unroll 9
          for (int t = 0; t < kTapsAtOnce; ++t) {
            sums[t] += slope * L::At(x[t] + pixel * row.pixel_step + c);
          }
        }
#pragma GCC unroll 9
        for (int t = 0; t < kTapsAtOnce; ++t) {
          if (t < count) L::At(dkernel[chosen[t]] + c) += sums[t];
        }
      }
    }
  }
}

void Convolve(const DepthwiseRow& row, Rows<const float> kernel, float* y, bool accumulate) {
  Vectorized([=](auto lanes) { ConvolveRow<decltype(lanes)::value>(row, kernel, y, accumulate); });
}

}  // namespace

bool PadsLittle(const Window& w) {
  return w.stride_w <= 16 && RowsRead(w) <= int64_t{4} * w.height + 64 &&
         ColumnsRead(w) <= int64_t{4} * w.width + 64;
}

Kernel BuildDepthwiseForward(const Convolution& op, Builder& builder) {
  const RowRing ring(op.window, 1, 1, op.filters / op.groups, builder);
  return [=, tasks = RowTasks(op.window, op.images)](const Frame& frame) {
    frame.pool->Run(tasks.count(), [&](int64_t task, int thread) {
      const auto write = [&](int64_t at, const DepthwiseRow& row) {
        const Rows<float> y = {frame.At(op.y) + at * row.pixels * op.filters, op.filters};
        Convolve(row, {frame.At(op.kernel), op.filters}, y.data, /*accumulate=*/false);
        FinishBlock(y, row.pixels, op.filters, frame.At(op.bias), op.activation);
      };
      ring.ForEachRow(frame, thread, frame.At(op.x), tasks[task], write);
    });
  };
}

Kernel BuildDepthwiseInputGradient(const ConvolutionBackward& op, Builder& builder) {
  const Window mirror = Mirrored(op.window, op.filters);
  const RowRing ring(mirror, op.window.stride_h, op.window.stride_w, 1, builder);
  const int64_t copies = op.filters / op.groups, row_floats = int64_t{op.window.width} * op.groups;
  const Scratch by_filter = builder.PerThread(copies > 1 ? row_floats * copies : 0);
  const int64_t last_tap = int64_t{mirror.window_h} * mirror.window_w - 1;
  return [=, tasks = RowTasks(mirror, op.images)](const Frame& frame) {
    const Rows<const float> reversed = {frame.At(op.kernel) + last_tap * op.filters, -op.filters};
    frame.pool->Run(tasks.count(), [&](int64_t task, int thread) {
      const auto write = [&](int64_t at, const DepthwiseRow& row) {
        float *dx = frame.At(op.dx) + at * row_floats, *terms = frame.At(by_filter, thread);
        if (copies == 1) return Convolve(row, reversed, dx, op.accumulate_dx);
        Convolve(row, reversed, terms, /*accumulate=*/false);
        for (int64_t i = 0; i < row_floats; ++i, terms += copies) {
          dx[i] = std::accumulate(terms, terms + copies, op.accumulate_dx ? dx[i] : 0);
        }
      };
      ring.ForEachRow(frame, thread, frame.At(op.dy), tasks[task], write);
    });
  };
}

Kernel BuildDepthwiseKernelGradient(const ConvolutionBackward& op, Builder& builder) {
  const Window& w = op.window;
  const RowRing ring(w, 1, 1, op.filters / op.groups, builder);
  const Split tasks = RowTasks(w, op.images);
  const int64_t tap_count = int64_t{w.window_h} * w.window_w, channels = op.filters;
  const int64_t stride = RoundUp(channels, kLineFloats), size = tap_count * stride;
  const Scratch partial = builder.Shared(tasks.count() * size);
  return [=](const Frame& frame) {
    frame.pool->Run(tasks.count(), [&](int64_t task, int thread) {
      const Rows<float> sums = {frame.At(partial) + task * size, stride};
      std::fill_n(sums.data, size, 0.0f);
      ring.ForEachRow(
          frame, thread, frame.At(op.x), tasks[task], [&](int64_t at, const DepthwiseRow& row) {
            const float* dy = frame.At(op.dy) + at * w.out_width * channels;
            Vectorized([=](auto lanes) { CorrelateRow<decltype(lanes)::value>(row, dy, sums); });
          });
    });
    for (int64_t tap = 0; tap < tap_count; ++tap) {
      SumRows({frame.At(partial) + tap * stride, size}, frame.At(op.dkernel) + tap * channels,
              tasks.count(), channels, op.accumulate);
    }
  };
}

}  // namespace trainshed::trainer::cpu
