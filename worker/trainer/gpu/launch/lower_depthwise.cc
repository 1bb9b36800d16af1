// Convolution with a group for each channel. Memory bounds its speed, so it stays in float32.
#include "worker/trainer/gpu/launch/lower.h"

namespace trainshed::trainer::gpu {
namespace {

template <class Operation>
Depthwise DepthwiseOf(const Operation& op) {
  return {op.window, op.filters, op.filters / op.groups};
}

void SumDepthwiseWeights(const ConvolutionBackward& op, Steps& steps) {
  using Kernel = DepthwiseWeightGradientKernel;
  const Window& w = op.window;
  const int64_t taps = int64_t{w.window_h} * w.window_w, weights = taps * op.filters;
  const int64_t strips = Kernel::LongStrip::Count(op.images, w.out_height, w.out_width);
  const Teams teams = ColumnTeams(strips * Kernel::LongStrip::kLength, op.filters);
  const int64_t tap_tasks = PiecesOf(taps, Kernel::kTaps);
  const int64_t filter_tasks = PiecesOf(op.filters, teams.count());
  const int64_t most_runs = Greatest(4 * kBusyBlocks / (tap_tasks * filter_tasks), 1);
  const int64_t run = PiecesOf(strips, most_runs * teams.size) * teams.size;
  const int64_t runs = PiecesOf(strips, run);
  float* dkernel = steps.At(op.dkernel);
  float* parts = runs > 1 ? steps.Scratch(runs * weights) : dkernel;
  steps.Launch(Kernel{.tasks = runs * tap_tasks * filter_tasks,
                      .tap_tasks = tap_tasks,
                      .filter_tasks = filter_tasks,
                      .strips = strips,
                      .run = run,
                      .teams = teams,
                      .shape = DepthwiseOf(op),
                      .x = steps.At(op.x),
                      .dy = steps.At(op.dy),
                      .out = parts,
                      .accumulate = runs == 1 && op.accumulate});
  if (runs == 1) return;
  steps.Sum(PlainTerm{.x = parts, .row_stride = weights}, runs, weights,
            {.out = dkernel, .accumulate = op.accumulate});
}

}  // namespace

void LowerDepthwise(const Convolution& op, Steps& steps) {
  const Window& w = op.window;
  steps.Launch(
      DepthwiseKernel{.count = ShortStrip::Count(op.images, w.out_height, w.out_width) * op.filters,
                      .shape = DepthwiseOf(op),
                      .x = steps.At(op.x),
                      .kernel = steps.At(op.kernel),
                      .bias = steps.At(op.bias),
                      .activation = op.activation,
                      .y = steps.At(op.y)});
}

void LowerDepthwise(const ConvolutionBackward& op, Steps& steps) {
  if (op.dkernel != kNone) SumDepthwiseWeights(op, steps);
  if (op.dx == kNone) return;
  const Window& w = op.window;
  steps.Launch(DepthwiseInputGradientKernel{
      .count = ShortStrip::Count(op.images, w.height, w.width) * w.channels,
      .shape = DepthwiseOf(op),
      .kernel = steps.At(op.kernel),
      .dy = steps.At(op.dy),
      .dx = steps.At(op.dx),
      .accumulate = op.accumulate_dx});
}

}  // namespace trainshed::trainer::gpu
