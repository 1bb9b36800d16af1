// Trials of the operations in array_ops.h.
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
  for (int kind = 0; kind <= static_cast<int>(ActivationKind::kHardSilu); ++kind) {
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
  t.Add(Draw{t.Output(images * count), images, count, /*stream=*/3, form < 2 ? 0.3f : 0, -2, 3});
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
}

}  // namespace

std::vector<Recipe> ArrayRecipes() {
  return {
      {"copies", Blends},
      {"activations", Activations},
      {"softmax and masks", Rows},
      {"random layers", Augmentations},
  };
}

}  // namespace trainshed::trainer::gpu
