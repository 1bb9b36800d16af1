// A convolution of 3 by 3 and its gradients by Winograd's algorithm: at each of 36 points, one
// matrix product of [tiles, channels] and [channels, filters]. It is always in float32, since the
// transforms would magnify the rounding of bfloat16 many times.
#include <algorithm>

#include "worker/trainer/cpu/convolution.h"
#include "worker/trainer/cpu/lanes.h"
#include "worker/trainer/cpu/panel_product.h"
#include "worker/trainer/cpu/window.h"
#include "worker/trainer/cpu/winograd_tiles.h"

namespace trainshed::trainer::cpu {
namespace winograd {
namespace {

// The forward pass, or with `mirrored` the input's gradient: the kernel's taps are then reversed,
// and its channels and filters swapped.
class Convolver {
 public:
  Convolver(const Convolution& op, bool mirrored, bool accumulate, Builder& builder)
      : op_(op),
        mirrored_(mirrored),
        accumulate_(accumulate),
        tiles_(CutTiles(op)),
        filters_(Split::Evenly(op.filters, tiles_.count() >= 4 ? 256 : DivideUp(op.filters, 4),
                               kPanelColumns)),
        inputs_(tiles_.size, op.window.channels),
        sums_(tiles_.size, filters_.size),
        kernel_stride_(SpreadStride(RightWords(op.window.channels, op.filters, false))),
        kernel_at_(builder.Shared(kPoints * kernel_stride_)),
        inputs_at_(builder.PerThread(inputs_.floats())),
        sums_at_(builder.PerThread(sums_.floats())),
        taps_at_(
            builder.PerThread(mirrored ? 9 * kLineFloats * RoundUp(op.filters, kLineFloats) : 0)) {}

  void operator()(const Frame& frame) const {
    const Window& w = op_.window;
    const Split channels = {w.channels, kLineFloats};
    frame.pool->Run(channels.count(),
                    [&](int64_t i, int thread) { TransformKernel(frame, thread, channels[i]); });
    // With few tiles the filters are shared out too, and each task transforms the inputs anew.
    const Split parts = {filters_.count(), tiles_.count() >= 4 ? filters_.count() : 1};
    frame.pool->Run(tiles_.count() * parts.count(), [&](int64_t task, int thread) {
      const Range tiles = tiles_[task / parts.count()], part = parts[task % parts.count()];
      TransformInputs(InputsOf(frame.At(op_.x), w), tiles, {0, w.channels}, inputs_,
                      frame.At(inputs_at_, thread));
      for (int64_t i = part.begin; i < part.end; ++i) Convolve(frame, thread, tiles, filters_[i]);
    });
    if (op_.activation.kind == ActivationKind::kRelu) return;
    if (op_.activation.kind == ActivationKind::kLinear) return;
    const int64_t count = op_.images * w.out_height * w.out_width * op_.filters;
    frame.ForEach(Split::Tasks(count, 1), [&](Range range) {
      FinishBlock({frame.At(op_.y) + range.begin, 0}, 1, range.size(), nullptr, op_.activation);
    });
  }

 private:
  // Few tiles keep the transforms in the second cache, but a large kernel must be used for many.
  static Split CutTiles(const Convolution& op) {
    const int64_t weights = int64_t{op.window.channels} * op.filters;
    const int64_t most = weights <= 64 * 64 ? 24 : weights <= 128 * 128 ? 48 : 96;
    const int64_t tiles = op.images * Tiling(op.window).per_image();
    // An even number of tasks keeps both of two threads busy to the end.
    const int64_t pieces = tiles <= 128 && most > 48 ? 1 : RoundUp(DivideUp(tiles, most), 2);
    return Split::Evenly(tiles, DivideUp(tiles, pieces), 2);
  }

  void TransformKernel(const Frame& frame, int thread, Range channels) const {
    const int64_t depth = op_.window.channels, filters = op_.filters;
    Rows<const float> taps = {frame.At(op_.kernel) + channels.begin * filters, depth * filters};
    if (mirrored_) {
      const Rows<float> turned = {frame.At(taps_at_, thread), kLineFloats * filters};
      for (int tap = 0; tap < 9; ++tap) {
        TransposeBlock({frame.At(op_.kernel) + (8 - tap) * depth * filters + channels.begin, depth},
                       {turned[tap], filters}, filters, channels.size());
      }
      taps = {turned.data, turned.stride};
    }
    Vectorized([=, out = frame.At(kernel_at_), stride = kernel_stride_,
                width = PanelWidth()](auto lanes) {
      constexpr int kLanes = decltype(lanes)::value;
      using Floats = typename Lanes<kLanes>::Floats;
      for (int64_t first = 0; first < filters; first += width) {
        for (int64_t c = 0; c < channels.size(); ++c) {
          for (int64_t f = first; f < std::min(first + width, filters); f += kLanes) {
            float* to = out + PlaceInPanels<kLanes>(width, depth, filters, channels.begin + c, f);
            Both<FromKernel, Floats>(
                [&](Floats& value, int i, int j) {
                  Lanes<kLanes>::Load(value, taps[3 * i + j] + c * filters + f, filters - f);
                },
                [&](Floats& value, int i, int j) {
                  Lanes<kLanes>::At(to + (i * kSide + j) * stride) = value;
                });
          }
        }
      }
    });
  }

  void Convolve(const Frame& frame, int thread, Range tiles, Range filters) const {
    const Window& w = op_.window;
    float* sums = frame.At(sums_at_, thread);
    for (int point = 0; point < kPoints; ++point) {
      const float* inputs = frame.At(inputs_at_, thread) + point * inputs_.point_stride;
      const float* kernel =
          frame.At(kernel_at_) + point * kernel_stride_ + filters.begin * w.channels;
      Upcoming next;
      if (point + 1 < kPoints) {
        next.Add({sums + (point + 1) * sums_.point_stride, sums_.row_stride}, tiles.size(),
                 filters.size());
        next.Add({inputs + inputs_.point_stride, inputs_.row_stride}, tiles.size(), w.channels);
        next.Add({kernel + kernel_stride_, 0}, 1, RightWords(w.channels, filters.size(), false));
      }
      Multiply({.a = {{inputs, inputs_.row_stride}},
                .packed_b = kernel,
                .c = {sums + point * sums_.point_stride, sums_.row_stride},
                .rows = tiles.size(),
                .columns = filters.size(),
                .depth = w.channels,
                .upcoming = &next});
    }
    WriteTiles(sums, sums_, tiles, filters,
               {frame.At(op_.y), Tiling(w), w.out_height, w.out_width, op_.filters},
               {frame.At(op_.bias), op_.activation.kind == ActivationKind::kRelu, accumulate_});
  }

  Convolution op_;
  bool mirrored_, accumulate_;
  Split tiles_, filters_;
  PointMatrices inputs_, sums_;
  int64_t kernel_stride_;
  Scratch kernel_at_, inputs_at_, sums_at_, taps_at_;
};

// Each task sums one block of channels and filters, over one share of the tiles.
class Correlator {
 public:
  Correlator(const ConvolutionBackward& op, Builder& builder)
      : op_(op),
        channels_(Split::Evenly(op.window.channels, 144, kLineFloats)),
        filters_(Split::Evenly(op.filters, 128, kPanelColumns)),
        tiles_(Split::Evenly(op.images * Tiling(op.window).per_image(), 64)),
        shares_(CutShares(tiles_.count(), channels_.count() * filters_.count())),
        inputs_(tiles_.size, channels_.size),
        slopes_(tiles_.size, filters_.size),
        sums_(channels_.size, filters_.size),
        inputs_at_(builder.PerThread(inputs_.floats())),
        slopes_at_(builder.PerThread(slopes_.floats())),
        sums_at_(builder.PerThread(sums_.floats())),
        partial_at_(builder.Shared(shares_.count() > 1 ? shares_.count() * size() : 0)) {}

  void operator()(const Frame& frame) const {
    const int64_t blocks = channels_.count() * filters_.count();
    const bool whole = shares_.count() == 1;
    frame.pool->Run(blocks * shares_.count(), [&](int64_t task, int thread) {
      const Range channels = channels_[task % blocks / filters_.count()];
      const Range filters = filters_[task % filters_.count()];
      Sum(frame, thread, shares_[task / blocks], channels, filters);
      Write(frame.At(sums_at_, thread), channels, filters, whole && op_.accumulate,
            whole ? frame.At(op_.dkernel) : frame.At(partial_at_) + task / blocks * size());
    });
    if (whole) return;
    frame.ForEach(Split::Tasks(size(), shares_.count()), [&](Range range) {
      SumRows({frame.At(partial_at_) + range.begin, size()}, frame.At(op_.dkernel) + range.begin,
              shares_.count(), range.size(), op_.accumulate);
    });
  }

 private:
  // From 4 to 32 tasks, as far as each then has 8 runs of tiles to repay its own sums.
  static Split CutShares(int64_t runs, int64_t blocks) {
    const int64_t shares = std::clamp(runs / 16 * 2, DivideUp(4, blocks), DivideUp(32, blocks));
    return Split::Evenly(runs, DivideUp(runs, shares));
  }

  int64_t size() const { return 9 * int64_t{op_.window.channels} * op_.filters; }

  void Sum(const Frame& frame, int thread, Range share, Range channels, Range filters) const {
    const Window& w = op_.window;
    float *inputs = frame.At(inputs_at_, thread), *slopes = frame.At(slopes_at_, thread);
    for (int64_t i = share.begin; i < share.end; ++i) {
      TransformInputs(InputsOf(frame.At(op_.x), w), tiles_[i], channels, inputs_, inputs);
      TransformSlopes({frame.At(op_.dy), Tiling(w), w.out_height, w.out_width, op_.filters},
                      tiles_[i], filters, slopes_, slopes);
      for (int point = 0; point < kPoints; ++point) {
        Upcoming next;
        if (point + 1 < kPoints) {
          next.Add({inputs + (point + 1) * inputs_.point_stride, inputs_.row_stride},
                   tiles_[i].size(), channels.size());
          next.Add({slopes + (point + 1) * slopes_.point_stride, 0}, 1,
                   RightWords(tiles_[i].size(), filters.size(), false));
        }
        Multiply({.a = {{inputs + point * inputs_.point_stride, inputs_.row_stride}, true},
                  .packed_b = slopes + point * slopes_.point_stride,
                  .c = {frame.At(sums_at_, thread) + point * sums_.point_stride, sums_.row_stride},
                  .rows = channels.size(),
                  .columns = filters.size(),
                  .depth = tiles_[i].size(),
                  .accumulate = i > share.begin,
                  .upcoming = &next});
      }
    }
  }

  void Write(const float* sums, Range channels, Range filters, bool accumulate, float* out) const {
    Vectorized([=, matrices = sums_, width = int64_t{op_.filters}, tap = size() / 9](auto lanes) {
      using L = Lanes<decltype(lanes)::value>;
      using Floats = typename L::Floats;
      for (int64_t c = 0; c < channels.size(); ++c) {
        for (int64_t f = 0; f < filters.size(); f += lanes) {
          const int64_t count = filters.size() - f;
          const float* from = sums + c * matrices.row_stride + f;
          float* to = out + (channels.begin + c) * width + filters.begin + f;
          Both<ToKernel, Floats>(
              [&](Floats& value, int i, int j) {
                L::Load(value, from + (i * kSide + j) * matrices.point_stride, count);
              },
              [&](Floats& value, int i, int j) {
                Floats before = {};
                if (accumulate) L::Load(before, to + (3 * i + j) * tap, count);
                L::Store(to + (3 * i + j) * tap, before + value, count);
              });
        }
      }
    });
  }

  ConvolutionBackward op_;
  Split channels_, filters_, tiles_, shares_;
  PointMatrices inputs_, slopes_, sums_;
  Scratch inputs_at_, slopes_at_, sums_at_, partial_at_;
};

}  // namespace
}  // namespace winograd

bool WinogradIsQuicker(const Window& w, int64_t images, int64_t filters, bool bfloat16) {
  if (w.window_h != 3 || w.window_w != 3 || w.stride_h != 1 || w.stride_w != 1 ||
      w.dilation_h != 1 || w.dilation_w != 1 || std::min<int64_t>(w.channels, filters) < 32) {
    return false;
  }
  // In the time of a multiplication: a transformed number costs about 28, and a weight about 32.
  const auto tiles = static_cast<double>(images * winograd::Tiling(w).per_image());
  const auto weights = static_cast<double>(w.channels * filters);
  const double transformed =
      winograd::kPoints *
      ((tiles + 32) * weights + 28 * tiles * static_cast<double>(w.channels + filters));
  const double direct = 9 * weights * static_cast<double>(images * w.out_height * w.out_width);
  return transformed < direct / (!bfloat16 || !MultipliesBfloat16() ? 1
                                 : HasMatrixTiles()                 ? 5
                                                                    : 1.8);
}

Kernel BuildWinogradForward(const Convolution& op, Builder& builder) {
  return winograd::Convolver(op, /*mirrored=*/false, /*accumulate=*/false, builder);
}

Kernel BuildWinogradInputGradient(const ConvolutionBackward& op, Builder& builder) {
  return winograd::Convolver({.x = op.dy,
                              .kernel = op.kernel,
                              .y = op.dx,
                              .images = op.images,
                              .window = Mirrored(op.window, op.filters),
                              .filters = op.window.channels},
                             /*mirrored=*/true, op.accumulate_dx, builder);
}

Kernel BuildWinogradKernelGradient(const ConvolutionBackward& op, Builder& builder) {
  return winograd::Correlator(op, builder);
}

}  // namespace trainshed::trainer::cpu
