#include "worker/trainer/backend/activation_math.h"
#include "worker/trainer/engine/lowering.h"
#include "worker/trainer/engine/maps.h"

namespace trainshed::trainer {
namespace {

// Lowers y = x * factors, where the factors are broadcast from `shape`.
void LowerScaling(Tape& tape, const Node& node, Ref factors, const Shape& shape) {
  Shape extents = tape.ShapeOf(node.output);
  const std::vector<int64_t> strides = FrameStrides(extents, extents.size());
  const MapOperand by{factors, FrameStrides(shape, extents.size())};
  extents.insert(extents.begin(), tape.Frames(node.output));
  const auto emit = [=, &b = tape.builder()](Ref from, Ref to) {
    EmitMap(b, {.function = MapFunction::kMultiply}, extents, {{to, strides}, {from, strides}, by});
  };
  emit(tape.Value(node.inputs[0]), tape.NewValue(node.output));
  tape.OnBackward(node, [=, &tape, &node](Ref dy) {
    emit(dy, dy);
    tape.AddGradient(node.inputs[0], dy);
  });
}

// Copies [rows, columns] between arrays whose rows are `from_width` and `to_width` long.
void CopyColumns(ProgramBuilder& b, Ref from, int64_t from_width, GradientPart to, int64_t to_width,
                 int64_t rows, int64_t columns) {
  b.Emit(Blend{.out = {b.Use(to.at), {0, to_width, 1}},
               .a = {b.Use(from), {0, from_width, 1}},
               .extents = {1, rows, columns},
               .accumulate = to.accumulate});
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

void Lower(Tape& tape, const Node& node, const layer::Detach&) {
  tape.SetValue(node.output, tape.Value(node.inputs[0]));
}

void Lower(Tape& tape, const Node& node, const layer::WhileTraining&) {
  if (tape.training()) return Lower(tape, node, layer::Reshape{});
  tape.SetValue(node.output, tape.Value(node.inputs[1]));
}

void Lower(Tape& tape, const Node& node, const layer::Random& random) {
  tape.SetValue(node.output,
                EmitDraw(tape, {.count = tape.model().tensors[node.output].per_example(),
                                .stream = random.stream,
                                .low = random.low,
                                .high = random.high}));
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
  const TensorId x = node.inputs[0];
  const Draw draw{.examples = tape.examples(),
                  .count = tape.model().tensors[x].frames * ElementCount(dropout.noise),
                  .stream = dropout.stream,
                  .rate = dropout.rate};
  if (dropout.noise != tape.ShapeOf(x)) {
    return LowerScaling(tape, node, EmitDraw(tape, draw), dropout.noise);
  }
  // Drawing the factors again is quicker than fetching them from memory.
  const auto emit = [draw, &b = tape.builder()](Ref from, Ref to) {
    Draw op = draw;
    op.x = b.Use(from);
    op.out = b.Use(to);
    b.Emit(op);
  };
  tape.SetValue(node.output,
                tape.fusion().IsSpare(x) ? tape.Value(x) : tape.builder().NewBuffer(tape.Count(x)));
  emit(tape.Value(x), tape.Value(node.output));
  tape.OnBackward(node, [=, &tape](Ref dy) {
    emit(dy, dy);
    tape.AddGradient(x, dy);
  });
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
  Shape rows = tape.ShapeOf(node.output);
  rows.back() = 1;
  LowerScaling(tape, node, tape.Value(node.mask), rows);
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
  // Two plain terms need only one pass.
  const bool pair = !in_place && sum.factors == std::vector<float>{1, 1} && sum.shift == 0;
  if (pair) {
    EmitMap(b, {.function = MapFunction::kAdd}, {count},
            {{y, {1}}, {tape.Value(node.inputs[0]), {1}}, {tape.Value(node.inputs[1]), {1}}});
  }
  for (size_t i = 0; i < node.inputs.size() && !pair; ++i) {
    if (i == held) continue;
    b.Emit(Blend{.out = b.UseFlat(y),
                 .a = b.UseFlat(tape.Value(node.inputs[i])),
                 .extents = {1, 1, count},
                 .scale = sum.factors[i],
                 .shift = i == 0 ? sum.shift : 0,
                 .accumulate = in_place || i > 0});
  }
  tape.OnBackward(node, [&tape, &node, &sum, &b, count](Ref dy) {
    // One input that has no gradient yet takes dy itself, once the others have had their part.
    size_t heir = node.inputs.size();
    const auto emit = [&](size_t i, GradientPart dx) {
      b.Emit(Blend{.out = b.UseFlat(dx.at),
                   .a = b.UseFlat(dy),
                   .extents = {1, 1, count},
                   .scale = sum.factors[i],
                   .accumulate = dx.accumulate});
    };
    for (size_t i = 0; i < node.inputs.size(); ++i) {
      if (tape.WantsGradient(node.inputs[i]) && !tape.GradientSoFar(node.inputs[i])) heir = i;
    }
    for (size_t i = 0; i < node.inputs.size(); ++i) {
      if (i != heir && tape.WantsGradient(node.inputs[i])) {
        emit(i, NextGradientPart(tape, node.inputs[i]));
      }
    }
    if (heir == node.inputs.size()) return;
    if (sum.factors[heir] != 1) emit(heir, {dy});
    tape.AddGradient(node.inputs[heir], dy);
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
    CopyColumns(b, tape.Value(x), columns, {part}, width, rows, columns);
    part = part.Skipping(columns);
  }
  tape.OnBackward(node, [=, &tape, &node, &b](Ref dy) {
    for (const TensorId x : node.inputs) {
      const int64_t columns = tape.Count(x) / rows;
      if (const GradientPart dx = NextGradientPart(tape, x); dx.at) {
        CopyColumns(b, dy, width, dx, columns, rows, columns);
      }
      dy = dy.Skipping(columns);
    }
  });
}

void Lower(Tape& tape, const Node& node, const layer::Warp& warp) {
  if (!tape.training()) return Lower(tape, node, layer::Reshape{});
  ProgramBuilder& b = tape.builder();
  const TensorId x = node.inputs[0];
  const int64_t each = warp.op.motion == Motion::kRotate ? 1 : 2;
  const Ref draws = EmitDraw(tape, {.count = each * tape.model().tensors[x].frames,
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
  // A flip undoes itself. A model that needs the gradient of a motion is refused.
  tape.OnBackward(node, [=, &tape](Ref dy) {
    const Ref dx = tape.NewGradient(x);
    emit(dy, dx);
    tape.AddGradient(x, dx);
  });
}

}  // namespace trainshed::trainer
