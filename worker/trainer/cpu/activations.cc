// The kernels of activations, softmax among them.

#include "worker/trainer/backend/activation_math.h"
#include "worker/trainer/cpu/kernel.h"
#include "worker/trainer/cpu/vectorized.h"

namespace trainshed::trainer::cpu {
namespace {

// Runs body(activation, i) for each i below `count`, compiled for that kind of activation.
template <typename Body>
void ForEachElement(const Frame& frame, int64_t count, Activation activation, const Body& body) {
  using enum ActivationKind;
  frame.ForEach(Split::Tasks(count, 1), [&](Range range) {
    const bool common =
        Specialize<kRelu, kTanh, kSigmoid, kLeakyRelu, kRelu6, kElu, kSelu, kSoftplus, kSoftsign,
                   kHardSigmoid, kExponential, kSilu, kGelu, kMish, kHardSilu, kApproximateGelu>(
            activation.kind, [&](auto kind) {
              Vectorized([=] {
#pragma omp simd
                for (int64_t i = range.begin; i < range.end; ++i) body({kind, activation.alpha}, i);
              });
            });
    for (int64_t i = range.begin; !common && i < range.end; ++i) body(activation, i);
  });
}

void SoftmaxRow(const float* x, float* y, int64_t columns) {
  float greatest = x[0];
#pragma omp simd reduction(max : greatest)
  for (int64_t c = 0; c < columns; ++c) greatest = x[c] > greatest ? x[c] : greatest;
  float total = 0;
#pragma omp simd reduction(+ : total)
  for (int64_t c = 0; c < columns; ++c) total += y[c] = Exp(x[c] - greatest);
#pragma omp simd
  for (int64_t c = 0; c < columns; ++c) y[c] /= total;
}

void SoftmaxRowBackward(const float* y, const float* dy, float* dx, int64_t columns) {
  float mean = 0;
#pragma omp simd reduction(+ : mean)
  for (int64_t c = 0; c < columns; ++c) mean += y[c] * dy[c];
#pragma omp simd
  for (int64_t c = 0; c < columns; ++c) dx[c] = y[c] * (dy[c] - mean);
}

}  // namespace

Kernel Build(const Activate& op, Builder&) {
  return [op](const Frame& frame) {
    const float* x = frame.At(op.x);
    float* y = frame.At(op.y);
    ForEachElement(frame, op.count, op.activation,
                   [=](Activation activation, int64_t i) { y[i] = Apply(activation, x[i]); });
  };
}

Kernel Build(const ActivateBackward& op, Builder&) {
  return [op](const Frame& frame) {
    const float* value = frame.At(op.value);
    const float* dy = frame.At(op.dy);
    float* dx = frame.At(op.dx);
    ForEachElement(frame, op.count, op.activation, [=](Activation activation, int64_t i) {
      dx[i] = dy[i] * Slope(activation, value[i]);
    });
  };
}

Kernel Build(const Softmax& op, Builder&) {
  return [op](const Frame& frame) {
    frame.ForEach(Split::Tasks(op.rows, 4 * op.columns), [&](Range rows) {
      Vectorized([=, x = frame.At(op.x), y = frame.At(op.y), columns = op.columns] {
        for (int64_t r = rows.begin; r < rows.end; ++r) {
          SoftmaxRow(x + r * columns, y + r * columns, columns);
        }
      });
    });
  };
}

Kernel Build(const SoftmaxBackward& op, Builder&) {
  return [op](const Frame& frame) {
    const float* y = frame.At(op.y);
    const float* dy = frame.At(op.dy);
    float* dx = frame.At(op.dx);
    frame.ForEach(Split::Tasks(op.rows, op.columns), [&](Range rows) {
      Vectorized([=, columns = op.columns] {
        for (int64_t r = rows.begin; r < rows.end; ++r) {
          SoftmaxRowBackward(y + r * columns, dy + r * columns, dx + r * columns, columns);
        }
      });
    });
  };
}

}  // namespace trainshed::trainer::cpu
