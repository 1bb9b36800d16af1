#include "worker/trainer/cpu/vectorized.h"

#include <oneapi/dnnl/dnnl.h>

namespace trainshed::trainer::cpu {
namespace {

// Each instruction set has the bits of those that it includes.
bool HasInstructions(dnnl_cpu_isa_t set) { return (dnnl_get_effective_cpu_isa() & set) == set; }

}  // namespace

int VectorLanes() {
  static const int lanes = [] {
    if (HasInstructions(dnnl_cpu_isa_avx512_core)) return 16;
    return HasInstructions(dnnl_cpu_isa_avx2) && __builtin_cpu_supports("fma") ? 8 : 4;
  }();
  return lanes;
}

bool MultipliesBfloat16() {
  static const bool has = HasInstructions(dnnl_cpu_isa_avx512_core_bf16);
  return has;
}

bool HasMatrixTiles() {
  static const bool has = HasInstructions(dnnl_cpu_isa_avx512_core_amx);
  return has;
}

}  // namespace trainshed::trainer::cpu
