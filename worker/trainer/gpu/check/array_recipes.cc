// Trials of the operations in array_ops.h.
#include <algorithm>
#include <vector>

#include "worker/trainer/gpu/check/recipes.h"

namespace trainshed::trainer::gpu {
namespace {

void Blends(Trial& t) {
  const int64_t outer = t.Length(5), middle = t.Between(1, 9), last = t.Length(40);
  const int64_t count = outer * middle * last;
  Blend op{.extents = {outer, middle, last}, .scale = 1.5f, .shift = t.Coin() ? 0 : 0.25f};
  op.accumulate = t.Coin();
  op.out = {t.Sums(2 * count, 1, op.accumulate), {2 * middle * last, 2 * last, 1}};
  op.a = {t.Maybe(t.Floats(count)), {last, outer * last, 1}};
  op.b = t.Coin() ? View{t.Maybe(t.Floats(count)), {middle, 1, 0}}
                  : View{t.Maybe(t.Floats(count)), {last, 0, 1}};
  t.Add(op);

  const int64_t stride = last + t.Between(0, 3);
  const int64_t batch = t.step().first_example + outer;
  t.Add(Collect{t.Indices(outer * last, 1000), t.Output(batch * stride, Trial::Match::kExact),
                outer, last, stride});
}

void Activations(Trial& t) {
  const int64_t count = t.Length(300);
  const Offset x = t.Floats(count, -7, 7), value = t.Floats(count), dy = t.Floats(count);
  for (int kind = 0; kind <= static_cast<int>(ActivationKind::kApproximateGelu); ++kind) {
    const Activation activation{static_cast<ActivationKind>(kind), 0.3f};
    t.Add(Activate{x, t.Output(count), count, activation});
    t.Add(ActivateBackward{value, dy, t.Output(count), count, activation});
  }
}

void Rows(Trial& t) {
  const bool wide = t.Variant(2) == 0;
  const int64_t rows = t.Length(wide ? 4 : 90), columns = t.Length(wide ? 1500 : 12);
  const int64_t count = rows * columns;
  const Offset y = t.Output(count);
  t.Add(Softmax{t.Floats(count, 95, 105), y, rows, columns});
  t.Add(SoftmaxBackward{y, t.Floats(count), t.Output(count), rows, columns});
  t.Add(MakeMask{t.Levels(count, 2), t.Output(rows), rows, columns, /*value=*/1});
  t.Add(MakeMask{t.Indices(rows, 2), t.Output(rows), rows, 1, /*value=*/0, /*indices=*/true});
}

void Augmentations(Trial& t) {
  const int form = t.Variant(4);
  const int64_t images = t.Between(1, 4), count = t.Length(300);
  t.Add(Draw{t.Output(images * count), images, count, /*stream=*/3, form < 2 ? 0.3f : 0, -2, 3,
             t.Maybe(t.Floats(images * count))});
  Warp op{.images = images, .flip_rows = form == 0, .flip_columns = form <= 1};
  op.bilinear = form == 2;
  // The nearest pixel could differ by rounding, which in a few pixels is too unlikely to matter.
  op.height = form == 3 ? 3 : t.Length(12);
  op.width = form == 3 ? 5 : t.Length(12);
  op.channels = t.Between(1, 3);
  op.fill_mode = static_cast<FillMode>(t.Between(0, 2));
  op.fill_value = 0.5f;
  op.x = t.Floats(images * op.height * op.width * op.channels);
  op.y = t.Output(images * op.height * op.width * op.channels);
  op.draws = t.Floats(images, -1, 2);
  t.Add(op);

  op.flip_rows = op.flip_columns = false;
  op.bilinear = true;
  op.motion = t.Coin() ? Motion::kZoom : Motion::kShift;
  op.lows[0] = 0.5f, op.lows[1] = 0.7f, op.highs[0] = 2, op.highs[1] = 1.5f;
  op.keep_aspect = t.Coin();
  op.y = t.Output(images * op.height * op.width * op.channels);
  op.draws = t.Floats(2 * images, 0, 1);
  t.Add(op);
}

// Of [outer, middle, last], with each axis reversed or, if `repeats`, perhaps broadcast.
Grid RandomGrid(Trial& t, Offset at, const int64_t* extents, bool repeats) {
  Grid grid{at};
  int32_t stride = 1;
  const bool transposed = t.Between(0, 3) == 0;
  for (int i = 0; i < 3; ++i) {
    const int axis = transposed ? i : 2 - i;
    const int form = t.Between(0, 5);
    if (repeats && form < 2) continue;
    grid.strides[axis] = form == 2 ? -stride : stride;
    if (form == 2) grid.at += 4 * (extents[axis] - 1) * stride;
    stride *= static_cast<int32_t>(extents[axis]);
  }
  return grid;
}

void Maps(Trial& t) {
  using enum MapFunction;
  const bool wide = t.Variant(2) == 0;
  const int64_t extents[] = {t.Between(1, 3), t.Length(wide ? 2 : 40), t.Length(wide ? 600 : 9)};
  const int64_t count = extents[0] * extents[1] * extents[2];
  const Offset a = t.Floats(count, 0.5f, 2), b = t.Floats(count, 0.5f, 2), c = t.Floats(count);
  const Offset levels = t.Levels(count, 3);
  const auto add = [&](Map op, Offset first, bool folds) {
    op.rank = 3;
    std::copy_n(extents, 3, op.extents);
    op.scale = t.Coin() ? 1 : -0.5f;
    op.accumulate = t.Coin();
    op.out = RandomGrid(t, t.Sums(count, folds ? count : 1, /*accumulate=*/true), extents, folds);
    op.a = RandomGrid(t, first, extents, /*repeats=*/true);
    op.b = RandomGrid(t, op.function >= kEqual ? levels : b, extents, /*repeats=*/true);
    op.c = RandomGrid(t, c, extents, /*repeats=*/true);
    t.Add(op);
  };
  for (int i = 0; i <= static_cast<int>(kTruncate); ++i) {
    const auto function = static_cast<MapFunction>(i);
    Offset first = function == kPrelu || function == kAbs || function >= kSign ? c : a;
    if (function == kSelect || (function >= kEqual && function < kSign)) first = levels;
    add({.function = function}, first, /*folds=*/false);
    if (function < kDivide || function > kCos) continue;
    add({function, t.Coin() ? MapGradient::kAlongA : MapGradient::kAlongB}, first, /*folds=*/false);
  }
  for (const MapFunction fold : {kAdd, kMaximum, kMinimum}) {
    add({.function = t.Coin() ? kCopy : kMultiply, .fold = fold}, c, /*folds=*/true);
  }
}

void Resamplings(Trial& t) {
  const int form = t.Variant(4);
  Resample op{.outer = t.Length(4),
              .inner = t.Length(20),
              .size = t.Length(12),
              .new_size = t.Length(12),
              .linear = form % 2 == 0,
              .backward = form >= 2};
  op.from = t.Floats(op.outer * (op.backward ? op.new_size : op.size) * op.inner);
  op.to = t.Sums(op.outer * (op.backward ? op.size : op.new_size) * op.inner, op.new_size, false);
  t.Add(op);

  const int64_t count = t.Length(300);
  t.Add(ToIndices{t.Floats(count, -9, 9), t.Output(count, Trial::Match::kExact),
                  t.Output(count, Trial::Match::kExact), count, /*rows=*/7});
}

}  // namespace

std::vector<Recipe> ArrayRecipes() {
  return {
      {"copies", Blends},
      {"maps", Maps},
      {"resizing and indices", Resamplings},
      {"activations", Activations},
      {"softmax and masks", Rows},
      {"random layers", Augmentations},
  };
}

}  // namespace trainshed::trainer::gpu
