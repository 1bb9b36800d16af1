// Trials of the operations in product_ops.h.
#include <algorithm>
#include <vector>

#include "worker/trainer/gpu/check/recipes.h"
#include "worker/trainer/gpu/launch/limits.h"

namespace trainshed::trainer::gpu {
namespace {

Activation FusedActivation(Trial& t) { return {static_cast<ActivationKind>(t.Between(0, 3))}; }

// A side of a product that is long enough for a GPU to use bfloat16.
int RoundedSide(Trial& t) { return static_cast<int>(Limits{}.narrowest_rounded) + t.Between(0, 9); }

void Products(Trial& t) {
  const int variant = t.Variant(8), form = variant % 4;
  Gemm op{.m = t.Length(40), .n = t.Length(40), .k = t.Length(80), .bfloat16 = variant >= 4};
  if (op.bfloat16) {
    op.m = RoundedSide(t);
    op.n = RoundedSide(t);
  }
  const auto operand = [&](int64_t count) {
    return op.bfloat16 ? t.ShortFloats(count) : t.Floats(count);
  };
  if (form == 3) op.k += 2048;  // Long enough to be split.
  op.transpose_a = form % 2 == 1;
  op.transpose_b = form == 2;
  op.lda = (op.transpose_a ? op.m : op.k) + t.Between(0, 1);
  op.ldb = (op.transpose_b ? op.k : op.n) + t.Between(0, 1);
  op.ldc = op.n + (form == 3 ? 0 : t.Between(0, 1));
  op.a = operand(op.lda * (op.transpose_a ? op.k : op.m));
  op.b = operand(op.ldb * (op.transpose_b ? op.n : op.k));
  op.accumulate = t.Coin();
  op.c = t.Sums(op.m * op.ldc, op.k, op.accumulate);
  if (!op.accumulate && form != 3) {
    op.bias = t.Maybe(t.Floats(op.n));
    op.activation = FusedActivation(t);
  }
  t.Add(op);
}

void ColumnSums(Trial& t) {
  const bool tall = t.Variant(2) == 0, accumulate = t.Coin();
  const int64_t rows = tall ? t.Length(9000) : t.Length(50);
  const int64_t columns = tall ? t.Between(1, 9) : t.Length(300);
  const Offset x = t.Floats(rows * columns, 0, 1);
  t.Add(ColumnSum{x, t.Sums(columns, rows, accumulate), rows, columns, accumulate});
  t.Add(SumSquares{x, t.Sums(1, rows * columns, accumulate), rows * columns, accumulate});
}

// Sets one direction of a window, whose taps may each be outside the image only if `padded`.
void ChooseAxis(Trial& t, bool padded, int taps, int dilation, int& size, int& out_size,
                int& stride, int& pad) {
  const int extent = (taps - 1) * dilation + 1;
  stride = t.Between(1, dilation > 1 ? 1 : 3);
  size = t.Length(7) + (padded ? 0 : extent - 1);
  out_size = padded ? (size + stride - 1) / stride : (size - extent) / stride + 1;
  pad = padded ? std::max((out_size - 1) * stride + extent - size, 0) / 2 : 0;
}

Window ChooseWindow(Trial& t, bool padded, int most_taps, int most_dilation) {
  Window w{.channels = t.Length(5)};
  w.window_h = t.Between(1, most_taps);
  w.window_w = t.Between(1, most_taps);
  w.dilation_h = t.Between(1, most_dilation);
  w.dilation_w = t.Between(1, most_dilation);
  ChooseAxis(t, padded, w.window_h, w.dilation_h, w.height, w.out_height, w.stride_h, w.pad_top);
  ChooseAxis(t, padded, w.window_w, w.dilation_w, w.width, w.out_width, w.stride_w, w.pad_left);
  return w;
}

// Gives one direction of a window any padding on each side, even more than it reaches.
void PadAnyhow(Trial& t, int taps, int dilation, int size, int& out_size, int& stride, int& pad) {
  const int extent = (taps - 1) * dilation + 1;
  stride = t.Between(1, 3);
  pad = t.Between(0, extent + 1);
  out_size = std::max(pad + size + t.Between(0, extent + 1) - extent, 0) / stride + 1;
}

Window ChooseAnyWindow(Trial& t, int most_taps) {
  Window w = ChooseWindow(t, t.Coin(), most_taps, 2);
  if (t.Coin()) return w;
  PadAnyhow(t, w.window_h, w.dilation_h, w.height, w.out_height, w.stride_h, w.pad_top);
  PadAnyhow(t, w.window_w, w.dilation_w, w.width, w.out_width, w.stride_w, w.pad_left);
  return w;
}

Window OnePixelWindow(int height, int width) {
  return {.height = height, .width = width, .out_height = height, .out_width = width};
}

// Adds `op`, given all but its operands, and its gradients: the one for x if `wanted` has bit 1,
// and the one for the kernel if it has bit 2. With `picks` they are those of the sparse form.
void AddConvolution(Trial& t, Convolution op, int wanted, int picks = 0) {
  const Window& w = op.window;
  const int pixels = w.out_height * w.out_width;
  const int64_t inputs = op.images * w.height * w.width * w.channels;
  const int64_t weights = int64_t{w.window_h} * w.window_w * w.channels / op.groups * op.filters;
  const auto operand = [&](int64_t count, float reach) {
    return op.bfloat16 ? t.ShortFloats(count, reach) : t.Floats(count, -reach, reach);
  };
  op.x = operand(inputs, 1);
  op.kernel = operand(weights, 0.25f);
  op.y = t.Output(op.images * pixels * op.filters);
  op.bias = t.Maybe(t.Floats(op.filters));
  op.activation = FusedActivation(t);
  t.Add(op);

  ConvolutionBackward backward{.kernel = op.kernel,
                               .images = op.images,
                               .window = w,
                               .filters = op.filters,
                               .picks = picks,
                               .accumulate = t.Coin(),
                               .accumulate_dx = picks == 0 && t.Coin(),
                               .groups = op.groups,
                               .bfloat16 = op.bfloat16};
  backward.dy = operand(op.images * (picks > 0 ? picks : pixels) * op.filters, 1);
  if (picks > 0) backward.positions = t.Indices(op.images * picks * op.filters, pixels);
  if ((wanted & 1) != 0) backward.dx = t.Sums(inputs, 1, backward.accumulate_dx);
  if ((wanted & 2) != 0) {
    backward.x = op.x;
    backward.dkernel = t.Sums(weights, op.images * pixels, backward.accumulate);
  }
  t.Add(backward);
}

void Convolutions(Trial& t) {
  const int shape = t.Variant(8);
  Window w = ChooseWindow(t, /*padded=*/shape < 3, /*most_taps=*/shape == 4 ? 1 : 4, 2);
  if (shape == 4) {
    w.stride_h = w.stride_w = 1;
    w.out_height = w.height;
    w.out_width = w.width;
  } else if (shape == 5 || shape == 6) {  // As wide as the image.
    w.width = w.window_w = 128 / w.channels + t.Between(1, 9);
    w.out_width = w.dilation_w = 1;
  } else if (shape == 7) {  // A sequence of long vectors.
    w.height = w.out_height = w.window_h = 1;
    w.channels += 128;
  }
  const Convolution op{.images = t.Between(1, 5), .window = w, .filters = t.Length(10)};
  AddConvolution(t, op, t.Between(1, 3));
  const int wanted = shape % 2 == 1 ? 2 : t.Between(1, 3);
  AddConvolution(t, op, wanted, /*picks=*/t.Between(1, 4));
}

void GroupedConvolutions(Trial& t) {
  const int form = t.Variant(8);
  Convolution op{
      .images = t.Between(1, 4), .window = ChooseAnyWindow(t, 4), .groups = t.Between(2, 5)};
  Window& w = op.window;
  int filters = t.Length(5);
  if (form < 4) {  // Depthwise.
    op.groups = 1 + t.Length(form == 0 ? 5 : 40);
    w.channels = 1;
    if (form < 3) filters = 1;
  } else if (form == 4) {
    op.groups = 1;
  } else if (form == 5) {
    w = OnePixelWindow(w.height, w.width);
    w.channels = t.Between(2, 9);
  }
  if (form == 0) {  // A long sequence, whose sums are cut into runs.
    w.height = w.out_height = w.window_h = 1;
    w.pad_top = 0;
    w.width += 900 * w.stride_w;
    w.out_width += 900;
    op.images += 4;
  }
  w.channels *= op.groups;
  op.filters = filters * op.groups;
  AddConvolution(t, op, form % 4 == 2 ? t.Between(1, 2) : 3);
}

void RoundedConvolutions(Trial& t) {
  const int form = t.Variant(4);
  Convolution op{.images = t.Between(2, 3),
                 .window = OnePixelWindow(t.Between(4, 6), t.Between(8, 9)),
                 .groups = form == 3 ? 2 : 1,
                 .bfloat16 = true};
  Window& w = op.window;
  op.filters = RoundedSide(t) * op.groups;
  if (form == 0) {
    w.channels = RoundedSide(t);
  } else if (form == 1) {  // A sequence of long vectors.
    w = {.width = RoundedSide(t) + 1, .channels = 128 + t.Between(0, 9), .window_w = 2};
    w.out_width = w.width - 1;
  } else {
    w.channels = t.Between(8, 11) * op.groups;
    w.window_h = w.window_w = 3;
    w.pad_top = w.pad_left = 1;
  }
  AddConvolution(t, op, 3);
}

void Pools(Trial& t) {
  const int form = t.Variant(4);
  Pool op{.images = t.Between(1, 5), .window = ChooseWindow(t, t.Coin(), 4, 1)};
  Window& w = op.window;
  op.maximum = form % 2 == 0;
  if (form >= 2) {
    w = {.height = w.height, .width = t.Length(60), .channels = w.channels};
    w.window_h = w.height;
    w.window_w = w.width;
  }
  const int64_t pixels = int64_t{w.height} * w.width, inputs = op.images * pixels * w.channels;
  const int64_t outputs = op.images * w.out_height * w.out_width * w.channels;
  if (form == 3) op.mask = t.MaybeMask(op.images * pixels, pixels);
  if (op.maximum) op.positions = t.Output(outputs, Trial::Match::kExact);
  const PoolBackward backward{op, t.Floats(outputs), t.Output(inputs)};
  op.x = t.Levels(inputs, 20);  // With many ties.
  op.y = t.Output(outputs);
  t.Add(op);
  t.Add(backward);
}

void Normalizations(Trial& t) {
  Normalize op{.kind = static_cast<NormKind>(t.Variant(3)), .epsilon = 0.1f, .momentum = 0.8f};
  const bool by_row = op.kind == NormKind::kLayer;
  const int64_t rows = op.rows = t.Length(by_row ? 30 : 700);
  const int64_t columns = op.columns = t.Length(by_row ? 300 : 12);
  op.x = t.Floats(rows * columns, 2, 5);
  op.gamma = t.Maybe(t.Floats(columns));
  op.beta = t.Maybe(t.Floats(columns));
  op.statistics = t.Output(2 * (by_row ? rows : columns));
  if (!by_row) {
    op.moving_mean = t.Floats(columns);
    op.moving_variance = t.Floats(columns, 0.5f, 2);
  }
  if (op.kind == NormKind::kBatch) op.mask = t.MaybeMask(rows, rows);
  NormalizeBackward backward{.normalize = op, .dy = t.Floats(rows * columns, -0.5f, 1)};
  backward.accumulate = t.Coin();
  if (t.Between(0, 7) > 0) backward.dx = t.Output(rows * columns);
  if (op.gamma != kNone) backward.dgamma = t.Sums(columns, rows, backward.accumulate);
  if (op.beta != kNone) backward.dbeta = t.Sums(columns, rows, backward.accumulate);
  op.y = t.Output(rows * columns);
  t.Add(op);
  t.Add(backward);
}

// The backward pass has operands of its own, on which all arithmetic up to the activation is
// exact. So both backends are on the same side of each kink.
void FusedNormalizations(Trial& t) {
  using enum ActivationKind;
  constexpr ActivationKind kKinds[] = {kRelu,      kLinear, kRelu,     kRelu6,
                                       kLeakyRelu, kSilu,   kHardSilu, kLinear};
  const int form = t.Variant(8);
  Normalize op{.kind = t.Between(0, 2) > 0 ? NormKind::kBatch : NormKind::kFrozen,
               .epsilon = 0.1f,
               .momentum = 0.8f,
               .activation = {kKinds[form], 0.25f}};
  const int64_t rows = op.rows = t.Length(200), columns = op.columns = t.Length(20);
  op.x = t.Multiples(rows * columns, 0.25f, -12, 12);
  op.gamma = t.Maybe(t.Multiples(columns, 0.25f, -8, 8));
  op.beta = t.Multiples(columns, 1.0f / 32, -32, 32, 1.0f / 64);
  if (op.kind == NormKind::kFrozen || t.Coin()) {
    op.moving_mean = t.Floats(columns);
    op.moving_variance = t.Floats(columns, 0.5f, 2);
  }
  if (op.kind == NormKind::kBatch && t.Coin()) op.mask = t.MaybeMask(rows, rows);

  const bool has_residual = form < 2;
  NormalizeBackward backward{.normalize = op, .dy = t.Floats(rows * columns, -0.5f, 1)};
  backward.normalize.statistics = t.Multiples(2 * columns, 0.5f, 1, 3);
  if (has_residual) backward.normalize.y = t.Multiples(rows * columns, 0.5f, 0, 2);
  backward.accumulate = t.Coin();
  if (t.Between(0, 7) > 0)
    backward.dx = !has_residual && t.Coin() ? backward.dy : t.Output(rows * columns);
  if (op.gamma != kNone) backward.dgamma = t.Sums(columns, rows, backward.accumulate);
  backward.dbeta = t.Maybe(t.Sums(columns, rows, backward.accumulate));
  t.Add(backward);

  op.statistics = t.Output(2 * columns);
  op.y = t.Output(rows * columns);
  if (has_residual) op.residual = t.Floats(rows * columns);
  t.Add(op);
}

}  // namespace

std::vector<Recipe> ProductRecipes() {
  return {
      {"matrix products", Products},
      {"sums", ColumnSums},
      {"convolution", Convolutions},
      {"pooling", Pools},
      {"normalization", Normalizations},
      {"fused normalization", FusedNormalizations},
      {"grouped convolution", GroupedConvolutions},
      {"convolution in bfloat16", RoundedConvolutions},
  };
}

}  // namespace trainshed::trainer::gpu
