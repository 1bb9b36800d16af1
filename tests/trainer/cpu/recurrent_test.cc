#include <gtest/gtest.h>

#include <cmath>
#include <numeric>
#include <utility>

#include "tests/trainer/cpu/rig.h"

namespace trainshed::trainer {
namespace {

struct Operands {
  Values gates, kernel, bias, dropout;
  Values state;  // [sequences, 2, units]
};

// The output of one pass, as [sequences, steps or 1, units], and its last state.
std::pair<Values, Values> Outputs(const Recurrent& op, bool backwards, const Operands& in,
                                  const Values& mask) {
  const int64_t n = op.units, width = GatesOf(op.cell) * n;
  const auto gate = [](double x) { return 1 / (1 + std::exp(-x)); };
  const auto squash = [&](double x) {
    return op.activation.kind == ActivationKind::kTanh ? std::tanh(x) : x / (1 + std::abs(x));
  };
  const int64_t kept = op.all_steps ? op.steps : 1;
  Values outputs(op.sequences * kept * n), state = in.state;
  state.resize(op.sequences * 2 * n);
  for (int64_t s = 0; s < op.sequences; ++s) {
    double* h = &state[s * 2 * n];
    double* c = h + n;
    for (int64_t i = 0; i < op.steps; ++i) {
      const int64_t t = backwards ? op.steps - 1 - i : i;
      const double* x = &in.gates[(s * op.steps + t) * width];
      const bool masked = !mask.empty() && mask[s * op.steps + t] == 0;
      Values r = in.bias.empty() ? Values(width) : in.bias;
      for (int64_t u = 0; u < n; ++u) {
        for (int64_t g = 0; g < width; g += n) {
          const double seen = h[u] * (in.dropout.empty() ? 1 : in.dropout[s * width + g + u]);
          for (int64_t j = g; j < g + n; ++j) r[j] += seen * in.kernel[u * width + j];
        }
      }
      for (int64_t u = 0; u < n; ++u) {
        const auto sum = [&](int64_t g) { return x[g * n + u] + r[g * n + u]; };
        if (!masked && op.cell == CellKind::kLstm) {
          c[u] = gate(sum(1)) * c[u] + gate(sum(0)) * squash(sum(2));
          h[u] = gate(sum(3)) * squash(c[u]);
        } else if (!masked && op.cell == CellKind::kGru) {
          h[u] += (1 - gate(sum(0))) * (squash(x[2 * n + u] + gate(sum(1)) * r[2 * n + u]) - h[u]);
        } else if (!masked) {
          h[u] = squash(sum(0));
        }
        outputs[(s * kept + t % kept) * n + u] = masked && op.zero_masked_output ? 0 : h[u];
      }
    }
  }
  return {outputs, state};
}

double Dot(const Values& a, const Values& b) {
  return std::inner_product(a.begin(), a.end(), b.begin(), 0.0);
}

// The gradients of the kernel and the bias, as the engine makes them from the backward operation's.
Operands WeightGradients(const Recurrent& op, const Values& dropout, const Values& previous,
                         const Values& dproduct) {
  const int64_t n = op.units, width = GatesOf(op.cell) * n;
  Operands sums = {.kernel = Values(n * width), .bias = Values(width)};
  for (int64_t row = 0; row < op.sequences * op.steps; ++row) {
    for (int64_t j = 0; j < width; ++j) {
      const int64_t of_gate = row / op.steps * width + j / n * n;
      sums.bias[j] += dproduct[row * width + j];
      for (int64_t u = 0; u < n; ++u) {
        sums.kernel[u * width + j] += previous[row * n + u] * dproduct[row * width + j] *
                                      (dropout.empty() ? 1 : dropout[of_gate + u]);
      }
    }
  }
  return sums;
}

// The bits of `options` turn on a state in and out, a second pass, all steps, a mask and dropout.
void Check(CellKind cell, int options, int64_t units, bool bfloat16 = false) {
  Rig rig;
  Recurrent op = {.pass_count = 1 + (options >> 1 & 1),
                  .cell = cell,
                  .zero_masked_output = options % 3 == 0 && (options & 4) != 0,
                  .all_steps = (options & 4) != 0,
                  .sequences = options % 5 == 0 ? 1 : 11,
                  .steps = 4,
                  .units = units,
                  .activation = {options % 7 ? ActivationKind::kTanh : ActivationKind::kSoftsign},
                  .gate_activation = {ActivationKind::kSigmoid},
                  .bfloat16 = bfloat16};
  const int64_t rows = op.sequences * op.steps, width = GatesOf(cell) * units;
  const int64_t kept = op.all_steps ? op.steps : 1, states = op.sequences * 2 * units;
  const double reach = 2 / std::sqrt(units), roughness = bfloat16 ? 1000 : 1;
  const auto view = [&](Offset at) { return View{at, {kept * units, units, 1}}; };
  // The unused half of a state that is written must stay zero.
  const auto state = [&](double size) -> RecurrentState {
    if ((options & 1) == 0) return {};
    const Offset at = rig.Random(states, -size, size);
    return {{at, cell == CellKind::kLstm ? at + 4 * units : kNone}, 2 * units};
  };
  if (options & 8) op.mask = rig.Mask(rows);
  Recurrent back = op;
  Operands given[2];
  for (int p = 0; p < op.pass_count; ++p) {
    const RecurrentPass& pass =
        op.passes[p] = {.gates = rig.Random(rows * width),
                        .kernel = rig.Random(units * width, -reach, reach),
                        .bias = cell == CellKind::kGru ? rig.Random(width) : kNone,
                        .dropout = options & 16 ? rig.Mask(op.sequences * width) : kNone,
                        .output = view(rig.Output(op.sequences * kept * units)),
                        .start = state(1),
                        .end = state(0),
                        .previous = rig.Output(rows * units),
                        .saved = cell == CellKind::kSimple ? kNone : rig.Output(rows * units),
                        .dproduct = cell == CellKind::kGru ? rig.Output(rows * width) : kNone,
                        .backwards = p == 1};
    back.passes[p] = pass;
    back.passes[p].output = view(rig.Random(op.sequences * kept * units));
    back.passes[p].start = state(0);
    back.passes[p].end = state(1);
    given[p] = {rig.Read(pass.gates), rig.Read(pass.kernel), rig.Read(pass.bias),
                rig.Read(pass.dropout), rig.Read(pass.start.arrays[0])};
    for (int64_t i = 0; cell != CellKind::kLstm && i < std::ssize(given[p].state); ++i) {
      if (i / units % 2 == 1) given[p].state[i] = 0;
    }
  }
  rig.Run({Op(op), Op(RecurrentBackward{back})});

  const Values mask = rig.Read(op.mask);
  for (int p = 0; p < op.pass_count; ++p) {
    const RecurrentPass &pass = op.passes[p], &gradients = back.passes[p];
    const Operands& in = given[p];
    const auto [outputs, end] = Outputs(op, pass.backwards, in, mask);
    rig.ExpectNear(pass.output.at, outputs, 2e-5 * roughness);
    if (options & 1) rig.ExpectNear(pass.end.arrays[0], end, 2e-5 * roughness);
    // A gradient must predict the change along a random direction.
    const auto check = [&](Values Operands::* operand, const Values& gradient) {
      Values direction = rig.Read(rig.Random(std::ssize(in.*operand)));
      for (size_t i = 0; i < direction.size(); ++i) direction[i] *= (in.*operand)[i] != 0;
      const auto loss = [&](double distance) {
        Operands moved = in;
        for (size_t i = 0; i < direction.size(); ++i)
          (moved.*operand)[i] += distance * direction[i];
        const auto [y, last] = Outputs(op, pass.backwards, moved, mask);
        return Dot(rig.Read(gradients.output.at), y) + Dot(rig.Read(gradients.end.arrays[0]), last);
      };
      EXPECT_NEAR(Dot(gradient, direction), (loss(1e-6) - loss(-1e-6)) / 2e-6,
                  1e-5 * roughness * std::max(std::sqrt(Dot(gradient, gradient)), 1.0));
    };
    const Operands weights =
        WeightGradients(op, in.dropout, rig.Read(pass.previous),
                        rig.Read(in.bias.empty() ? pass.gates : pass.dproduct));
    check(&Operands::gates, rig.Read(pass.gates));
    check(&Operands::kernel, weights.kernel);
    if (!in.bias.empty()) check(&Operands::bias, weights.bias);
    if (options & 1) check(&Operands::state, rig.Read(gradients.start.arrays[0]));
  }
}

TEST(RecurrentTest, OutputsAndGradientsMatchTheDefinition) {
  for (const CellKind cell : {CellKind::kSimple, CellKind::kGru, CellKind::kLstm}) {
    for (int options = 0; options < 32; ++options) {
      SCOPED_TRACE(testing::Message() << GatesOf(cell) << " gates, options " << options);
      Check(cell, options, options % 7 < 3 ? 5 : 19);
    }
  }
}

TEST(RecurrentTest, ThreadsShareTheUnitsOfALargeKernel) {
  Check(CellKind::kLstm, 13, 235);
  Check(CellKind::kGru, 31, 270);
}

TEST(RecurrentTest, Bfloat16StaysClose) {
  Check(CellKind::kLstm, 13, 67, /*bfloat16=*/true);
  Check(CellKind::kGru, 31, 21, /*bfloat16=*/true);
}

}  // namespace
}  // namespace trainshed::trainer
