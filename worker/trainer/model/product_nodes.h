// The kinds of node that take most of a step.
#pragma once

#include <cstdint>

#include "worker/trainer/backend/ops.h"
#include "worker/trainer/model/tensor.h"

namespace trainshed::trainer::layer {

struct Dense {
  VariableId kernel = kAbsent, bias = kAbsent;
};
struct Convolution {
  Window window;
  VariableId kernel = kAbsent, bias = kAbsent;
  int32_t groups = 1;
};
// The gradient of a convolution for its input, as a forward pass. So the window's input is this
// node's output, and the kernel is [window_h, window_w, output channels, input channels].
struct TransposedConvolution {
  Window window;
  VariableId kernel = kAbsent, bias = kAbsent;
};
struct Pool {
  Window window;
  bool maximum = false;
};
// A second input is added to the result, before the activation.
struct Normalize {
  NormKind kind = NormKind::kLayer;  // While training.
  VariableId gamma = kAbsent, beta = kAbsent, mean = kAbsent, variance = kAbsent;
  int64_t columns = 0;
  float epsilon = 0, momentum = 0;
  Activation activation;
};

// clang-format off
#define TRAINSHED_PRODUCT_NODES(X) \
  X(Dense) X(Convolution) X(TransposedConvolution) X(Pool) X(Normalize)
// clang-format on

}  // namespace trainshed::trainer::layer
