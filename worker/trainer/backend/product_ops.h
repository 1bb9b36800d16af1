// The operations that take most of a step: products, windows and normalization.
#pragma once

#include <cstdint>

#include "worker/trainer/backend/activation.h"
#include "worker/trainer/backend/operands.h"

namespace trainshed::trainer {

// c[m, n] = activation(a[m, k] b[k, n] + bias[n]), or c += a b. A transposed operand is stored as
// [k, m] or [n, k]. Each ld is the distance in floats between stored rows.
struct Gemm {
  Offset a = kNone, b = kNone, c = kNone;
  Offset bias = kNone;  // Optional.
  int64_t m = 0, n = 0, k = 0;
  int64_t lda = 0, ldb = 0, ldc = 0;
  bool transpose_a = false, transpose_b = false;  // Never both.
  bool accumulate = false;                        // Never with a bias or an activation.
  Activation activation;
  // a and b may be rounded to bfloat16 first, where that is quicker. Sums stay in float32.
  bool bfloat16 = false;
};

// out[c] = (or +=) the sum over r of x[r, c].
struct ColumnSum {
  Offset x = kNone, out = kNone;
  int64_t rows = 0, columns = 0;
  bool accumulate = false;
};

// A window sliding over images of [height, width, channels]. Tap (i, j) of output pixel (r, c)
// reads input row r * stride_h + i * dilation_h - pad_top, and its column likewise. A sequence has
// a height of 1.
struct Window {
  int32_t height = 1, width = 1, channels = 1;
  int32_t out_height = 1, out_width = 1;
  int32_t window_h = 1, window_w = 1;
  int32_t stride_h = 1, stride_w = 1;
  int32_t dilation_h = 1, dilation_w = 1;
  int32_t pad_top = 0, pad_left = 0;
};

// y[images, out_height, out_width, filters] = activation(x * kernel + bias), with the kernel as
// Keras holds it, [window_h, window_w, channels / groups, filters], and zeros outside the image.
// The padding may be of any size on each side.
struct Convolution {
  Offset x = kNone, kernel = kNone, y = kNone;
  Offset bias = kNone;  // Optional.
  int64_t images = 0;
  Window window;
  int32_t filters = 0;
  Activation activation;
  // A hint: the next operation is a max Pool, and nothing else ever reads y. A backend may do both
  // at once and leave y unwritten. That Pool's outputs overlap neither x nor this workspace.
  bool only_pooled = false;
  // Each run of filters / groups filters reads only its own run of the channels. A depthwise
  // convolution has a group for each channel.
  int32_t groups = 1;
  bool bfloat16 = false;  // As for Gemm.
};

// The gradients of a Convolution before its bias and activation. One of dx and dkernel may be
// absent, and without dkernel so may x.
struct ConvolutionBackward {
  Offset x = kNone, kernel = kNone, dy = kNone;
  Offset dx = kNone;
  Offset dkernel = kNone;
  // Optional, for a convolution that was max-pooled. dy is then [images, picks, filters], this is
  // the Pool's `positions` of the same shape, and the gradient is zero at all other pixels. A
  // pixel may be picked more than once.
  Offset positions = kNone;
  int64_t images = 0;
  Window window;
  int32_t filters = 0;
  int32_t picks = 0;
  bool accumulate = false;     // Into dkernel.
  bool accumulate_dx = false;  // Never with `positions`.
  int32_t groups = 1;          // 1 with `positions`.
  bool bfloat16 = false;       // As for Gemm.
};

// y[images, out_height, out_width, channels] = the maximum or the mean of the taps that are inside
// the image. Dilation is 1. A global pool's window is the image.
struct Pool {
  Offset x = kNone, y = kNone;
  // Optional, for a maximum: int32 in y's shape, row * width + column of the first greatest tap.
  Offset positions = kNone;
  // Optional, for a global mean: [images, height * width]. Masked pixels do not count.
  Offset mask = kNone;
  int64_t images = 0;
  Window window;
  bool maximum = false;
};

// `pool.x` and `pool.y` are absent. Writes all of dx.
struct PoolBackward {
  Pool pool;
  Offset dy = kNone, dx = kNone;
};

enum class NormKind : int32_t {
  kLayer,   // By the statistics of each row.
  kBatch,   // By those of each column, which also move the moving ones.
  kFrozen,  // By the moving statistics.
};

// y[rows, columns] = activation((x - mean) / sqrt(variance + epsilon) * gamma[column] +
// beta[column] + residual). The variance is the biased one. kBatch sets moving = moving * momentum
// + batch's * (1 - momentum), unless the moving ones are absent.
struct Normalize {
  NormKind kind = NormKind::kLayer;
  Offset x = kNone, y = kNone;
  Offset gamma = kNone, beta = kNone;  // Each is optional.
  Offset moving_mean = kNone, moving_variance = kNone;
  // Written for the backward pass, by every kind: all the means, then all the values of
  // 1 / sqrt(variance + epsilon).
  Offset statistics = kNone;
  // Optional, for kBatch: [rows]. Masked rows are normalized but add nothing to the statistics,
  // whose divisor is then the mask's sum plus 1e-7.
  Offset mask = kNone;
  int64_t rows = 0, columns = 0;
  float epsilon = 0, momentum = 0;
  // Neither is for kLayer. The activation is linear, kRelu, kRelu6, kLeakyRelu, kSilu or kHardSilu,
  // and with a residual it is linear or kRelu.
  Activation activation;
  Offset residual = kNone;  // Optional: [rows, columns].
};

// First dy is multiplied by the activation's slope. If `normalize.y` is absent, the activation's
// input is worked out again from x; then dy stays as it is, but dx may be dy unless this is kLayer.
// If it is given, as it is after a residual, the slope follows from it, and the product replaces dy
// since it is the residual's gradient. `normalize.residual` is always absent.
//
// Each of dx, dgamma and dbeta is optional. With n the normalized x, and
// g = dy * gamma, dx = (g - m * (sum(g) + n * sum(g * n)) / divisor) / sqrt(variance + epsilon),
// where m is the mask or 1 (0 for kFrozen), and the sums include masked rows.
struct NormalizeBackward {
  Normalize normalize;
  Offset dy = kNone, dx = kNone, dgamma = kNone, dbeta = kNone;
  bool accumulate = false;  // Into dgamma and dbeta.
};

// clang-format off
#define TRAINSHED_PRODUCT_OPS(X) \
  X(Gemm) X(ColumnSum) X(Convolution) X(ConvolutionBackward) X(Pool) X(PoolBackward) \
  X(Normalize) X(NormalizeBackward)
// clang-format on

}  // namespace trainshed::trainer
