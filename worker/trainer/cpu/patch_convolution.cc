// A convolution and its gradients as matrix products of patches.
#include <algorithm>
#include <numeric>
#include <utility>
#include <vector>

#include "worker/trainer/cpu/convolution.h"
#include "worker/trainer/cpu/patches.h"
#include "worker/trainer/cpu/pooling.h"
#include "worker/trainer/cpu/window.h"

namespace trainshed::trainer::cpu {
namespace {

int64_t PatchFloats(const Window& w, int64_t groups) {
  return int64_t{w.window_h} * w.window_w * w.channels / groups;
}

// Along one axis, the input pixels that leave one remainder by the stride. The same taps reach
// them all, so their gradient is a convolution of dy with no stride.
struct AxisPhase {
  int32_t first = 0, pixels = 0;
  int32_t taps = 0, dilation = 1, pad = 0;  // Of that convolution.
  int32_t last_tap = 0, tap_step = 1;       // Its tap t is the kernel's last_tap - t * tap_step.
};

std::vector<AxisPhase> PhasesOf(int size, int window, int stride, int dilation, int pad) {
  std::vector<AxisPhase> phases(std::min(stride, size));
  const int common = std::gcd(stride, dilation);
  for (int first = 0; first < std::ssize(phases); ++first) {
    phases[first] = {first, (size - first + stride - 1) / stride, 0, dilation / common};
    phases[first].tap_step = stride / common;
  }
  for (int tap = 0; tap < window; ++tap) {
    const int first = ((tap * dilation - pad) % stride + stride) % stride;
    if (first >= size) continue;
    AxisPhase& phase = phases[first];
    ++phase.taps;
    phase.last_tap = tap;
    phase.pad = (tap * dilation - pad - first) / stride;
  }
  return phases;
}

// One phase's share of dx.
class PhaseGradient {
 public:
  PhaseGradient(const ConvolutionBackward& op, AxisPhase down, AxisPhase across, Builder& builder)
      : op_(op),
        down_(down),
        across_(across),
        window_{op.window.out_height,
                op.window.out_width,
                op.filters,
                down.pixels,
                across.pixels,
                down.taps,
                across.taps,
                1,
                1,
                down.dilation,
                across.dilation,
                down.pad,
                across.pad},
        strided_(op.window.stride_h > 1 || op.window.stride_w > 1),
        product_({.m = op.images * OutputPixels(window_),
                  .n = op.window.channels / op.groups,
                  .k = PatchFloats(window_, op.groups),
                  .groups = op.groups,
                  .transpose_b = true,
                  .accumulate = op.accumulate_dx && !strided_,
                  .bfloat16 = op.bfloat16,
                  .gathers_a = !Patches::AreInPlace(window_),
                  .gathers_b = down.taps * across.taps > 1,
                  .scatters_c = strided_},
                 builder) {}

  void operator()(const Frame& frame) const {
    const Patches patches = {frame.At(op_.dy), window_, op_.groups};
    const auto kernel = [&](const Block& block, float* buffer) {
      return ReadKernel(frame.At(op_.kernel), block, buffer);
    };
    const Stored<float> dx = {{frame.At(op_.dx), op_.window.channels},
                              op_.window.channels / op_.groups};
    if (!strided_) return product_.Run(frame, {patches, kernel}, dx);
    product_.RunScattered(frame, {patches, kernel},
                          [&](const Block& block, Rows<const float> sums) {
                            Scatter(block, sums, dx({block.group, {}, block.columns}));
                          });
  }

 private:
  // Rows are channels, and columns go through this phase's taps and each tap's filters.
  Rows<const float> ReadKernel(const float* kernel, const Block& block, float* buffer) const {
    const int64_t channels = op_.window.channels / op_.groups, filters = op_.filters / op_.groups;
    const Rows<float> out = {buffer, SpreadStride(block.columns.size())};
    for (int64_t column = block.columns.begin; column < block.columns.end;) {
      const int64_t tap = column / filters, filter = column % filters;
      const int64_t row = down_.last_tap - tap / across_.taps * down_.tap_step;
      const int64_t own =
          row * op_.window.window_w + across_.last_tap - tap % across_.taps * across_.tap_step;
      const Rows<const float> from = Stored<const float>{{kernel, op_.filters}, filters}(
          {block.group, {own * channels + block.rows.begin}, {filter}});
      const int64_t count = std::min(filters - filter, block.columns.end - column);
      if (count == block.columns.size()) return from;
      if (buffer == nullptr) return {};
      CopyBlock(from, {buffer + column - block.columns.begin, out.stride}, block.rows.size(),
                count);
      column += count;
    }
    return {out.data, out.stride};
  }

  void Scatter(const Block& block, Rows<const float> sums, Rows<float> dx) const {
    const Window& w = op_.window;
    for (int64_t i = block.rows.begin; i < block.rows.end; ++i) {
      const int64_t row = i / across_.pixels, image = row / down_.pixels;
      const int64_t pixel =
          (image * w.height + row % down_.pixels * w.stride_h + down_.first) * w.width +
          i % across_.pixels * w.stride_w + across_.first;
      SumRows({sums[i - block.rows.begin], 0}, dx[pixel], 1, block.columns.size(),
              op_.accumulate_dx);
    }
  }

  ConvolutionBackward op_;
  AxisPhase down_, across_;
  Window window_;
  bool strided_;
  BlockedProduct product_;
};

}  // namespace

// Each image's outputs must fit the cache.
bool PatchForwardPools(const Convolution& op) {
  return op.only_pooled && op.groups == 1 &&
         OutputPixels(op.window) *
                 (op.filters + std::min<int64_t>(PatchFloats(op.window, 1), 256)) <=
             1 << 17;
}

Kernel BuildPatchForward(const Convolution& op, const Pool* pool, Builder& builder) {
  const Window window = op.groups == 1 ? Simplified(op.window) : op.window;
  const bool pools = PatchForwardPools(op);
  const int64_t pixels = OutputPixels(window), filters = op.filters / op.groups;
  const BlockedProduct product({.m = op.images * pixels,
                                .n = filters,
                                .k = PatchFloats(window, op.groups),
                                .groups = op.groups,
                                .bfloat16 = op.bfloat16,
                                .gathers_a = !Patches::AreInPlace(window),
                                .scatters_c = pools,
                                .rows_together = pools ? pixels : 0},
                               builder);
  return [=, pool = pool != nullptr && pools ? *pool : Pool{}](const Frame& frame) {
    const Patches patches = {frame.At(op.x), window, op.groups};
    const Stored<const float> kernel = {{frame.At(op.kernel), op.filters}, filters};
    const BlockedProduct::Operands operands = {patches, kernel, frame.At(op.bias), op.activation};
    if (pool.y == kNone)
      return product.Run(frame, operands, {{frame.At(op.y), op.filters}, filters});
    product.RunScattered(frame, operands, [&](const Block& block, Rows<const float> y) {
      auto* positions = frame.At<int32_t>(pool.positions);
      for (int64_t row = block.rows.begin; row < block.rows.end; row += pixels) {
        const int64_t at = row / pixels * OutputPixels(pool.window) * filters;
        MaxPoolImage(pool.window, y[row - block.rows.begin], frame.At(pool.y) + at,
                     positions == nullptr ? nullptr : positions + at);
      }
    });
  };
}

Kernel BuildPatchInputGradient(const ConvolutionBackward& op, Builder& builder) {
  const Window& w = op.window;
  const auto columns = PhasesOf(w.width, w.window_w, w.stride_w, w.dilation_w, w.pad_left);
  const int64_t mark = builder.Mark();
  std::vector<Kernel> stages;
  bool all_reached = true;
  for (const AxisPhase& down :
       PhasesOf(w.height, w.window_h, w.stride_h, w.dilation_h, w.pad_top)) {
    for (const AxisPhase& across : columns) {
      if (down.taps == 0 || across.taps == 0) {
        all_reached = false;
        continue;
      }
      builder.Rewind(mark);
      stages.emplace_back(PhaseGradient(op, down, across, builder));
    }
  }
  if (!all_reached && !op.accumulate_dx) {
    stages.insert(stages.begin(), [op](const Frame& frame) {
      frame.ForEach(
          Split::Tasks(op.images * InputPixels(op.window) * op.window.channels, 1),
          [&](Range range) { std::fill_n(frame.At(op.dx) + range.begin, range.size(), 0); });
    });
  }
  return InTurn(std::move(stages));
}

Kernel BuildPatchKernelGradient(const ConvolutionBackward& op, Builder& builder) {
  const Window window = op.groups == 1 ? Simplified(op.window) : op.window;
  const int64_t filters = op.filters / op.groups;
  const BlockedProduct product({.m = PatchFloats(window, op.groups),
                                .n = filters,
                                .k = op.images * OutputPixels(window),
                                .groups = op.groups,
                                .transpose_a = true,
                                .accumulate = op.accumulate,
                                .bfloat16 = op.bfloat16,
                                .gathers_a = !Patches::AreInPlace(window)},
                               builder);
  return [=](const Frame& frame) {
    const Patches patches = {frame.At(op.x), window, op.groups};
    const Stored<const float> dy = {{frame.At(op.dy), op.filters}, filters};
    product.Run(frame, {patches, dy}, {{frame.At(op.dkernel), op.filters}, filters});
  };
}

}  // namespace trainshed::trainer::cpu
