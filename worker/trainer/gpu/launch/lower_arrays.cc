// The operations that move elements, or work on each element or row by itself.
#include <utility>

#include "worker/trainer/gpu/launch/lower.h"

namespace trainshed::trainer::gpu {

void Lower(const Blend& op, Steps& steps) {
  steps.Launch(BlendKernel{.count = op.extents[0] * op.extents[1] * op.extents[2],
                           .middle = op.extents[1],
                           .last = op.extents[2],
                           .out = steps.At(op.out),
                           .a = steps.At(op.a),
                           .b = steps.At(op.b),
                           .scale = op.scale,
                           .shift = op.shift,
                           .accumulate = op.accumulate});
}

void Lower(const Map& op, Steps& steps) {
  PlacedMap map{
      op, 0, steps.At(op.out.at), steps.At(op.a.at), steps.At(op.b.at), steps.At(op.c.at)};
  int64_t outputs = 1, terms = 1;
  map.op.rank = 0;
  for (const bool folded : {false, true}) {
    map.kept_axes = map.op.rank;
    for (int axis = 0; axis < op.rank; ++axis) {
      if (op.extents[axis] == 1 || (op.out.strides[axis] == 0) != folded) continue;
      for (Grid Map::* grid : {&Map::out, &Map::a, &Map::b, &Map::c}) {
        (map.op.*grid).strides[map.op.rank] = (op.*grid).strides[axis];
      }
      map.op.extents[map.op.rank++] = op.extents[axis];
      (folded ? terms : outputs) *= op.extents[axis];
    }
  }
  if (terms == 1) return steps.Launch(MapKernel{outputs, map});
  const bool along_rows = op.out.strides[op.rank - 1] == 0;
  const Teams teams = along_rows ? RowTeams(terms) : ColumnTeams(terms, outputs);
  steps.Launch(MapFoldKernel{PiecesOf(outputs, teams.count()), outputs, terms, teams, map});
}

void Lower(const Resample& op, Steps& steps) {
  steps.Launch(ResampleKernel{op.outer * (op.backward ? op.size : op.new_size) * op.inner, op,
                              steps.At(op.from), steps.At(op.to)});
}

void Lower(const ToIndices& op, Steps& steps) {
  steps.Launch(ToIndicesKernel{op.count, op.rows, steps.At(op.x), steps.At<int32_t>(op.indices),
                               steps.At(op.faults)});
}

void Lower(const Activate& op, Steps& steps) {
  steps.Launch(ActivateKernel{.count = op.count,
                              .columns = op.count,
                              .x = steps.At(op.x),
                              .y = steps.At(op.y),
                              .activation = op.activation});
}

void Lower(const ActivateBackward& op, Steps& steps) {
  steps.Launch(ActivateBackwardKernel{op.count, steps.At(op.value), steps.At(op.dy),
                                      steps.At(op.dx), op.activation});
}

void Lower(const Softmax& op, Steps& steps) {
  const Teams teams = RowTeams(op.columns);
  steps.Launch(SoftmaxKernel{PiecesOf(op.rows, teams.count()), op.rows, op.columns, teams,
                             steps.At(op.x), steps.At(op.y)});
}

void Lower(const SoftmaxBackward& op, Steps& steps) {
  const Teams teams = RowTeams(op.columns);
  steps.Launch(SoftmaxBackwardKernel{PiecesOf(op.rows, teams.count()), op.rows, op.columns, teams,
                                     steps.At(op.y), steps.At(op.dy), steps.At(op.dx)});
}

void Lower(const MakeMask& op, Steps& steps) {
  const Teams teams = RowTeams(op.columns);
  steps.Launch(MaskKernel{.tasks = PiecesOf(op.rows, teams.count()),
                          .rows = op.rows,
                          .columns = op.columns,
                          .teams = teams,
                          .values = op.indices ? nullptr : steps.At(op.x),
                          .indices = op.indices ? steps.At<int32_t>(op.x) : nullptr,
                          .masked = op.value,
                          .mask = steps.At(op.mask)});
}

void Lower(const Draw& op, Steps& steps) {
  steps.Launch(DrawKernel{op.examples * op.count, op, steps.step_inputs(), steps.At(op.out),
                          steps.At(op.x)});
}

void Lower(const Warp& op, Steps& steps) {
  steps.Launch(WarpKernel{op.images * op.height * op.width * op.channels, op, steps.At(op.x),
                          steps.At(op.draws), steps.At(op.y)});
}

void Lower(const Gather& op, Steps& steps) {
  steps.Launch(GatherKernel{op.count * op.columns, op.columns, steps.At(op.table),
                            steps.At<int32_t>(op.indices), steps.At(op.out)});
}

void Lower(const Scatter& op, Steps& steps) {
  auto* sorted = steps.Scratch<LookupKey>(op.count);
  auto* spare = steps.Scratch<LookupKey>(op.count);
  MergeKernel merge{
      .count = op.count, .run = 1, .ways = 256, .indices = steps.At<int32_t>(op.indices)};
  do {
    std::swap(sorted, spare);
    merge.to = sorted;
    steps.Launch(merge);
    merge.from = sorted;
    merge.run *= merge.ways;
    merge.ways = 16;
  } while (merge.run < op.count);

  const SortedRows rows{sorted, steps.At(op.dy), op.count, op.columns};
  const int64_t piece_floats = PiecesOf(op.count, kLookupsPerPiece) * op.columns;
  float* piece_sums = steps.Scratch(piece_floats);
  steps.Launch(PieceSumsKernel{piece_floats, rows, piece_sums});
  steps.Launch(ScatterKernel{op.count * op.columns, rows, piece_sums,
                             steps.At<int32_t>(op.distinct), steps.At(op.out)});
}

void Lower(const Collect& op, Steps& steps) {
  steps.Launch(CollectKernel{op.examples * op.words, op.words, op.to_stride, steps.step_inputs(),
                             steps.At<int32_t>(op.from), steps.At<int32_t>(op.to)});
}

}  // namespace trainshed::trainer::gpu
