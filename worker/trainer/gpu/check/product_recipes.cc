// Trials of the operations in product_ops.h.
#include <algorithm>
#include <vector>

#include "worker/trainer/gpu/check/recipes.h"

namespace trainshed::trainer::gpu {
namespace {

Activation FusedActivation(Trial& t) { return {static_cast<ActivationKind>(t.Between(0, 3))}; }

void Products(Trial& t) {
  const int form = t.Variant(4);
  Gemm op{.m = t.Length(40), .n = t.Length(40), .k = t.Length(80)};
  if (form == 3) op.k += 2048;  // Long enough to be split.
  op.transpose_a = form % 2 == 1;
  op.transpose_b = form == 2;
  op.lda = (op.transpose_a ? op.m : op.k) + t.Between(0, 1);
  op.ldb = (op.transpose_b ? op.k : op.n) + t.Between(0, 1);
  op.ldc = op.n + (form == 3 ? 0 : t.Between(0, 1));
  op.a = t.Floats(op.lda * (op.transpose_a ? op.k : op.m));
  op.b = t.Floats(op.ldb * (op.transpose_b ? op.n : op.k));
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
  const int64_t images = t.Between(1, 5);
  const int filters = t.Length(10), pixels = w.out_height * w.out_width;
  const int64_t inputs = images * w.height * w.width * w.channels;
  const int64_t weights = int64_t{w.window_h} * w.window_w * w.channels * filters;
  const Offset x = t.Floats(inputs), kernel = t.Floats(weights, -0.3f, 0.3f);
  t.Add(Convolution{x, kernel, t.Output(images * pixels * filters), t.Maybe(t.Floats(filters)),
                    images, w, filters, FusedActivation(t)});

  for (const bool sparse : {false, true}) {
    ConvolutionBackward op{.x = x, .kernel = kernel, .images = images, .window = w};
    op.filters = filters;
    op.picks = sparse ? t.Between(1, 4) : 0;
    op.dy = t.Floats(images * (sparse ? op.picks : pixels) * filters);
    if (sparse) op.positions = t.Indices(images * op.picks * filters, pixels);
    op.accumulate = t.Coin();
    const int wanted = sparse && shape % 2 == 1 ? 1 : t.Between(1, 3);
    if (wanted != 1) op.dx = t.Output(inputs);
    if (wanted != 2) op.dkernel = t.Sums(weights, images * pixels, op.accumulate);
    t.Add(op);
  }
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

}  // namespace

std::vector<Recipe> ProductRecipes() {
  return {
      {"matrix products", Products},     {"sums", ColumnSums},
      {"convolution", Convolutions},     {"pooling", Pools},
      {"normalization", Normalizations},
  };
}

}  // namespace trainshed::trainer::gpu
