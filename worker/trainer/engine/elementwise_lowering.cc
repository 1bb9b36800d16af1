#include "worker/trainer/backend/activation_math.h"
#include "worker/trainer/engine/lowering.h"

namespace trainshed::trainer {
namespace {

// Lowers y = x * factors, where x is [outer, middle, inner] and `strides` index the factors.
void LowerScaling(Tape& tape, const Node& node, Ref factors, int64_t middle, int64_t inner,
                  const int64_t (&strides)[3]) {
  ProgramBuilder& b = tape.builder();
  const int64_t outer = tape.Count(node.output) / (middle * inner);
  const auto emit = [=, &b, view = View{kNone, {strides[0], strides[1], strides[2]}}](Ref from,
                                                                                      Ref to) {
    Blend op{.out = {b.Use(to), {middle * inner, inner, 1}},
             .a = {b.Use(from), {middle * inner, inner, 1}},
             .b = view,
             .extents = {outer, middle, inner}};
    op.b.at = b.Use(factors);
    b.Emit(op);
  };
  emit(tape.Value(node.inputs[0]), tape.NewValue(node.output));
  tape.OnBackward(node, [=, &tape, &node](Ref dy) {
    emit(dy, dy);
    tape.AddGradient(node.inputs[0], dy);
  });
}

// Copies [rows, columns] between arrays whose rows are `from_width` and `to_width` long.
void CopyColumns(ProgramBuilder& b, Ref from, int64_t from_width, Ref to, int64_t to_width,
                 int64_t rows, int64_t columns) {
  b.Emit(Blend{.out = {b.Use(to), {0, to_width, 1}},
               .a = {b.Use(from), {0, from_width, 1}},
               .extents = {1, rows, columns}});
}

}  // namespace

Ref EmitDraw(Tape& tape, Draw draw) {
  const Ref out = tape.builder().NewBuffer(tape.examples() * draw.count);
  draw.out = tape.builder().Use(out);
  draw.examples = tape.examples();
  tape.builder().Emit(draw);
  return out;
}

void Lower(Tape& tape, const Node& node, const layer::Reshape&) {
  tape.SetValue(node.output, tape.Value(node.inputs[0]));
  tape.OnBackward(node, [&tape, &node](Ref dy) { tape.AddGradient(node.inputs[0], dy); });
}

void Lower(Tape& tape, const Node& node, const layer::Activate& activate) {
  ProgramBuilder& b = tape.builder();
  const TensorId x = node.inputs[0];
  const bool in_place = tape.fusion().IsSpare(x) && !SlopeNeedsInput(activate.activation);
  tape.SetValue(node.output, in_place ? tape.Value(x) : b.NewBuffer(tape.Count(x)));
  if (!tape.fusion().IsEpilogue(node)) {
    b.Emit(Activate{.x = b.Use(tape.Value(x)),
                    .y = b.Use(tape.Value(node.output)),
                    .count = tape.Count(x),
                    .activation = activate.activation});
  }
  const Ref value = tape.Value(SlopeNeedsInput(activate.activation) ? x : node.output);
  tape.OnBackward(node, [=, &tape, &b](Ref dy) {
    b.Emit(ActivateBackward{.value = b.Use(value),
                            .dy = b.Use(dy),
                            .dx = b.Use(dy),
                            .count = tape.Count(x),
                            .activation = activate.activation});
    tape.AddGradient(x, dy);
  });
}

void Lower(Tape& tape, const Node& node, const layer::Softmax&) {
  ProgramBuilder& b = tape.builder();
  const TensorId x = node.inputs[0];
  const Ref y = tape.NewValue(node.output);
  b.Emit(Softmax{
      .x = b.Use(tape.Value(x)), .y = b.Use(y), .rows = tape.Rows(x), .columns = tape.Columns(x)});
  tape.OnBackward(node, [=, &tape, &b](Ref dy) {
    const Ref dx = tape.NewGradient(x);
    b.Emit(SoftmaxBackward{.y = b.Use(y),
                           .dy = b.Use(dy),
                           .dx = b.Use(dx),
                           .rows = tape.Rows(x),
                           .columns = tape.Columns(x)});
    tape.AddGradient(x, dx);
  });
}

void Lower(Tape& tape, const Node& node, const layer::Dropout& dropout) {
  if (!tape.training()) return Lower(tape, node, layer::Reshape{});
  const Tensor& x = tape.model().tensors[node.inputs[0]];
  const Ref factors =
      EmitDraw(tape, {.count = dropout.whole_channels ? x.frames * x.columns() : x.per_example(),
                      .stream = dropout.stream,
                      .rate = dropout.rate});
  if (dropout.whole_channels) {
    LowerScaling(tape, node, factors, ElementCount(x.shape) / x.columns(), x.columns(),
                 {x.columns(), 0, 1});
  } else {
    LowerScaling(tape, node, factors, 1, tape.Count(node.output), {0, 0, 1});
  }
}

void Lower(Tape& tape, const Node& node, const layer::MakeMask& make_mask) {
  ProgramBuilder& b = tape.builder();
  const TensorId x = node.inputs[0];
  const int64_t rows = tape.Count(node.output);
  b.Emit(MakeMask{.x = b.Use(tape.Value(x)),
                  .mask = b.Use(tape.NewValue(node.output)),
                  .rows = rows,
                  .columns = tape.Count(x) / rows,
                  .value = make_mask.value,
                  .indices = tape.model().tensors[x].indices});
}

void Lower(Tape& tape, const Node& node, const layer::ApplyMask&) {
  LowerScaling(tape, node, tape.Value(node.mask), tape.Rows(node.output), tape.Columns(node.output),
               {0, 1, 0});
}

void Lower(Tape& tape, const Node& node, const layer::Sum& sum) {
  ProgramBuilder& b = tape.builder();
  const int64_t count = tape.Count(node.output);
  // A term that is spare already holds the start of the sum.
  size_t held = 0;
  while (held < node.inputs.size() &&
         !(tape.fusion().IsSpare(node.inputs[held]) && sum.factors[held] == 1 && sum.shift == 0)) {
    ++held;
  }
  const bool in_place = held < node.inputs.size();
  const Ref y = in_place ? tape.Value(node.inputs[held]) : b.NewBuffer(count);
  tape.SetValue(node.output, y);
  for (size_t i = 0; i < node.inputs.size(); ++i) {
    if (i == held) continue;
    b.Emit(Blend{.out = b.UseFlat(y),
                 .a = b.UseFlat(tape.Value(node.inputs[i])),
                 .extents = {1, 1, count},
                 .scale = sum.factors[i],
                 .shift = i == 0 ? sum.shift : 0,
                 .accumulate = in_place || i > 0});
  }
  tape.OnBackward(node, [&tape, &node, &sum, &b, count](Ref dy) {
    for (size_t i = 0; i < node.inputs.size(); ++i) {
      if (!tape.WantsGradient(node.inputs[i])) continue;
      const bool last = i + 1 == node.inputs.size();
      const Ref dx = last ? dy : b.NewBuffer(count);
      if (!last || sum.factors[i] != 1) {
        b.Emit(Blend{.out = b.UseFlat(dx),
                     .a = b.UseFlat(dy),
                     .extents = {1, 1, count},
                     .scale = sum.factors[i]});
      }
      tape.AddGradient(node.inputs[i], dx);
    }
  });
}

void Lower(Tape& tape, const Node& node, const layer::Multiply&) {
  ProgramBuilder& b = tape.builder();
  const auto emit = [&b, count = tape.Count(node.output)](Ref out, Ref left, Ref right) {
    b.Emit(Blend{.out = b.UseFlat(out),
                 .a = b.UseFlat(left),
                 .b = b.UseFlat(right),
                 .extents = {1, 1, count}});
  };
  emit(tape.NewValue(node.output), tape.Value(node.inputs[0]), tape.Value(node.inputs[1]));
  tape.OnBackward(node, [&tape, &node, emit](Ref dy) {
    for (const int i : {0, 1}) {
      if (const Ref dx = tape.NewGradient(node.inputs[i])) {
        emit(dx, dy, tape.Value(node.inputs[1 - i]));
        tape.AddGradient(node.inputs[i], dx);
      }
    }
  });
}

void Lower(Tape& tape, const Node& node, const layer::Concatenate& concatenate) {
  ProgramBuilder& b = tape.builder();
  const Shape& shape = tape.ShapeOf(node.output);
  const int64_t width = ElementCount(Shape(shape.begin() + concatenate.axis, shape.end()));
  const int64_t rows = tape.Count(node.output) / width;
  Ref part = tape.NewValue(node.output);
  for (const TensorId x : node.inputs) {
    const int64_t columns = tape.Count(x) / rows;
    CopyColumns(b, tape.Value(x), columns, part, width, rows, columns);
    part = part.Skipping(columns);
  }
  tape.OnBackward(node, [=, &tape, &node, &b](Ref dy) {
    for (const TensorId x : node.inputs) {
      const int64_t columns = tape.Count(x) / rows;
      if (const Ref dx = tape.NewGradient(x)) {
        CopyColumns(b, dy, width, dx, columns, rows, columns);
        tape.AddGradient(x, dx);
      }
      dy = dy.Skipping(columns);
    }
  });
}

void Lower(Tape& tape, const Node& node, const layer::Slice& slice) {
  ProgramBuilder& b = tape.builder();
  const TensorId x = node.inputs[0];
  const int64_t rows = tape.Rows(x), width = tape.Columns(x), columns = tape.Columns(node.output);
  CopyColumns(b, tape.Value(x).Skipping(slice.start), width, tape.NewValue(node.output), columns,
              rows, columns);
  tape.OnBackward(node, [=, &tape, &b](Ref dy) {
    const Ref dx = tape.NewGradient(x);
    b.Emit(Blend{.out = b.UseFlat(dx), .extents = {1, 1, tape.Count(x)}, .scale = 0});
    CopyColumns(b, dy, columns, dx.Skipping(slice.start), width, rows, columns);
    tape.AddGradient(x, dx);
  });
}

void Lower(Tape& tape, const Node& node, const layer::Warp& warp) {
  if (!tape.training()) return Lower(tape, node, layer::Reshape{});
  ProgramBuilder& b = tape.builder();
  const TensorId x = node.inputs[0];
  const Ref draws = EmitDraw(tape, {.count = tape.model().tensors[x].frames,
                                    .stream = warp.stream,
                                    .low = warp.low,
                                    .high = warp.high});
  const auto emit = [=, &tape, &b](Ref from, Ref to) {
    Warp op = warp.op;
    op.x = b.Use(from);
    op.y = b.Use(to);
    op.draws = b.Use(draws);
    op.images = tape.Frames(x);
    b.Emit(op);
  };
  emit(tape.Value(x), tape.NewValue(node.output));
  // A flip undoes itself. A model that needs the gradient of a rotation is refused.
  tape.OnBackward(node, [=, &tape](Ref dy) {
    const Ref dx = tape.NewGradient(x);
    emit(dy, dx);
    tape.AddGradient(x, dx);
  });
}

}  // namespace trainshed::trainer
