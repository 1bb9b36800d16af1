// The nodes that broadcast, fold and rearrange.
#include <algorithm>

#include "absl/log/check.h"
#include "worker/trainer/engine/lowering.h"
#include "worker/trainer/engine/maps.h"

namespace trainshed::trainer {
namespace {

std::vector<int64_t> WithFirst(int64_t first, std::vector<int64_t> rest) {
  rest.insert(rest.begin(), first);
  return rest;
}

// A view of each frame of a tensor, beside a dense tensor with as many elements as the view.
struct FrameView {
  FrameView(const Tape& tape, TensorId viewed, const layer::Rearrange& view)
      : extents(WithFirst(tape.Frames(viewed), view.extents)),
        strides(WithFirst(ElementCount(tape.ShapeOf(viewed)), view.strides)),
        dense_strides(FrameStrides(view.extents, view.extents.size())),
        start(view.start) {}

  void Read(ProgramBuilder& b, Ref viewed, Ref dense, bool accumulate) const {
    EmitMap(b, {.accumulate = accumulate}, extents,
            {{dense, dense_strides}, {viewed.Skipping(start), strides}});
  }
  void Write(ProgramBuilder& b, Ref viewed, Ref dense, bool accumulate) const {
    EmitMap(b, {.accumulate = accumulate}, extents,
            {{viewed.Skipping(start), strides}, {dense, dense_strides}});
  }

  std::vector<int64_t> extents, strides, dense_strides;
  int64_t start;
};

void EmitFill(ProgramBuilder& b, Ref out, int64_t count, float value) {
  b.Emit(Blend{.out = b.UseFlat(out), .extents = {1, 1, count}, .scale = value});
}

void AddElementwiseGradient(Tape& tape, const Node& node, MapFunction function, size_t which,
                            Ref gradient) {
  using enum MapFunction;
  if (function == kSelect && which == 0) return;
  const GradientPart part = NextGradientPart(tape, node.inputs[which]);
  if (!part.at) return;
  const Shape& shape = tape.ShapeOf(node.output);
  const auto input = [&](size_t i) {
    if (i >= node.inputs.size()) return MapOperand{};
    const TensorId id = node.inputs[i];
    return MapOperand{tape.Value(id), FrameStrides(tape.ShapeOf(id), shape.size())};
  };
  const MapOperand dx{part.at, input(which).strides};
  const MapOperand dy{gradient, FrameStrides(shape, shape.size())};
  const auto emit = [&](Map op, std::initializer_list<MapOperand> operands) {
    op.accumulate = part.accumulate;
    EmitMap(tape.builder(), op, WithFirst(tape.Frames(node.output), shape), operands);
  };
  if (function <= kSubtract) {
    emit({.scale = function == kSubtract && which == 1 ? -1.0f : 1.0f}, {dx, dy});
  } else if (function == kMultiply) {
    emit({.function = kMultiply}, {dx, dy, input(1 - which)});
  } else if (function == kSelect) {
    emit({.function = kSelect},
         {dx, input(0), which == 1 ? dy : MapOperand{}, which == 2 ? dy : MapOperand{}});
  } else {
    emit({.function = function,
          .gradient = which == 0 ? MapGradient::kAlongA : MapGradient::kAlongB},
         {dx, input(0), input(1), dy});
  }
}

// One of the three products of a MatrixProduct, for each of `batches`.
void EmitMatrixProducts(ProgramBuilder& b, int64_t batches, Gemm op, Ref left, Ref right, Ref out) {
  const int64_t m = op.m, n = op.n, k = op.k;
  // A Gemm for each pays only if it is large.
  if (m * n * k < 1 << 15 || std::min({m, n, k}) < 4 || batches > 4096) {
    const Shape of_left = {m * k, op.transpose_a ? 1 : k, op.transpose_a ? m : 1, 0};
    const Shape of_right = {k * n, 0, op.transpose_b ? 1 : n, op.transpose_b ? k : 1};
    EmitMap(b, {.function = MapFunction::kMultiply, .accumulate = op.accumulate},
            {batches, m, k, n}, {{out, {m * n, n, 0, 1}}, {left, of_left}, {right, of_right}});
    return;
  }
  op.lda = op.transpose_a ? m : k, op.ldb = op.transpose_b ? k : n, op.ldc = n;
  for (int64_t i = 0; i < batches; ++i) {
    op.a = b.Use(left.Skipping(i * m * k));
    op.b = b.Use(right.Skipping(i * k * n));
    op.c = b.Use(out.Skipping(i * m * n));
    b.Emit(op);
  }
}

}  // namespace

std::vector<int64_t> FrameStrides(const Shape& shape, size_t rank) {
  std::vector<int64_t> strides(rank + 1);
  strides[0] = 1;
  for (size_t back = 1; back <= shape.size(); ++back) {
    const int64_t size = shape[shape.size() - back];
    strides[rank + 1 - back] = size == 1 ? 0 : strides[0];
    strides[0] *= size;
  }
  return strides;
}

void EmitMap(ProgramBuilder& b, Map op, const std::vector<int64_t>& extents,
             std::initializer_list<MapOperand> operands) {
  Grid* const grids[] = {&op.out, &op.a, &op.b, &op.c};
  const auto stride = [&](size_t k, size_t axis) {
    return operands.begin()[k].at ? operands.begin()[k].strides[axis] : 0;
  };
  for (size_t k = 0; k < operands.size(); ++k) grids[k]->at = b.Use(operands.begin()[k].at);
  // The kernels want two axes, so the first stays unused until the second is filled.
  op.rank = 1;
  op.extents[0] = 1;
  for (size_t axis = 0; axis < extents.size(); ++axis) {
    if (extents[axis] == 1) continue;
    bool joins = op.rank > 1;
    for (size_t k = 0; k < operands.size(); ++k) {
      joins &= grids[k]->strides[op.rank - 1] == stride(k, axis) * extents[axis];
    }
    if (!joins) {
      CHECK_LT(op.rank, kMapAxes);
      op.extents[op.rank++] = 1;
    }
    op.extents[op.rank - 1] *= extents[axis];
    for (size_t k = 0; k < operands.size(); ++k) {
      grids[k]->strides[op.rank - 1] = static_cast<int32_t>(stride(k, axis));
    }
  }
  if (op.rank == 1) op.extents[op.rank++] = 1;
  b.Emit(op);
}

GradientPart NextGradientPart(Tape& tape, TensorId id) {
  if (const Ref so_far = tape.GradientSoFar(id)) return {so_far, true};
  const Ref first = tape.NewGradient(id);
  tape.AddGradient(id, first);
  return {first};
}

void Lower(Tape& tape, const Node& node, const layer::Spread& spread) {
  ProgramBuilder& b = tape.builder();
  const Ref y = tape.NewValue(node.output);
  if (spread.variable == kAbsent && spread.constant == kAbsent) {
    return EmitFill(b, y, tape.Count(node.output), spread.fill);
  }
  const int64_t frames = tape.Frames(node.output), count = tape.Count(node.output) / frames;
  const Ref source = spread.variable != kAbsent
                         ? tape.Weight(spread.variable)
                         : Ref{tape.layout().constants}.Skipping(spread.constant);
  EmitMap(b, {}, {frames, count}, {{y, {count, 1}}, {source, {0, 1}}});
  tape.OnBackward(
      node, [=, &tape](Ref dy) { AddBiasGradient(tape, spread.variable, dy, frames, count); });
}

void Lower(Tape& tape, const Node& node, const layer::Elementwise& elementwise) {
  const Shape& shape = tape.ShapeOf(node.output);
  MapOperand inputs[3];
  for (size_t i = 0; i < node.inputs.size(); ++i) {
    inputs[i] = {tape.Value(node.inputs[i]),
                 FrameStrides(tape.ShapeOf(node.inputs[i]), shape.size())};
  }
  const MapOperand y{tape.NewValue(node.output), FrameStrides(shape, shape.size())};
  EmitMap(tape.builder(), {.function = elementwise.function},
          WithFirst(tape.Frames(node.output), shape), {y, inputs[0], inputs[1], inputs[2]});
  tape.OnBackward(node, [&tape, &node, function = elementwise.function](Ref dy) {
    for (size_t i = 0; i < node.inputs.size(); ++i) {
      AddElementwiseGradient(tape, node, function, i, dy);
    }
  });
}

void Lower(Tape& tape, const Node& node, const layer::Multiply&) {
  Lower(tape, node, layer::Elementwise{MapFunction::kMultiply});
}

void Lower(Tape& tape, const Node& node, const layer::Reduce& reduce) {
  using enum MapFunction;
  ProgramBuilder& b = tape.builder();
  const TensorId id = node.inputs[0];
  const Shape& shape = tape.ShapeOf(id);
  const std::vector<int64_t> extents = WithFirst(tape.Frames(id), shape);
  const MapOperand x{tape.Value(id), FrameStrides(shape, shape.size())};
  const MapOperand y{tape.NewValue(node.output),
                     FrameStrides(tape.ShapeOf(node.output), shape.size())};
  EmitMap(b, {.fold = reduce.fold, .scale = reduce.scale}, extents, {y, x});
  tape.OnBackward(node, [=, &tape, &node, &b](Ref gradient) {
    const MapOperand dy{gradient, y.strides};
    const GradientPart part = NextGradientPart(tape, id);
    const MapOperand dx{part.at, x.strides};
    if (reduce.fold == kAdd) {
      return EmitMap(b, {.scale = reduce.scale, .accumulate = part.accumulate}, extents, {dx, dy});
    }
    // The elements that tie share the gradient.
    const MapOperand chosen{b.NewBuffer(tape.Count(id)), x.strides};
    const MapOperand ties{b.NewBuffer(tape.Count(node.output)), y.strides};
    EmitMap(b, {.function = kEqual}, extents, {chosen, x, y});
    EmitMap(b, {}, extents, {ties, chosen});
    EmitMap(b, {.function = kDivide}, {tape.Count(node.output)},
            {{gradient, {1}}, {gradient, {1}}, {ties.at, {1}}});
    EmitMap(b, {.function = kMultiply, .accumulate = part.accumulate}, extents, {dx, chosen, dy});
  });
}

void Lower(Tape& tape, const Node& node, const layer::Rearrange& rearrange) {
  ProgramBuilder& b = tape.builder();
  const TensorId x = node.inputs[0];
  const FrameView view(tape, x, rearrange);
  view.Read(b, tape.Value(x), tape.NewValue(node.output), /*accumulate=*/false);
  tape.OnBackward(node, [=, &tape, &b](Ref dy) {
    int64_t covered = view.extents[0];
    for (size_t i = 1; i < view.extents.size(); ++i) {
      if (view.strides[i] != 0) covered *= view.extents[i];
    }
    const GradientPart dx = NextGradientPart(tape, x);
    if (!dx.accumulate && covered < tape.Count(x)) EmitFill(b, dx.at, tape.Count(x), 0);
    view.Write(b, dx.at, dy, dx.accumulate);
  });
}

void Lower(Tape& tape, const Node& node, const layer::Slice& slice) {
  const TensorId x = node.inputs[0];
  Lower(tape, node,
        layer::Rearrange{{tape.Rows(x) / tape.Frames(x), tape.Columns(node.output)},
                         {tape.Columns(x), 1},
                         slice.start});
}

void Lower(Tape& tape, const Node& node, const layer::Pad& pad) {
  ProgramBuilder& b = tape.builder();
  const TensorId x = node.inputs[0];
  layer::Rearrange inside{tape.ShapeOf(x),
                          FrameStrides(tape.ShapeOf(node.output), pad.before.size())};
  inside.strides.erase(inside.strides.begin());
  for (size_t i = 0; i < pad.before.size(); ++i) inside.start += pad.before[i] * inside.strides[i];
  const FrameView view(tape, node.output, inside);
  const Ref y = tape.NewValue(node.output);
  EmitFill(b, y, tape.Count(node.output), pad.value);
  view.Write(b, y, tape.Value(x), /*accumulate=*/false);
  tape.OnBackward(node, [=, &tape, &b](Ref dy) {
    const GradientPart dx = NextGradientPart(tape, x);
    view.Read(b, dy, dx.at, dx.accumulate);
  });
}

void Lower(Tape& tape, const Node& node, const layer::MatrixProduct&) {
  ProgramBuilder& b = tape.builder();
  const TensorId left = node.inputs[0], right = node.inputs[1];
  const int64_t m = tape.ShapeOf(left)[1], k = tape.Columns(left), n = tape.Columns(right);
  const int64_t batches = tape.Count(left) / (m * k);
  const bool bfloat16 = node.bfloat16;
  EmitMatrixProducts(b, batches, {.m = m, .n = n, .k = k, .bfloat16 = bfloat16}, tape.Value(left),
                     tape.Value(right), tape.NewValue(node.output));
  // clang-format off
  tape.OnBackward(node, [=, &tape, &b](Ref dy) {
    if (const GradientPart dx = NextGradientPart(tape, left); dx.at) {
      const Gemm op{.m = m, .n = k, .k = n, .transpose_b = true, .accumulate = dx.accumulate,
                    .bfloat16 = bfloat16};
      EmitMatrixProducts(b, batches, op, dy, tape.Value(right), dx.at);
    }
    if (const GradientPart dx = NextGradientPart(tape, right); dx.at) {
      const Gemm op{.m = k, .n = n, .k = m, .transpose_a = true, .accumulate = dx.accumulate,
                    .bfloat16 = bfloat16};
      EmitMatrixProducts(b, batches, op, tape.Value(left), dy, dx.at);
    }
  });
  // clang-format on
}

void Lower(Tape& tape, const Node& node, const layer::Resample& resample) {
  ProgramBuilder& b = tape.builder();
  const TensorId x = node.inputs[0];
  const Shape& shape = tape.ShapeOf(x);
  const int64_t inner = ElementCount(Shape(shape.begin() + resample.axis + 1, shape.end()));
  const auto emit = [=, &tape, &node, &b, size = shape[resample.axis]](Ref from, Ref to,
                                                                       bool back) {
    b.Emit(Resample{.from = b.Use(from),
                    .to = b.Use(to),
                    .outer = tape.Count(x) / (size * inner),
                    .inner = inner,
                    .size = static_cast<int32_t>(size),
                    .new_size = static_cast<int32_t>(tape.ShapeOf(node.output)[resample.axis]),
                    .linear = resample.linear,
                    .backward = back});
  };
  emit(tape.Value(x), tape.NewValue(node.output), /*back=*/false);
  tape.OnBackward(node, [=, &tape](Ref dy) {
    const Ref dx = tape.NewGradient(x);
    emit(dy, dx, /*back=*/true);
    tape.AddGradient(x, dx);
  });
}

}  // namespace trainshed::trainer
