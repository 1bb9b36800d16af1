// Chooses how to work out each convolution.
#include "worker/trainer/cpu/convolution.h"

#include <utility>
#include <vector>

#include "worker/trainer/cpu/sparse_convolution.h"

namespace trainshed::trainer::cpu {
namespace {

struct Method {
  Kernel (*forward)(const Convolution&, Builder&);
  Kernel (*input_gradient)(const ConvolutionBackward&, Builder&);
  Kernel (*kernel_gradient)(const ConvolutionBackward&, Builder&);
};

constexpr Method kByPatches = {
    [](const Convolution& op, Builder& builder) { return BuildPatchForward(op, nullptr, builder); },
    BuildPatchInputGradient, BuildPatchKernelGradient};
constexpr Method kDepthwise = {BuildDepthwiseForward, BuildDepthwiseInputGradient,
                               BuildDepthwiseKernelGradient};
constexpr Method kWinograd = {BuildWinogradForward, BuildWinogradInputGradient,
                              BuildWinogradKernelGradient};

template <typename Operation>
const Method& MethodFor(const Operation& op) {
  if (op.groups == 1) {
    return WinogradIsQuicker(op.window, op.images, op.filters, op.bfloat16) ? kWinograd
                                                                            : kByPatches;
  }
  return op.groups == op.window.channels && PadsLittle(op.window) ? kDepthwise : kByPatches;
}

}  // namespace

Kernel Build(const Convolution& op, Builder& builder) { return MethodFor(op).forward(op, builder); }

Kernel Build(const Convolution& op, const Pool& pool, Builder& builder) {
  if (&MethodFor(op) == &kByPatches && PatchForwardPools(op)) {
    return BuildPatchForward(op, &pool, builder);
  }
  return InTurn({Build(op, builder), Build(pool, builder)});
}

Kernel Build(const ConvolutionBackward& op, Builder& builder) {
  if (op.positions != kNone) return BuildSparse(op, builder);
  std::vector<Kernel> stages;
  const int64_t mark = builder.Mark();
  if (op.dkernel != kNone) stages.push_back(MethodFor(op).kernel_gradient(op, builder));
  builder.Rewind(mark);
  if (op.dx != kNone) stages.push_back(MethodFor(op).input_gradient(op, builder));
  return InTurn(std::move(stages));
}

}  // namespace trainshed::trainer::cpu
