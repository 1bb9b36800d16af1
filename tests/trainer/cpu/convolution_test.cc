#include <gtest/gtest.h>

#include <algorithm>
#include <cmath>
#include <functional>

#include "tests/trainer/cpu/rig.h"

namespace trainshed::trainer {
namespace {

struct Case {
  int64_t images;
  Window window;
  int32_t filters;
  int32_t groups = 1;
};

// Fills in the output's size, and with `same` the padding, as Keras does.
Window Slide(Window w, bool same) {
  const auto axis = [same](int size, int span, int stride, int* out, int* pad) {
    *out = same ? (size + stride - 1) / stride : (size - span) / stride + 1;
    *pad = same ? std::max((*out - 1) * stride + span - size, 0) / 2 : 0;
  };
  axis(w.height, (w.window_h - 1) * w.dilation_h + 1, w.stride_h, &w.out_height, &w.pad_top);
  axis(w.width, (w.window_w - 1) * w.dilation_w + 1, w.stride_w, &w.out_width, &w.pad_left);
  return w;
}

// One for each way of cutting up the work, and then random ones.
std::vector<Case> Cases() {
  std::vector<Case> cases = {
      {37, Slide({6, 6, 16, 0, 0, 3, 3}, true), 8},         // Several images in a block.
      {2, Slide({50, 47, 3, 0, 0, 3, 3}, true), 17},        // Several blocks in an image.
      {5, Slide({7, 6, 48, 0, 0, 3, 3}, true), 12},         // Several blocks in a patch.
      {5, Slide({300, 400, 1, 0, 0, 2, 400}, false), 3},    // As wide as the image: no copy.
      {3, Slide({9, 8, 5, 0, 0, 1, 1}, false), 20},         // Pointwise: no copy.
      {3, Slide({9, 8, 5, 0, 0, 1, 1, 2, 2}, false), 70},   // Pixels that no tap reaches.
      {3, Slide({1, 130, 4, 0, 0, 1, 2, 1, 3}, false), 9},  // Patches that do not overlap.
      {4, Slide({8, 8, 32, 0, 0, 3, 3}, false), 16},        // Whole vectors, and no padding.
      {2, {5, 4, 3, 7, 6, 2, 3, 2, 2, 1, 1, 4, 5}, 5},      // Windows wholly in the padding.
      // Winograd's algorithm: few tiles, many, and several blocks of channels and filters.
      {3, Slide({16, 15, 40, 0, 0, 3, 3}, true), 70},
      {4, Slide({30, 34, 35, 0, 0, 3, 3}, false), 33},
      {3, {10, 12, 150, 12, 12, 3, 3, 1, 1, 1, 1, 3, 0}, 135},
      // Groups, and depthwise ones.
      {3, Slide({9, 8, 12, 0, 0, 3, 2, 2, 1}, true), 9, 3},
      {3, Slide({9, 8, 12, 0, 0, 1, 1}, true), 40, 2},
      {3, Slide({9, 8, 5, 0, 0, 3, 3}, true), 10, 5},
      {2, Slide({9, 8, 5, 0, 0, 3, 3, 2, 2}, true), 35, 5},
      {2, Slide({9, 40, 4, 0, 0, 2, 2, 1, 17}, true), 4, 4},
      {9, Slide({31, 30, 40, 0, 0, 3, 3}, true), 40, 40},
      {3, Slide({12, 9, 19, 0, 0, 5, 5, 2, 2}, true), 19, 19},
      {2, Slide({14, 13, 3, 0, 0, 2, 3, 3, 4}, false), 3, 3},
      {2, Slide({9, 11, 16, 0, 0, 3, 2, 1, 1, 2, 3}, true), 16, 16},
      {2, {5, 4, 3, 7, 6, 2, 3, 2, 2, 1, 1, 4, 5}, 3, 3},
  };
  std::mt19937 random(2);  // NOLINT(bugprone-random-generator-seed): runs must repeat.
  const auto upto = [&](int most) { return static_cast<int>(random() % most) + 1; };
  for (int i = 0; i < 24; ++i) {
    const Window window = {i % 4 == 0 ? 7 : 6 + upto(6),
                           6 + upto(8),
                           upto(i % 2 ? 3 : 20),
                           0,
                           0,
                           upto(3),
                           upto(4),
                           upto(2),
                           upto(3),
                           upto(2),
                           upto(2)};
    cases.push_back({upto(5), Slide(window, i % 3 != 0), upto(20)});
  }
  return cases;
}

// Calls visit(output pixel, tap, input pixel) for each tap that is inside its image.
void ForEachTap(int64_t images, const Window& w,
                const std::function<void(int64_t, int64_t, int64_t)>& visit) {
  const int64_t pixels = int64_t{w.out_height} * w.out_width;
  for (int64_t out = 0; out < images * pixels; ++out) {
    for (int64_t tap = 0; tap < int64_t{w.window_h} * w.window_w; ++tap) {
      const int64_t row =
          out % pixels / w.out_width * w.stride_h + tap / w.window_w * w.dilation_h - w.pad_top;
      const int64_t column =
          out % w.out_width * w.stride_w + tap % w.window_w * w.dilation_w - w.pad_left;
      if (row < 0 || row >= w.height || column < 0 || column >= w.width) continue;
      visit(out, tap, (out / pixels * w.height + row) * w.width + column);
    }
  }
}

// Calls visit(place in y, place in the kernel, place in x) for each term of the convolution.
template <typename Visit>
void ForEachTerm(const Case& c, const Visit& visit) {
  const int64_t channels = c.window.channels, own = channels / c.groups;
  const int64_t filters = c.filters / c.groups;
  ForEachTap(c.images, c.window, [&](int64_t out, int64_t tap, int64_t in) {
    for (int64_t i = 0; i < channels; ++i) {
      for (int64_t f = i / own * filters; f < (i / own + 1) * filters; ++f) {
        visit(out * c.filters + f, (tap * own + i % own) * c.filters + f, in * channels + i);
      }
    }
  });
}

int64_t InputSize(int64_t images, const Window& w) {
  return images * w.height * w.width * w.channels;
}
int64_t OutputSize(int64_t images, const Window& w, int64_t channels) {
  return images * w.out_height * w.out_width * channels;
}
int64_t KernelSize(const Case& c) {
  return int64_t{c.window.window_h} * c.window.window_w * c.window.channels * c.filters / c.groups;
}

Convolution MakeConvolution(Rig& rig, const Case& c, ActivationKind activation,
                            bool bfloat16 = false) {
  return {rig.Factors(InputSize(c.images, c.window), bfloat16),
          rig.Factors(KernelSize(c), bfloat16),
          rig.Output(OutputSize(c.images, c.window, c.filters)),
          rig.Random(c.filters),
          c.images,
          c.window,
          c.filters,
          {activation},
          false,
          c.groups,
          bfloat16};
}

Pool MakePool(Rig& rig, Offset x, int64_t images, const Window& window, bool maximum) {
  const int64_t size = OutputSize(images, window, window.channels);
  return {x, rig.Output(size), maximum ? rig.Output(size) : kNone, kNone, images, window, maximum};
}

void CheckForward(bool bfloat16) {
  for (int number = 0; const Case& c : Cases()) {
    SCOPED_TRACE(number++);
    Rig rig;
    rig.prefer_library = number % 2 == 0;
    const Convolution op = MakeConvolution(rig, c, ActivationKind::kRelu, bfloat16);
    const Values x = rig.Read(op.x), kernel = rig.Read(op.kernel), bias = rig.Read(op.bias);
    Values y(OutputSize(c.images, c.window, c.filters));
    ForEachTerm(c, [&](int64_t out, int64_t k, int64_t in) { y[out] += kernel[k] * x[in]; });
    for (size_t i = 0; i < y.size(); ++i) y[i] = std::max(y[i] + bias[i % c.filters], 0.0);
    rig.Run({Op(op)});
    rig.ExpectNear(op.y, y);
  }
}

TEST(ConvolutionTest, MatchesTheDefinition) { CheckForward(false); }
TEST(ConvolutionTest, MatchesTheDefinitionInBfloat16) { CheckForward(true); }

// Winograd's algorithm mixes the pixels of a tile, and a ReLU's slope depends on exact zeros.
TEST(ConvolutionTest, BlankPatchesGiveExactZeros) {
  Rig rig;
  const Case c = {6, Slide({16, 16, 64, 0, 0, 3, 3}, true), 64};
  Convolution op = MakeConvolution(rig, c, ActivationKind::kLinear);
  Values x = rig.Read(op.x);
  const auto column = [](size_t i) { return i / 64 % 16; };
  for (size_t i = 0; i < x.size(); ++i) x[i] *= column(i) >= 7;
  op.x = rig.Floats(x);
  op.bias = kNone;
  rig.Run({Op(op)});
  const Values y = rig.Read(op.y);
  int64_t noisy = 0;
  for (size_t i = 0; i < y.size(); ++i) {
    noisy += column(i) < 6 && y[i] != 0;
  }
  EXPECT_EQ(noisy, 0);
}

TEST(ConvolutionTest, PoolsAsASeparatePoolDoes) {
  for (int number = 0; const Case& c : Cases()) {
    SCOPED_TRACE(number++);
    Rig rig;
    Convolution op = MakeConvolution(rig, c, ActivationKind::kLinear);
    const Window window =
        Slide({c.window.out_height, c.window.out_width, c.filters, 0, 0, 2, 3, 2, 2}, true);
    const Pool apart = MakePool(rig, op.y, c.images, window, true);
    const Pool fused = MakePool(rig, op.y, c.images, window, true);
    rig.Run({Op(op), Op(apart)});
    op.only_pooled = true;
    rig.Run({Op(op), Op(fused)}, op.y);
    rig.ExpectNear(fused.y, rig.Read(apart.y), 0);
    EXPECT_EQ(rig.ReadIntegers(fused.positions), rig.ReadIntegers(apart.positions));
  }
}

// Gives `op` a dy that is mostly zeros, and returns its dense form.
Values PickGradients(Rig& rig, ConvolutionBackward& op) {
  const int64_t pixels = OutputSize(1, op.window, 1);
  op.picks = 5;
  op.dy = rig.Mask(op.images * op.picks * op.filters);
  Values picked = rig.Read(op.dy), dense(op.images * pixels * op.filters);
  std::vector<int32_t> positions;
  for (int64_t i = 0; i < std::ssize(picked); ++i) {
    picked[i] *= static_cast<double>(rig.random() % 9) - 4;
    positions.push_back(static_cast<int32_t>(rig.random() % pixels));
    const int64_t image = i / op.filters / op.picks;
    dense[(image * pixels + positions[i]) * op.filters + i % op.filters] += picked[i];
  }
  op.dy = rig.Floats(picked);
  op.positions = rig.Integers(positions);
  return dense;
}

void CheckGradients(bool sparse, bool bfloat16 = false) {
  for (int number = 0; const Case& c : Cases()) {
    SCOPED_TRACE(number++);
    if (sparse && c.groups > 1) continue;
    Rig rig;
    rig.prefer_library = number % 4 < 2;
    ConvolutionBackward op = {
        .x = rig.Factors(InputSize(c.images, c.window), bfloat16),
        .kernel = rig.Factors(KernelSize(c), bfloat16),
        .dy = rig.Factors(OutputSize(c.images, c.window, c.filters), bfloat16),
        .images = c.images,
        .window = c.window,
        .filters = c.filters,
        .accumulate = number % 2 == 0,
        .accumulate_dx = !sparse && (number % 2 == 0) == bfloat16,
        .groups = c.groups,
        .bfloat16 = bfloat16};
    const Values dy = sparse ? PickGradients(rig, op) : rig.Read(op.dy);
    const Values x = rig.Read(op.x), kernel = rig.Read(op.kernel);
    const Offset dx_at = op.accumulate_dx ? rig.Random(std::ssize(x)) : rig.Output(std::ssize(x));
    const Offset dkernel_at = op.accumulate ? rig.Random(KernelSize(c)) : rig.Output(KernelSize(c));
    Values dx = op.accumulate_dx ? rig.Read(dx_at) : Values(x.size());
    Values dkernel = op.accumulate ? rig.Read(dkernel_at) : Values(kernel.size());
    ForEachTerm(c, [&](int64_t out, int64_t k, int64_t in) {
      dx[in] += dy[out] * kernel[k];
      dkernel[k] += dy[out] * x[in];
    });
    ConvolutionBackward other = op;
    op.dx = dx_at;
    const bool apart = number % 3 == 1;
    (apart ? other : op).dkernel = dkernel_at;
    rig.Run(apart ? std::vector{Op(op), Op(other)} : std::vector{Op(op)});
    rig.ExpectNear(dx_at, dx);
    rig.ExpectNear(dkernel_at, dkernel);
  }
}

TEST(ConvolutionTest, GradientsMatchTheDefinition) { CheckGradients(false); }
TEST(ConvolutionTest, GradientsMatchTheDefinitionInBfloat16) { CheckGradients(false, true); }
TEST(ConvolutionTest, SparseGradientsMatchTheDefinition) { CheckGradients(true); }

TEST(PoolTest, MaximumAndItsGradientMatchTheDefinition) {
  for (const int32_t channels : {1, 5, 16, 42}) {
    SCOPED_TRACE(channels);
    Rig rig;
    const Window w = Slide({9, 11, channels, 0, 0, 3, 3, 2, 2}, true);
    // Many ties, of which the first must win.
    const Pool op = MakePool(rig, rig.Mask(InputSize(30, w)), 30, w, true);
    const Values x = rig.Read(op.x);
    const PoolBackward back = {op, rig.Random(OutputSize(30, w, channels)),
                               rig.Output(std::ssize(x))};
    const Values dy = rig.Read(back.dy);
    Values y(dy.size(), -1), dx(x.size());
    std::vector<int64_t> winners(y.size());
    ForEachTap(30, w, [&](int64_t out, int64_t, int64_t in) {
      for (int64_t c = 0; c < channels; ++c) {
        if (x[in * channels + c] <= y[out * channels + c]) continue;
        y[out * channels + c] = x[winners[out * channels + c] = in * channels + c];
      }
    });
    for (size_t i = 0; i < y.size(); ++i) dx[winners[i]] += dy[i];
    rig.Run({Op(op), Op(back)});
    rig.ExpectNear(op.y, y);
    rig.ExpectNear(back.dx, dx);
  }
}

TEST(PoolTest, MaximumPassesOnANan) {
  Rig rig;
  const Window window = Slide({1, 3, 1, 0, 0, 1, 3}, false);
  const Pool op = MakePool(rig, rig.Floats({1, std::nan(""), 2}), 1, window, true);
  rig.Run({Op(op)});
  EXPECT_TRUE(std::isnan(rig.Read(op.y)[0]));
}

TEST(PoolTest, MeanAndItsGradientMatchTheDefinition) {
  for (const bool global : {false, true}) {
    Rig rig;
    const Window w =
        global ? Slide({1, 40, 19, 0, 0, 1, 40}, false) : Slide({5, 8, 19, 0, 0, 2, 3, 1, 2}, true);
    Pool op = MakePool(rig, rig.Random(InputSize(60, w)), 60, w, false);
    if (global) op.mask = rig.Mask(60 * 40);
    const Values x = rig.Read(op.x), mask = global ? rig.Read(op.mask) : Values(60 * 40, 1);
    const PoolBackward back = {op, rig.Random(OutputSize(60, w, 19)), rig.Output(std::ssize(x))};
    const Values dy = rig.Read(back.dy);
    Values y(dy.size()), dx(x.size()), taps(y.size() / 19);
    ForEachTap(60, w, [&](int64_t out, int64_t, int64_t in) { taps[out] += mask[in]; });
    ForEachTap(60, w, [&](int64_t out, int64_t, int64_t in) {
      for (int64_t c = 0; c < 19; ++c) {
        y[out * 19 + c] += x[in * 19 + c] * mask[in] / taps[out];
        dx[in * 19 + c] += dy[out * 19 + c] * mask[in] / taps[out];
      }
    });
    rig.Run({Op(op), Op(back)});
    rig.ExpectNear(op.y, y);
    rig.ExpectNear(back.dx, dx);
  }
}

}  // namespace
}  // namespace trainshed::trainer
