// Trials of the operations in sequence_ops.h.
#include <vector>

#include "worker/trainer/gpu/check/recipes.h"

namespace trainshed::trainer::gpu {
namespace {

void Sequences(Trial& t) {
  const int form = t.Variant(4);
  Recurrent op{.pass_count = t.Between(1, 2), .lstm = form % 2 == 1, .all_steps = form >= 2};
  op.activation = {t.Coin() ? ActivationKind::kTanh : ActivationKind::kSoftsign};
  op.gate_activation = {ActivationKind::kSigmoid};
  op.zero_masked_output = op.all_steps && t.Coin();
  const int64_t sequences = op.sequences = t.Length(5), steps = op.steps = t.Length(6);
  const int64_t units = op.units = t.Length(20), gate_units = (op.lstm ? 4 : 3) * units;
  op.mask = t.MaybeMask(sequences * steps, sequences * steps);
  const int64_t row = op.pass_count * units, rows = op.all_steps ? steps : 1;
  const Offset output = t.Output(sequences * rows * row), dy = t.Floats(sequences * rows * row);
  const float reach = 1 / sqrtf(static_cast<float>(units));

  RecurrentBackward backward{.recurrent = op, .accumulate = t.Coin()};
  for (int index = 0; index < op.pass_count; ++index) {
    RecurrentPass pass{.kernel = t.Floats(units * gate_units, -reach, reach)};
    if (!op.lstm) pass.bias = t.Maybe(t.Floats(gate_units));
    pass.dropout = t.Maybe(t.Floats(sequences * gate_units, 0, 1.5f));
    pass.saved = t.Output(kSavedPerUnit * sequences * steps * units, Trial::Match::kAnything);
    pass.backwards = t.Coin();
    const bool reversed = op.all_steps && t.Coin();
    const auto view = [&](Offset start) {
      return View{start + 4 * (index * units + (reversed ? (rows - 1) * row : 0)),
                  {rows * row, reversed ? -row : row, 1}};
    };
    RecurrentPass& back = backward.recurrent.passes[index] = pass;
    back.doutput = view(dy);
    back.dprojected = t.Output(sequences * steps * gate_units);
    if (t.Between(0, 7) > 0)
      back.dkernel = t.Sums(units * gate_units, sequences, backward.accumulate);
    if (pass.bias != kNone) back.dbias = t.Sums(gate_units, sequences, backward.accumulate);
    pass.projected = t.Floats(sequences * steps * gate_units);
    pass.output = view(output);
    op.passes[index] = pass;
  }
  t.Add(op);
  t.Add(backward);
}

}  // namespace

std::vector<Recipe> SequenceRecipes() {
  return {
      {"recurrent layers", Sequences},
  };
}

}  // namespace trainshed::trainer::gpu
