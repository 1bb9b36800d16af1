// The kernel that carries gradients back through a GRU or an LSTM.
//
// Only the state's gradient is worked out step by step. Each step leaves in `saved` what the
// kernel's gradient needs, which is then a few large products over all the steps.

#include <algorithm>
#include <vector>

#include "worker/trainer/backend/recurrent_math.h"
#include "worker/trainer/cpu/blocks.h"
#include "worker/trainer/cpu/recurrent_plan.h"
#include "worker/trainer/cpu/tiled_product.h"

namespace trainshed::trainer::cpu {
namespace {

// Where a GRU's step leaves dstate[2], the one gradient that differs from the input's.
constexpr int64_t kCandidatePlane = 3;

// One step of one sequence. `dinput` and `dstate` have a plane for each gate.
struct BackStep {
  float* saved;
  float* doutput;  // Becomes the part of the previous one's that bypasses the product.
  float* dcell;    // Becomes the previous one's.
  float* dinput;
  float* dstate;
  int64_t dstate_stride;  // Between its planes.
};

void StepGruBack(const Recurrent& op, const BackStep& step) {
  WithActivations(op, [step, n = op.units](const Recurrent& cell) {
#pragma GCC ivdep
    for (int64_t u = 0; u < n; ++u) {
      const float* saved = step.saved + u;
      float dinput[3], dstate[3];
      step.doutput[u] =
          GruBackward(cell, {saved[0], saved[n], saved[2 * n], saved[3 * n]},
                      saved[kPreviousOutputPlane * n], step.doutput[u], dinput, dstate);
#pragma GCC unroll 3
      for (int64_t gate = 0; gate < 3; ++gate) {
        step.dinput[gate * n + u] = dinput[gate];
        step.dstate[gate * step.dstate_stride + u] = dstate[gate];
      }
      step.saved[kCandidatePlane * n + u] = dstate[2];
    }
  });
}

void StepLstmBack(const Recurrent& op, const BackStep& step) {
  WithActivations(op, [step, n = op.units](const Recurrent& cell) {
#pragma GCC ivdep
    for (int64_t u = 0; u < n; ++u) {
      const float* saved = step.saved + u;
      float dsums[4];
      step.dcell[u] =
          LstmBackward(cell, {saved[0], saved[n], saved[2 * n], saved[3 * n]},
                       saved[kPreviousCellPlane * n], step.doutput[u], step.dcell[u], dsums);
      step.doutput[u] = 0;
#pragma GCC unroll 4
      for (int64_t gate = 0; gate < 4; ++gate) {
        step.dinput[gate * n + u] = step.dstate[gate * step.dstate_stride + u] = dsums[gate];
      }
    }
  });
}

// Overwrites the first planes with the previous output as each gate saw it.
void SaveDropped(float* saved, const float* dropout, int64_t gates, int64_t units) {
  Vectorized([=] {
    const float* previous = saved + kPreviousOutputPlane * units;
    for (int64_t at = 0; at < gates * units; at += units) {
#pragma omp simd
      for (int64_t u = 0; u < units; ++u) saved[at + u] = previous[u] * dropout[at + u];
    }
  });
}

class Backward {
 public:
  Backward(const RecurrentBackward& op, Builder& builder)
      : op_(op.recurrent),
        accumulate_(op.accumulate),
        plan_(op_),
        doutput_(builder.PerThread(plan_.state_floats())),
        dcell_(builder.PerThread(plan_.state_floats())),
        dproduct_(builder.PerThread(plan_.state_floats())),
        dstate_(builder.PerThread(plan_.gate_floats())),
        dbias_stride_(RoundUp(plan_.width, 2 * kLineFloats)),
        dbias_(builder.Shared(op_.pass_count * plan_.groups.count() * dbias_stride_)) {
    for (int p = 0; p < op_.pass_count; ++p) {
      transposes_.emplace_back(op_, op_.passes[p], /*transposed=*/true, builder);
    }
    PlanKernelGradients(builder);
  }

  void Run(const Frame& frame) const {
    frame.pool->Run(op_.pass_count,
                    [&](int64_t p, int thread) { transposes_[p].Pack(frame, thread); });
    frame.pool->Run(op_.pass_count * plan_.groups.count(), [&](int64_t task, int thread) {
      const int64_t p = task % op_.pass_count;
      RunGroup(frame, thread, op_.passes[p], transposes_[p], plan_.groups[task / op_.pass_count],
               frame.At(dbias_) + task * dbias_stride_);
    });
    for (int p = 0; p < op_.pass_count; ++p) {
      if (op_.passes[p].dbias == kNone) continue;
      SumRows({frame.At(dbias_) + p * dbias_stride_, op_.pass_count * dbias_stride_},
              frame.At(op_.passes[p].dbias), plan_.groups.count(), plan_.width, accumulate_);
    }
    frame.pool->Run(std::ssize(tiles_), [&](int64_t task, int thread) {
      const Tile& tile = tiles_[task];
      products_[tile.product].Run(frame, thread, tile.index, frame.At(tile.state),
                                  frame.At(tile.dstate), frame.At(tile.dkernel));
    });
  }

 private:
  // A task in the gradient of one gate's columns of a kernel.
  struct Tile {
    int64_t product, index;
    Offset state, dstate, dkernel;
  };

  void PlanKernelGradients(Builder& builder) {
    const int64_t units = op_.units, saved_stride = kSavedPerUnit * units;
    const auto plane = [units](Offset start, int64_t index) { return start + 4 * index * units; };
    for (int p = 0; p < op_.pass_count; ++p) {
      const RecurrentPass& pass = op_.passes[p];
      for (int64_t gate = 0; pass.dkernel != kNone && gate < plan_.gates; ++gate) {
        const bool candidate = !op_.lstm && gate == 2;
        while (std::ssize(products_) <= candidate) {
          const int64_t ldb = products_.empty() ? plan_.width : saved_stride;
          products_.emplace_back(ProductShape{units, units, op_.sequences * op_.steps, saved_stride,
                                              ldb, plan_.width, true, false, accumulate_},
                                 op_.pass_count * plan_.gates % 2 + 1, builder);
        }
        for (int64_t index = 0; index < products_[candidate].tiles(); ++index) {
          tiles_.push_back(
              {candidate, index,
               plane(pass.saved, pass.dropout == kNone ? kPreviousOutputPlane : gate),
               candidate ? plane(pass.saved, kCandidatePlane) : plane(pass.dprojected, gate),
               plane(pass.dkernel, gate)});
        }
      }
    }
  }

  void RunGroup(const Frame& frame, int thread, const RecurrentPass& pass,
                const StateProducts& products, Range group, float* dbias) const {
    const int64_t units = op_.units;
    const Rows<float> doutput = {frame.At(doutput_, thread), units};
    const Rows<float> dcell = {frame.At(dcell_, thread), units};
    const Rows<float> dstate = {frame.At(dstate_, thread), products.row_stride()};
    const Rows<float> dinput = {frame.At(pass.dprojected), plan_.width};
    const Rows<float> saved = {frame.At(pass.saved), kSavedPerUnit * units};
    const float* mask = frame.At(op_.mask);
    std::fill_n(doutput.data, plan_.state_floats(), 0.0f);
    std::fill_n(dcell.data, plan_.state_floats(), 0.0f);
    std::fill_n(dstate.data, plan_.gate_floats(), 0.0f);
    for (int64_t i = 0; i < op_.steps; ++i) {
      const int64_t t = pass.backwards ? i : op_.steps - 1 - i;
      for (int64_t r = 0; r < group.size(); ++r) {
        const int64_t sequence = group.begin + r;
        const int64_t at = sequence * op_.steps + t;
        const bool masked = mask != nullptr && mask[at] == 0;
        if (op_.all_steps ? !(masked && op_.zero_masked_output) : i == 0) {
          const float* given = frame.At(pass.doutput.at) + sequence * pass.doutput.strides[0] +
                               (op_.all_steps ? t : 0) * pass.doutput.strides[1];
          SumRows({given, 0}, doutput[r], 1, units, true);
        }
        if (masked) {
          std::fill_n(dinput[at], plan_.width, 0.0f);
          for (int64_t gate = 0; gate < plan_.gates; ++gate) {
            std::fill_n(dstate[r] + gate * products.gate_stride(), units, 0.0f);
          }
          std::fill_n(saved[at], saved.stride, 0.0f);
          continue;
        }
        (op_.lstm ? StepLstmBack : StepGruBack)(
            op_, {saved[at], doutput[r], dcell[r], dinput[at], dstate[r], products.gate_stride()});
        if (pass.dropout == kNone) continue;
        SaveDropped(saved[at], frame.At(pass.dropout) + sequence * plan_.width, plan_.gates, units);
      }
      for (int64_t gate = 0; pass.dbias != kNone && gate < plan_.gates; ++gate) {
        SumRows({dstate.data + gate * products.gate_stride(), dstate.stride}, dbias + gate * units,
                group.size(), units, i > 0);
      }
      if (i + 1 < op_.steps) AddThroughKernel(frame, thread, pass, products, group);
    }
  }

  // Adds to the previous output's gradient the part that comes through the product.
  void AddThroughKernel(const Frame& frame, int thread, const RecurrentPass& pass,
                        const StateProducts& products, Range group) const {
    const int64_t units = op_.units;
    const Rows<float> doutput = {frame.At(doutput_, thread), units};
    const Rows<float> dproduct = {frame.At(dproduct_, thread), units};
    for (int64_t part = 0; part < products.parts(); ++part) {
      products[part].Apply(frame, thread, frame.At(dstate_, thread) + part * products.gate_stride(),
                           dproduct.data);
      if (pass.dropout == kNone) {
        SumRows({dproduct.data, 0}, doutput.data, 1, group.size() * units, true);
        continue;
      }
      const Rows<const float> factors = {
          frame.At(pass.dropout) + group.begin * plan_.width + part * units, plan_.width};
      Vectorized([=] {
        for (int64_t r = 0; r < group.size(); ++r) {
#pragma omp simd
          for (int64_t u = 0; u < units; ++u) doutput[r][u] += dproduct[r][u] * factors[r][u];
        }
      });
    }
  }

  Recurrent op_;
  bool accumulate_;
  RecurrentPlan plan_;
  Scratch doutput_, dcell_, dproduct_, dstate_;
  int64_t dbias_stride_;
  Scratch dbias_;                          // A partial sum for each task.
  std::vector<StateProducts> transposes_;  // For each pass.
  // For dstate in `dprojected` and, if there is a second, for dstate in `saved`.
  std::vector<TiledProduct> products_;
  std::vector<Tile> tiles_;
};

}  // namespace

Kernel Build(const RecurrentBackward& op, Builder& builder) {
  return [backward = Backward(op, builder)](const Frame& frame) { backward.Run(frame); };
}

}  // namespace trainshed::trainer::cpu
