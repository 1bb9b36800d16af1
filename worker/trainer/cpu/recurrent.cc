// The kernel that walks a recurrent layer along whole sequences, forward or backward.
//
// Sequences are independent, so if the layer's kernel fits a core's cache, a task takes a group of
// them through all the steps and no thread waits for another. A larger kernel would be read from
// far away for only a few rows, so then the threads share out the units of each step instead.

#include <algorithm>
#include <numeric>

#include "worker/trainer/backend/recurrent_math.h"
#include "worker/trainer/cpu/blocks.h"
#include "worker/trainer/cpu/kernel.h"
#include "worker/trainer/cpu/panel_product.h"
#include "worker/trainer/cpu/prefetch.h"
#include "worker/trainer/cpu/vectorized.h"

namespace trainshed::trainer::cpu {
namespace {

constexpr int64_t kCachedKernelWords = 3 << 16;
constexpr int64_t kSequencesAhead = 2;

// A run of units of one step of one sequence. The first three have a plane for each gate.
struct UnitRun {
  float* gates;
  float* products;
  const float* bias;
  float* saved;
  const float* previous;
  float* output;
  float* cell;
};

template <CellKind kCell, bool kGradients>
void StepUnits(const CellActivations& activations, UnitRun run, int64_t count, int64_t units) {
  constexpr int kGates = GatesOf(kCell);
#pragma GCC ivdep
  for (int64_t u = 0; u < count; ++u) {
    CellUnit<kCell> unit{.output = run.output[u], .cell = run.cell[u]};
#pragma GCC unroll 4
    for (int gate = 0; gate < kGates; ++gate) {
      unit.gates[gate] = run.gates[gate * units + u];
      if (!kGradients) unit.products[gate] = run.products[gate * kPanelColumns + u];
      if (!kGradients && kCell == CellKind::kGru) unit.products[gate] += run.bias[gate * units + u];
    }
    if constexpr (kGradients) {
      unit.saved = run.saved[u];
      unit.Backward(activations, run.previous[u]);
    } else {
      unit.Forward(activations);
      run.saved[u] = unit.saved;
    }
    run.output[u] = unit.output;
    if (kCell == CellKind::kLstm) run.cell[u] = unit.cell;
#pragma GCC unroll 4
    for (int gate = 0; gate < kGates; ++gate) {
      run.gates[gate * units + u] = unit.gates[gate];
      if (kGradients) run.products[gate * units + u] = unit.products[gate];
    }
  }
}

// Vectorized for Keras's default activations, and for a ReLU.
template <CellKind kCell, bool kGradients>
void StepRun(const Recurrent& op, const UnitRun& run, int64_t count) {
  const auto known = [&](auto kind) {
    Vectorized([&run, count, units = op.units] {
      const CellActivations activations = {{decltype(kind)::value}, {ActivationKind::kSigmoid}};
      StepUnits<kCell, kGradients>(activations, run, count, units);
    });
  };
  if ((kCell == CellKind::kSimple || op.gate_activation.kind == ActivationKind::kSigmoid) &&
      Specialize<ActivationKind::kTanh, ActivationKind::kRelu>(op.activation.kind, known)) {
    return;
  }
  StepUnits<kCell, kGradients>({op.activation, op.gate_activation}, run, count, op.units);
}

// to = (or +=) from * factors, which may be null.
void ScaleRun(const float* from, const float* factors, float* to, int64_t count, bool accumulate) {
  Vectorized([=] {
#pragma omp simd
    for (int64_t u = 0; u < count; ++u) {
      to[u] = (factors == nullptr ? from[u] : from[u] * factors[u]) + (accumulate ? to[u] : 0);
    }
  });
}

class RecurrentWalk {
 public:
  RecurrentWalk(const Recurrent& op, bool gradients, Builder& builder)
      : op_(op),
        gradients_(gradients),
        bfloat16_(op.bfloat16 && MultipliesBfloat16()),
        gates_(GatesOf(op.cell)),
        width_(gates_ * op.units),
        blocks_{op.units, std::min(op.units, kPanelColumns)},
        block_words_(RightWords(op.units, blocks_.size, bfloat16_)) {
    const int64_t kernel_words = blocks_.count() * gates_ * block_words_;
    // Each step reads the whole kernel, which only a large group repays. Two tasks come first.
    const int64_t halved = std::max<int64_t>(DivideUp(op.sequences * op.pass_count, 2), 4);
    const bool cached = kernel_words <= kCachedKernelWords;
    groups_ = Split::Evenly(
        op.sequences,
        cached ? std::min(halved, std::clamp<int64_t>(DivideUp(halved, 2), 18, 64)) : 64);
    // No sum is cut here, so the number of threads may have a say.
    const int64_t threads = builder.threads();
    const int64_t shares = cached ? 1 : threads / std::gcd(threads, walks());
    shares_ = {blocks_.count(), DivideUp(blocks_.count(), shares)};

    const int64_t rows = op.pass_count * op.sequences;
    packed_ = builder.Shared(op.pass_count * kernel_words);
    carried_ = builder.Shared(2 * rows * SpreadStride(op.units));
    factors_ = builder.Shared(2 * rows * SpreadStride(width_));
    zeros_ = builder.Shared(width_);
    products_ = builder.PerThread(groups_.size * kProductsStride);
    unsaved_ = builder.PerThread(kPanelColumns);
    left_words_ = bfloat16_ ? LeftWords(groups_.size, op.units, bfloat16_) : 0;
    lefts_ = builder.PerThread(gates_ * left_words_);
    Specialize<CellKind::kSimple, CellKind::kGru, CellKind::kLstm>(op.cell, [&](auto cell) {
      step_run_ = gradients ? StepRun<cell(), true> : StepRun<cell(), false>;
    });
  }

  void operator()(const Frame& frame) const {
    std::fill_n(frame.At(zeros_), width_, 0.0f);
    frame.pool->Run(op_.pass_count * blocks_.count(), [&](int64_t task, int) {
      Pack(frame, task / blocks_.count(), task % blocks_.count());
    });
    // Stage -1 loads the state, and the stage after the last step stores it.
    const int64_t together = shares_.count() == 1 ? op_.steps + 2 : 1;
    for (int64_t first = -1; first <= op_.steps; first += together) {
      frame.pool->Run(walks() * shares_.count(), [&](int64_t index, int thread) {
        const int64_t walk = index / shares_.count(), p = walk % op_.pass_count;
        const Task task = {frame, thread, p, op_.passes[p], groups_[walk / op_.pass_count]};
        for (int64_t stage = first; stage < first + together; ++stage) {
          RunStage(task, stage, shares_[index % shares_.count()]);
        }
      });
    }
  }

 private:
  static constexpr int64_t kProductsStride = SpreadStride(4 * kPanelColumns);

  struct Task {
    const Frame& frame;
    int thread;
    int64_t pass_index;
    const RecurrentPass& pass;
    Range sequences;
  };

  int64_t walks() const { return op_.pass_count * groups_.count(); }

  float* Packed(const Frame& frame, int64_t pass, int64_t block, int64_t gate) const {
    return frame.At(packed_) + ((pass * blocks_.count() + block) * gates_ + gate) * block_words_;
  }

  void Pack(const Frame& frame, int64_t pass, int64_t block) const {
    const Range units = blocks_[block];
    const float* first =
        frame.At(op_.passes[pass].kernel) + units.begin * (gradients_ ? width_ : 1);
    for (int64_t gate = 0; gate < gates_; ++gate) {
      PackRight({{first + gate * op_.units, width_}, gradients_}, op_.units, units.size(),
                bfloat16_, Packed(frame, pass, block, gate));
    }
  }

  // One of a pair of arrays with a row for each sequence, from the first of `units`.
  Rows<float> RowsOf(const Task& task, Scratch pair, int64_t which, int64_t columns,
                     Range units) const {
    const int64_t stride = SpreadStride(columns);
    const int64_t array = which * op_.pass_count + task.pass_index;
    return {task.frame.At(pair) + array * op_.sequences * stride + units.begin, stride};
  }
  // The state, or the part of its gradient that does not pass through the products.
  Rows<float> Carried(const Task& task, int64_t array, Range units) const {
    return RowsOf(task, carried_, array, op_.units, units);
  }
  // What a stage multiplies the kernel by: a plane for each gate, unless they all see the same.
  Rows<float> Factors(const Task& task, int64_t stage, Range units) const {
    return RowsOf(task, factors_, stage % 2, width_, units);
  }
  int64_t Planes(const Task& task) const {
    return gradients_ || task.pass.dropout != kNone ? gates_ : 1;
  }
  const float* Dropout(const Task& task, int64_t sequence, int64_t gate, Range units) const {
    if (task.pass.dropout == kNone) return nullptr;
    return task.frame.At(task.pass.dropout) + sequence * width_ + gate * op_.units + units.begin;
  }

  void RunStage(const Task& task, int64_t stage, Range blocks) const {
    const bool started = task.pass.start.arrays[0] != kNone;
    const bool multiplies = gradients_ ? stage > 0 && (stage < op_.steps || started)
                                       : stage >= (started ? 0 : 1) && stage < op_.steps;
    Operand planes[4] = {};
    for (int64_t i = 0; multiplies && i < Planes(task); ++i) {
      const Rows<float> factors = Factors(task, stage, {});
      planes[i] = {{factors[task.sequences.begin] + i * op_.units, factors.stride}};
      if (!bfloat16_) continue;
      planes[i] = PackLeft(planes[i], task.sequences.size(), op_.units, bfloat16_,
                           task.frame.At(lefts_, task.thread) + i * left_words_);
    }
    for (int64_t block = blocks.begin; block < blocks.end; ++block) {
      if (multiplies) MultiplyBlock(task, planes, block);
      if (stage < 0) {
        Load(task, blocks_[block]);
      } else if (stage < op_.steps) {
        Step(task, stage, blocks_[block]);
      } else {
        Store(task, blocks_[block]);
      }
    }
  }

  // Forward the results go to `products_`, and backward they are added to the output's gradient.
  void MultiplyBlock(const Task& task, const Operand* planes, int64_t block) const {
    const Range units = blocks_[block];
    const Rows<float> output = Carried(task, 0, units);
    const bool direct = gradients_ && task.pass.dropout == kNone;
    for (int64_t gate = 0; gate < gates_; ++gate) {
      const Rows<float> products = {task.frame.At(products_, task.thread) + gate * kPanelColumns,
                                    kProductsStride};
      Multiply({.a = planes[gate % Planes(task)],
                .packed_b = Packed(task.frame, task.pass_index, block, gate),
                .c = direct ? Rows<float>{output[task.sequences.begin], output.stride} : products,
                .rows = task.sequences.size(),
                .columns = units.size(),
                .depth = op_.units,
                .bfloat16 = bfloat16_,
                .accumulate = direct});
      for (int64_t r = 0; gradients_ && !direct && r < task.sequences.size(); ++r) {
        const int64_t s = task.sequences.begin + r;
        ScaleRun(products[r], Dropout(task, s, gate, units), output[s], units.size(), true);
      }
    }
  }

  void PassOutputOn(const Task& task, int64_t next_stage, int64_t s, Range units) const {
    for (int64_t plane = 0; plane < Planes(task); ++plane) {
      ScaleRun(Carried(task, 0, units)[s], Dropout(task, s, plane, units),
               Factors(task, next_stage, units)[s] + plane * op_.units, units.size(), false);
    }
  }

  void Load(const Task& task, Range units) const {
    const RecurrentState& from = gradients_ ? task.pass.end : task.pass.start;
    for (int64_t s = task.sequences.begin; s < task.sequences.end; ++s) {
      for (int array = 0; array < 2; ++array) {
        const float* given = task.frame.At(from.arrays[array]);
        std::copy_n(
            given == nullptr ? task.frame.At(zeros_) : given + s * from.row_stride + units.begin,
            units.size(), Carried(task, array, units)[s]);
      }
      if (!gradients_) PassOutputOn(task, 0, s, units);
    }
  }

  void Store(const Task& task, Range units) const {
    const RecurrentState& to = gradients_ ? task.pass.start : task.pass.end;
    for (int array = 0; array < 2; ++array) {
      if (to.arrays[array] == kNone) continue;
      for (int64_t s = task.sequences.begin; s < task.sequences.end; ++s) {
        std::copy_n(Carried(task, array, units)[s], units.size(),
                    task.frame.At(to.arrays[array]) + s * to.row_stride + units.begin);
      }
    }
  }

  // The rows of a step lie too far apart for the hardware to foresee, and often in one set of the
  // cache, so that they cannot all be fetched early either.
  void Prefetch(const Task& task, int64_t s, int64_t t, Range units) const {
    const RecurrentPass& pass = task.pass;
    const auto fetch = [&](Offset array, int64_t at) {
      if (array != kNone) PrefetchRow(task.frame.At(array) + at + units.begin, units.size());
    };
    const int64_t row = s * op_.steps + t;
    for (int64_t at = 0; at < width_; at += op_.units) {
      fetch(pass.gates, row * width_ + at);
      if (gradients_) fetch(pass.dproduct, row * width_ + at);
    }
    fetch(pass.saved, row * op_.units);
    if (!gradients_ || op_.cell == CellKind::kGru) fetch(pass.previous, row * op_.units);
    if (op_.all_steps)
      fetch(pass.output.at, s * pass.output.strides[0] + t * pass.output.strides[1]);
  }

  void Step(const Task& task, int64_t stage, Range units) const {
    const Frame& frame = task.frame;
    const RecurrentPass& pass = task.pass;
    const int64_t turn = gradients_ ? op_.steps - 1 - stage : stage, count = units.size();
    const int64_t t = pass.backwards ? op_.steps - 1 - turn : turn;
    const float* zeros = frame.At(zeros_);
    const Rows<float> products = {frame.At(products_, task.thread), kProductsStride};
    if (!gradients_ && stage == 0 && pass.start.arrays[0] == kNone) {
      std::fill_n(products.data, task.sequences.size() * products.stride, 0.0f);
    }
    for (int64_t s = task.sequences.begin; s < task.sequences.end; ++s) {
      const int64_t row = s * op_.steps + t;
      const auto of_row = [&](Offset array, int64_t columns) {
        return array == kNone ? frame.At(unsaved_, task.thread)
                              : frame.At(array) + row * columns + units.begin;
      };
      if (s + kSequencesAhead < task.sequences.end) Prefetch(task, s + kSequencesAhead, t, units);
      const UnitRun run = {.gates = of_row(pass.gates, width_),
                           .products = gradients_ ? Factors(task, stage + 1, units)[s]
                                                  : products[s - task.sequences.begin],
                           .bias = pass.bias == kNone ? zeros : frame.At(pass.bias) + units.begin,
                           .saved = of_row(pass.saved, op_.units),
                           .previous = of_row(pass.previous, op_.units),
                           .output = Carried(task, 0, units)[s],
                           .cell = Carried(task, 1, units)[s]};
      const bool masked = op_.mask != kNone && frame.At(op_.mask)[row] == 0;
      const bool silent = masked && op_.zero_masked_output;
      const bool shown = op_.all_steps || turn == op_.steps - 1;
      float* result = frame.At(pass.output.at) + s * pass.output.strides[0] +
                      (op_.all_steps ? t : 0) * pass.output.strides[1] + units.begin;
      if (!gradients_) {
        std::copy_n(run.output, count, of_row(pass.previous, op_.units));
        if (!masked) step_run_(op_, run, count);
        if (shown) std::copy_n(silent ? zeros : run.output, count, result);
        PassOutputOn(task, stage + 1, s, units);
        continue;
      }
      if (shown && !silent) ScaleRun(result, nullptr, run.output, count, true);
      if (!masked) step_run_(op_, run, count);
      for (int64_t at = 0; at < width_; at += op_.units) {
        if (masked) {
          std::fill_n(run.gates + at, count, 0.0f);
          std::fill_n(run.products + at, count, 0.0f);
        }
        if (pass.dproduct == kNone) continue;
        std::copy_n(run.products + at, count, of_row(pass.dproduct, width_) + at);
      }
    }
  }

  Recurrent op_;
  bool gradients_, bfloat16_;
  int64_t gates_, width_;
  Split blocks_;  // Of units.
  int64_t block_words_, left_words_ = 0;
  Split groups_, shares_;  // Of sequences, and of blocks.
  Scratch packed_, carried_, factors_, zeros_, products_, unsaved_, lefts_;
  void (*step_run_)(const Recurrent&, const UnitRun&, int64_t) = nullptr;
};

}  // namespace

Kernel Build(const Recurrent& op, Builder& builder) {
  return RecurrentWalk(op, /*gradients=*/false, builder);
}

Kernel Build(const RecurrentBackward& op, Builder& builder) {
  return RecurrentWalk(op.recurrent, /*gradients=*/true, builder);
}

}  // namespace trainshed::trainer::cpu
